"""How weights reach a worker. Both engines share it, and it needs only what vLLM's environment has."""
