"""Scales and casts, shared by dense layers and experts."""
