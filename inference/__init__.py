"""Generation: the client for any worker that speaks vLLM's protocol, and the embedded engine."""
