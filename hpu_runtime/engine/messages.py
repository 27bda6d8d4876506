"""A conversation as a chat template takes it, and the pictures within it."""

from collections.abc import Mapping, Sequence
from typing import Any

from hpu_runtime.core.errors import InputError

# The types of parts, as vLLM and transformers spell them. Each holds its picture under the same name.
_KINDS = {"image": "image", "image_pil": "image", "image_url": "image", "video": "video"}


def read_messages(messages: Any, sees: bool) -> tuple[list[dict[str, Any]], dict[str, list[Any]]]:
    if not isinstance(messages, Sequence) or not messages:
        raise InputError("messages is empty or not a list; give a list of dicts with a role and content")
    plain: list[dict[str, Any]] = []
    pictures: dict[str, list[Any]] = {}
    for message in messages:
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise InputError("each message must be a dict with a role and content")
        content = message.get("content") or ("" if "tool_calls" in message else message.get("content"))
        if isinstance(content, list):
            parts = [_part(each, sees, pictures) for each in content]
            content = "\n".join(each["text"] for each in parts) if all("text" in each for each in parts) else parts
        elif not isinstance(content, str):
            raise InputError("a message's content must be a string or a list of parts")
        plain.append({**message, "content": content})
    if not any(message["content"] for message in plain):
        raise InputError("it is empty; give a message with some content")
    return plain, pictures


def _part(part: Any, sees: bool, pictures: dict[str, list[Any]]) -> dict[str, str]:
    if isinstance(part, Mapping) and isinstance(part.get("text"), str):
        return {"type": "text", "text": part["text"]}
    if not sees:
        raise InputError("a message's content must be a string or a list of text parts; this model reads only text")
    if not isinstance(part, Mapping) or (name := str(part.get("type"))) not in _KINDS:
        raise InputError(f"a part of a message has no known type; use text, {', '.join(_KINDS)}")
    source = part.get(name, part.get("url", part.get("path")))
    options = part.keys() - {"type", name, "url", "path", "uuid"}
    if name == "video" and "fps" in options and source is not None:
        source, options = (source, {"fps": part["fps"]}), options - {"fps"}
    if options:
        raise InputError(
            f"{min(map(str, options))} in a part is not supported; remove it (mm_processor_kwargs sets sizes)"
        )
    if source is not None:  # a part that holds nothing stands for the next item of multi_modal_data
        pictures.setdefault(_KINDS[name], []).append(source.get("url") if isinstance(source, Mapping) else source)
    return {"type": _KINDS[name]}
