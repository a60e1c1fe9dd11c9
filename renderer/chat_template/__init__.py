"""Runs a chat template, learns what it can do, and makes up for what it cannot."""
