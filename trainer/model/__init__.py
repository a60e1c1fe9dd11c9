"""An unmodified transformers model, made fit for training: one file per technique."""
