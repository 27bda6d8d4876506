"""Whether new work may still be built."""

from .refusal import require

_over = False


def end_warmup() -> None:
    """From now on, refuse any new shape, scalar value, trace, capture or recipe."""
    global _over
    _over = True


def begin_warmup() -> None:
    """Undo `end_warmup`, for a process that goes on to build another engine."""
    global _over
    _over = False


def allow_new(what: str) -> None:
    require(not _over, 8, f"after warm-up, a new {what}")
