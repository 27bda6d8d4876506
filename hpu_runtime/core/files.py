"""Files that users keep."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hpu_runtime.core.errors import InputError
from hpu_runtime.core.json_file import JsonFile


def user_path(name: str | Path) -> Path:
    """With `~` expanded. Unlike `Path.expanduser`, this leaves an unknown user's name as it is."""
    return Path(os.path.expanduser(name))


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A draft beside `path` that takes its place when the block ends well, so no reader ever sees half a file."""
    draft = _draft_of(path)
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def require_writable(path: Path) -> None:
    """Call before the work whose result goes there."""
    _draft_of(path).unlink()


def _draft_of(path: Path) -> Path:
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is not a regular file; name another")
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        draft.touch()
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}; choose another place") from error
    return draft


def require_format(file: JsonFile, kind: str, version: int) -> None:
    """Every stored file names its `format` and its `version`."""
    if file.values.get("format") != kind or not file.has("version"):
        raise InputError(f"{file.name} is not a file of the kind {kind!r}; check the path")
    if file.integer("version") > version:
        raise InputError(
            f"{file.name} has format version {file.integer('version')}, from a later release; upgrade hpu-runtime"
        )
