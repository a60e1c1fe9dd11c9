"""The trainer knows tokens, advantages and weights, and nothing about envs or chat."""
