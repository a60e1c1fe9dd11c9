"""The embedded engine: a small server of vLLM's protocol over transformers models."""
