"""How the double says no. Rows are those of the table in README.md."""

import functools
import inspect
from collections.abc import Callable
from typing import NoReturn

from .record import counts


class Refusal(RuntimeError):
    """A use of the SDK that would raise on a card, or be silently wrong, slow or unknown there."""


def refuse(row: int, reason: str, kind: type[Exception] = Refusal) -> NoReturn:
    """Raise a `Refusal`, or the `kind` of exception that the SDK is known to raise."""
    message = f"{reason} [SDK double, row {row}]"
    counts.refusals.append(message)
    raise kind(message)


def require(condition: object, row: int, reason: str) -> None:
    if not condition:
        refuse(row, reason)


def typed(function: Callable) -> Callable:
    """Hold callers to the function's annotations, as the SDK's native bindings do."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def checked(*args, **kwargs):
        for name, value in signature.bind(*args, **kwargs).arguments.items():
            expected = signature.parameters[name].annotation
            if expected is not inspect.Parameter.empty and not isinstance(value, expected):
                refuse(1, f"{function.__qualname__}: {name} cannot be a {type(value).__name__}", TypeError)
        return function(*args, **kwargs)

    return checked
