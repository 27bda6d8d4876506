"""The dense parts of a model: linear, norm, rotary and activation."""
