"""The embedded engine: `LLM`, and a scheduler that needs no torch."""
