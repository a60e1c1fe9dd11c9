"""Built-in environments, written against the public API alone."""
