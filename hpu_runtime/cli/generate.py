"""`hpu-runtime generate`."""

import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TextIO

import typer

from hpu_runtime.cli.batch_file import Entry, read_batch, result_file, result_line
from hpu_runtime.cli.flags import ENGINE_FLAGS, SAMPLING_FLAGS, AsJson, Model, with_flags
from hpu_runtime.cli.terminal import printable, tell
from hpu_runtime.core.errors import InputError, PromptError
from hpu_runtime.core.outputs import RequestOutput
from hpu_runtime.core.progress import progress_bar
from hpu_runtime.core.sampling_params import SamplingParams

if TYPE_CHECKING:
    from hpu_runtime import LLM

_DEFAULT_MAX_TOKENS = 512


@with_flags("engine", ENGINE_FLAGS)
@with_flags("sampling", SAMPLING_FLAGS)
def generate(
    model: Model,
    *,
    prompt: Annotated[str | None, typer.Option(help="One prompt. Its answer streams to standard output.")] = None,
    input_file: Annotated[Path | None, typer.Option("--input", help="A batch: lines of text, or JSONL.")] = None,
    output: Annotated[Path | None, typer.Option(help="Write JSONL here instead of to standard output.")] = None,
    image: Annotated[list[Path] | None, typer.Option(help="An image for --prompt. Repeatable.")] = None,
    audio: Annotated[list[Path] | None, typer.Option(help="A clip to transcribe. Repeatable.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Skip the chat template.")] = False,
    as_json: AsJson = False,
    sampling: dict[str, Any],
    engine: dict[str, Any],
) -> None:
    """Generate text for one prompt, or for a file of them."""
    if input_file and (image or audio):
        raise InputError("--image and --audio do not go with --input; give each line a multi_modal_data")
    if (prompt is None) == (input_file is None) and not audio:
        raise InputError("give either --prompt TEXT or --input FILE")
    if prompt is not None and not prompt.strip():
        raise InputError("the prompt is empty; give --prompt some text")
    entries = read_batch(input_file) if input_file else _entries(prompt, image or [], audio or [])
    _sampling_params(sampling, entries, None)  # refuses bad values before the model loads
    if input_file and output and output.exists() and output.samefile(input_file):
        raise InputError("--output would overwrite --input; name another file")
    if extras := sorted({key for entry in entries for key in entry.extras}):
        tell(f'Copied to each result\'s "extra", and otherwise unused: {", ".join(extras[:20])}')
    scored = "logprobs" in sampling or "prompt_logprobs" in sampling
    streams = not (input_file or len(entries) > 1 or output or as_json or scored or sampling.get("n", 1) > 1)
    with result_file(output) as file:
        llm = _start(model, engine)
        tokenizer = llm.get_tokenizer()
        chats = not raw and tokenizer is not None and bool(tokenizer.chat_template)
        prompts = [_as_chat(entry.prompt) if chats else entry.prompt for entry in entries]
        params = _sampling_params(sampling, entries, llm.max_new_tokens or _DEFAULT_MAX_TOKENS)
        began = time.perf_counter()
        try:
            results = llm.stream(prompts, params, partial=streams)
        except PromptError as error:
            raise InputError(f"{entries[error.index].origin}: {error.cause}") from error
        if streams:
            _print_text(results)
        else:
            _write_results(results, entries, file)
    seconds, stats = time.perf_counter() - began, llm.stats()
    tell(
        f"{stats.generated_tokens} tokens in {seconds:.2f} s: {stats.generated_tokens / seconds:.1f} tokens/s, "
        f"time to first token {stats.mean_seconds_to_first_token * 1e3:.0f} ms, padding {stats.padding_share:.1%}"
    )


def _entries(prompt: str | None, images: Sequence[Path], clips: Sequence[Path]) -> list[Entry]:
    if absent := [path for path in (*images, *clips) if not path.is_file()]:
        raise InputError(f"{absent[0]} is not a file; check the path")
    text, pictures = {"prompt": prompt} if prompt else {}, {"image": list(map(str, images))} if images else {}
    if clips:
        return [Entry(str(path), {**text, "multi_modal_data": {**pictures, "audio": str(path)}}) for path in clips]
    return [Entry("--prompt", {**text, "multi_modal_data": pictures} if images else text)]


def _start(model: str, settings: Mapping[str, Any]) -> "LLM":
    began = time.perf_counter()
    tell(f"Starting {model}")
    from hpu_runtime import LLM

    llm = LLM(model, use_tqdm_on_load=True, **settings)
    stats = llm.stats()
    attention = f"{stats.kernels['attention']} attention, " if "attention" in stats.kernels else ""
    cache = {"cache blocks": stats.num_blocks, "state slots": stats.num_state_slots}
    tell(
        f"Ready in {time.perf_counter() - began:.1f} s on {stats.device}: {stats.dtype}, {attention}"
        f"{len(stats.passes)} buckets, {', '.join(f'{size} {name}' for name, size in cache.items() if size)}"
    )
    return llm


def _sampling_params(
    flags: Mapping[str, Any], entries: Sequence[Entry], max_tokens: int | None
) -> list[SamplingParams]:
    """A line's own options override the flags."""

    def build(options: dict[str, Any]) -> SamplingParams:
        bias = options.get("logit_bias")
        try:
            if isinstance(bias, list | dict):
                pairs = bias.items() if isinstance(bias, dict) else (pair.split("=") for pair in bias)
                options["logit_bias"] = {int(token): float(value) for token, value in pairs}
        except (AttributeError, TypeError, ValueError) as error:
            raise InputError("logit_bias must pair token ids with numbers, as in --logit-bias 15=-2.5") from error
        return SamplingParams(**{"max_tokens": max_tokens, **options})

    shared = build(dict(flags))
    params = []
    for entry in entries:
        try:
            params.append(build({**flags, **entry.sampling}) if entry.sampling else shared)
        except InputError as error:
            raise InputError(f"{entry.origin}: {error}") from error
    return params


def _as_chat(prompt: Mapping[str, Any]) -> Mapping[str, Any]:
    if prompt.keys() - {"chat_template_kwargs", "multi_modal_data"} != {"prompt"}:
        return prompt
    data, content = prompt.get("multi_modal_data"), prompt["prompt"]
    if isinstance(data, Mapping) and (images := data.get("image")):
        content = [{"type": "image"}] * (len(images) if isinstance(images, list) else 1) + [{"text": content}]
    options = {key: value for key, value in prompt.items() if key != "prompt"}
    return {"messages": [{"role": "user", "content": content}], **options}


def _print_text(results: Iterator[RequestOutput]) -> None:
    shown = 0
    for result in results:
        text = result.outputs[0].text
        print(printable(text[shown:]) if sys.stdout.isatty() else text[shown:], end="", flush=True)
        shown = len(text)
    print(flush=True)
    if result.outputs[0].finish_reason == "length":
        tell("Stopped at the length limit; --max-tokens and --max-model-len set it")


def _write_results(results: Iterator[RequestOutput], entries: Sequence[Entry], file: TextIO) -> None:
    """In the input's order, each as soon as those before it are out."""
    waiting: dict[int, str] = {}
    written = 0
    # A bar would be drawn over the results if both went to the terminal.
    with progress_bar(len(entries) > 1 and not file.isatty()) as bar:
        task = bar.add_task("Generating", total=len(entries))
        try:
            for result in results:
                waiting[result.index] = result_line(entries[result.index], result)
                while written in waiting:
                    file.write(waiting.pop(written))
                    written += 1
                file.flush()
                bar.advance(task)
        finally:
            file.writelines(waiting[index] for index in sorted(waiting))  # what finished before an interruption
