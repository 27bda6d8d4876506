"""Text for a person's screen."""

import json
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Spell out the characters that a terminal would obey."""
    return _CONTROL_CHARACTERS.sub(lambda match: f"\\x{ord(match.group()):02x}", text)


def tell(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


def print_json(value: Mapping[str, Any]) -> None:
    # JSON has no NaN or infinity; they become null.
    print(json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None), indent=2))


def print_pairs(pairs: Mapping[str, Any]) -> None:
    """Aligned names and values, leaving out those that are None."""
    width = max(map(len, pairs))
    for name, value in pairs.items():
        if value is not None:
            text = ", ".join(f"{k}={v}" for k, v in value.items()) if isinstance(value, Mapping) else value
            print(printable(f"{name:<{width}}  {text}"))


def print_table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    if rows:
        table = Table(*(Column(Text(printable(each)), overflow="fold") for each in headings), box=box.SIMPLE_HEAD)
        for row in rows:
            table.add_row(*(Text(printable(cell)) for cell in row))
        Console(width=None if sys.stdout.isatty() else 200).print(table)
