"""Text for a person's screen."""

import re
import sys

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Spell out the characters that a terminal would obey."""
    return _CONTROL_CHARACTERS.sub(lambda match: f"\\x{ord(match.group()):02x}", text)


def tell(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)
