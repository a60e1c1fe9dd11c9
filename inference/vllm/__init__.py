"""Starts vLLM, and plugs into its public extension points. Nothing in it is patched."""
