"""Starts the roles, restarts those that die, and lets none outlive it."""
