"""Whole decode steps and prefills of Llama-3.1-8B with random weights, beside vLLM's engine. Needs an H100."""

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

import numpy as np
import torch

import hpu_runtime
from benchmarks.gpu import Ceilings
from benchmarks.table import print_table
from hpu_runtime.core.json_file import JsonFile
from hpu_runtime.models.families import read_model_config
from hpu_runtime.planning.presets import PRESETS

LLAMA_8B = {"architectures": ["LlamaForCausalLM"], **PRESETS["llama-3.1-8b"]}
SETTINGS = {
    "load_format": "dummy",
    "skip_tokenizer_init": True,
    "dtype": "bfloat16",
    "max_model_len": 16384,
    "max_num_seqs": 256,
    "max_num_batched_tokens": 8192,
    "enable_prefix_caching": False,
}
DECODES = [(1, 128), (1, 8192), (64, 128), (64, 1024), (256, 128)]
PREFILLS = [2048, 8192]
SHORT, LONG = 16, 144
_CACHE_BLOCKS = 800  # of 16 MiB: enough for every case, and two engines fit on the card

OURS = {
    "triton": {"kernels": "triton"},
    "fp8": {"quantization": "fp8"},
    "fp8-cache": {"quantization": "fp8", "kv_cache_dtype": "fp8"},
    "static": {"kernels": "static"},
}

Timer = Callable[[int, int, int], float]


def timer(package: ModuleType, folder: str, **settings: object) -> Timer:
    """Starts an engine. The result gives the seconds to generate so many tokens for a batch of prompts."""
    began = time.perf_counter()
    llm = package.LLM(folder, **SETTINGS, **settings)
    print(
        f"{package.__name__} {settings.get('kernels', '')} started in {time.perf_counter() - began:.1f} s", flush=True
    )

    def seconds(batch: int, length: int, tokens: int) -> float:
        ids = np.random.default_rng(0).integers(0, LLAMA_8B["vocab_size"], (batch, length)).tolist()
        params = package.SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
        began = time.perf_counter()
        results = llm.generate([{"prompt_token_ids": each} for each in ids], params, use_tqdm=False)
        elapsed = time.perf_counter() - began
        assert all(len(result.outputs[0].token_ids) == tokens for result in results)
        return elapsed

    return seconds


def measure(timers: dict[str, Timer], rounds: int) -> dict[str, list[float]]:
    """Median seconds in each case, the engines taking turns. A step is the long run less the short one."""

    def step(seconds: Timer, batch: int, length: int) -> float:
        return (seconds(batch, length, LONG) - seconds(batch, length, SHORT)) / (LONG - SHORT)

    results: dict[str, list[float]] = {name: [] for name in timers}
    for batch, length in [*DECODES, *((0, length) for length in PREFILLS)]:
        for seconds in timers.values():
            seconds(batch or 1, length, 2)
        turns = [
            [step(seconds, batch, length) if batch else seconds(1, length, 1) for seconds in timers.values()]
            for _ in range(rounds if batch else 3 * rounds)
        ]
        for name, times in zip(timers, zip(*turns, strict=True), strict=True):
            results[name].append(statistics.median(times))
    return results


def floors(ceilings: Ceilings) -> list[float]:
    config = read_model_config(JsonFile("config.json", LLAMA_8B))
    weights, head = (
        sum(body.parameters(config.hidden_size) for body in config.bodies),
        config.vocab_size * config.hidden_size,
    )
    layers = len(config.blocks)
    head_dim = config.hidden_size // LLAMA_8B["num_attention_heads"]
    token_bytes, pair_flops = (
        4 * layers * LLAMA_8B[heads] * head_dim for heads in ("num_key_value_heads", "num_attention_heads")
    )
    contexts = [(batch, batch * (length + (SHORT + LONG) / 2)) for batch, length in DECODES]
    return [
        *(ceilings.floor(2 * (weights + head) + keys * token_bytes, 2 * (weights + head) * b) for b, keys in contexts),
        *(ceilings.floor(2 * (weights + head), 2 * weights * n + pair_flops * n * n / 2) for n in PREFILLS),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engines", nargs="+", default=["vllm", "triton", "static"], choices=["vllm", *OURS])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    ceilings = Ceilings.measure()
    torch.cuda.empty_cache()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(LLAMA_8B))
        timers, results = {}, {}
        if "vllm" in options.engines:
            import vllm

            timers["vllm"] = timer(
                vllm, folder, kv_cache_memory_bytes=_CACHE_BLOCKS * 2**24, gpu_memory_utilization=0.45
            )
            torch.backends.cuda.enable_cudnn_sdp(True)  # importing vLLM turns it off, which would slow `static`
        for name, settings in OURS.items():
            if name in options.engines:
                timers[name] = timer(hpu_runtime, folder, num_gpu_blocks_override=_CACHE_BLOCKS, **settings)
                results |= measure(timers, 1 if name == "static" else options.rounds)
                timers.clear()  # frees the card for the next
    results["floor"] = floors(ceilings)
    names = [*(f"decode {batch} x {length}" for batch, length in DECODES), *(f"prefill {n}" for n in PREFILLS)]
    print(f"{ceilings}. Milliseconds.\n")
    rows = []
    for index, name in enumerate(names):
        times = {engine: seconds[index] * 1e3 for engine, seconds in results.items()}
        ratios = {
            f"{key} / triton": times[key] / times["triton"]
            for key in ("vllm", "fp8", "fp8-cache", "floor")
            if {key, "triton"} <= set(times)
        }
        rows.append({"case": name, **times, **ratios})
    print_table(rows)


if __name__ == "__main__":
    main()
