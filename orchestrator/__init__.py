"""Decides and records. It never imports torch, and runs user code only in its runners."""
