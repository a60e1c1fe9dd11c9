"""The commands that change a live run."""
