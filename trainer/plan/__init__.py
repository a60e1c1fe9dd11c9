"""`paceline plan`: sizes a run from the model's config.json, by running the real learner on fake tensors."""
