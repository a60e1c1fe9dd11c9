"""One translation for each API: its requests to a `ChatRequest`, and turns to its replies."""
