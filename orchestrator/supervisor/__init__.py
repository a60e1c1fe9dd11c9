"""Starts a run's processes on this machine, restarts those that die, and ends them all."""
