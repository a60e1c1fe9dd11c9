"""The commands that read a run, live or afterwards."""
