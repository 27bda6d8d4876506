"""Pictures and sound on the host: reading them, sizing them, and their positions among the tokens."""

from hpu_runtime.core.media import Grid
from hpu_runtime.media.mrope import MRopeState

__all__ = ["Grid", "MRopeState"]
