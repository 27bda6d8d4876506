"""Checkpoints: finding them, and reading their weights and tokenizer."""
