"""Where commands run. `sandbox.py` and `provider.py` are the interface, and the rest implements it."""
