"""Batches of prompts on disk: lines of text or JSONL in, JSONL out."""

import json
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, TextIO

from hpu_runtime.core.errors import InputError
from hpu_runtime.core.outputs import RequestOutput
from hpu_runtime.core.sampling_params import SamplingParams

_MOST_BYTES = 2**30
_PROMPT_KEYS = ("prompt", "prompt_token_ids", "messages", "multi_modal_data")
_TEMPLATE_KEY = "chat_template_kwargs"
_SAMPLING_KEYS = frozenset(each.name for each in fields(SamplingParams))


@dataclass(frozen=True)
class Entry:
    origin: str  # where it came from, for errors
    prompt: Mapping[str, Any]
    sampling: Mapping[str, Any] = field(default_factory=dict)
    extras: Mapping[str, Any] = field(default_factory=dict)  # the line's other keys, handed back with its result


def read_batch(path: Path) -> list[Entry]:
    """JSONL if the name or the first line says so, otherwise one prompt a line. Blank lines are skipped."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_MOST_BYTES + 1)
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from error
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check the path") from error
    if len(text) > _MOST_BYTES:
        raise InputError(f"{path} is larger than {_MOST_BYTES >> 30} GiB; split it")
    if "\0" in text:
        raise InputError(f"{path} holds NUL bytes, so it is not UTF-8 text; save it as UTF-8")
    lines = {f"{path}, line {number}": line for number, line in enumerate(text.split("\n"), 1) if line.strip()}
    if not lines:
        raise InputError(f"{path} is empty; put one prompt on each line")
    suffix, first = path.suffix.lower(), next(iter(lines.values())).lstrip()
    if suffix in (".jsonl", ".ndjson", ".json") or (suffix != ".txt" and first.startswith("{")):
        return [_json_entry(origin, line) for origin, line in lines.items()]
    if any(line.lstrip().lower().startswith(('{"prompt', '{"messages')) for line in lines.values()):
        raise InputError(f"{path} could be text or JSONL; name it .jsonl, with one JSON object on every line")
    return [Entry(origin, {"prompt": line}) for origin, line in lines.items()]


def _json_entry(origin: str, line: str) -> Entry:
    if line.lstrip().startswith("["):
        raise InputError(f"{origin} starts a JSON array, not JSONL; put one JSON object on each line")
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        cause = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else "it is too large"
        raise InputError(f"{origin} is not valid JSON ({cause}); put one whole JSON object on each line") from error
    if isinstance(record, str):
        return Entry(origin, {"prompt": record})
    if not isinstance(record, dict):
        raise InputError(f'{origin} is not a JSON object; put one on each line, such as {{"prompt": "Hello"}}')
    known, extras = {}, {}
    for key, value in record.items():
        name = key.strip().lower()
        if name not in (*_PROMPT_KEYS, _TEMPLATE_KEY) and name not in _SAMPLING_KEYS:
            extras[key] = value
        elif name in known:
            raise InputError(f"{origin} gives {name} twice; remove one")
        elif value is not None:
            # Data frames write a column of whole numbers with gaps as floats.
            known[name] = int(value) if isinstance(value, float) and value.is_integer() else value
    prompt = {key: known.pop(key) for key in _PROMPT_KEYS if key in known}
    if not prompt:
        raise InputError(f"{origin} has no prompt; give it one of the keys {', '.join(_PROMPT_KEYS)}")
    if _TEMPLATE_KEY in known:
        prompt[_TEMPLATE_KEY] = known.pop(_TEMPLATE_KEY)
    return Entry(origin, prompt, known, extras)


def result_line(entry: Entry, result: RequestOutput) -> str:
    outputs = [{key: value for key, value in asdict(each).items() if value is not None} for each in result.outputs]
    record = {"index": result.index, **entry.prompt, "text": result.outputs[0].text, "outputs": outputs}
    record |= {"num_prompt_tokens": len(result.prompt_token_ids), "num_cached_tokens": result.num_cached_tokens}
    if result.prompt_logprobs is not None:
        record["prompt_logprobs"] = asdict(result)["prompt_logprobs"]
    if entry.extras:
        record["extra"] = entry.extras
    return json.dumps(record) + "\n"


@contextmanager
def result_file(path: Path | None) -> Iterator[TextIO]:
    """Standard output, or PATH.partial, which takes the name PATH only once the run has ended well."""
    if path is None:
        yield sys.stdout
        return
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is not a regular file; name a file for --output, or omit it for standard output")
    partial = path.with_name(f"{path.name}.partial")
    if partial.exists() and partial.stat().st_size:
        raise InputError(f"{partial} holds the results of an unfinished run; move or delete it")
    try:
        file = partial.open("w", encoding="utf-8")
    except OSError as error:
        raise InputError(f"cannot write {partial}: {error.strerror}; choose another --output") from error
    try:
        with file:
            yield file
    except BaseException:
        if partial.stat().st_size:
            print(f"The results so far are in {partial}", file=sys.stderr)
        else:
            partial.unlink()
        raise
    partial.replace(path)
