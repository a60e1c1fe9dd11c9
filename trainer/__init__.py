"""The trainer: it knows tokens, advantages and weights, and nothing about envs or chat.

`trainer.py` is the loop. A sample passes `sample_receiver`, `rounds`, `balancing`, `packing` and `learner`,
which applies `loss`. `parallel` shares the work out among the ranks. Weights leave through `publishing` and
`checkpoints`. `plan` sizes a run beforehand.
"""
