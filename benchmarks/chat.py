"""Start-up and a chat trace on Llama-3.1-8B, beside vLLM. Each run is a new process with the whole H100."""

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.table import print_table

MODEL = "llama-3.1-8b"
SAMPLING = {"temperature": 0.8, "top_p": 0.9}
_CACHES = "VLLM_CACHE_ROOT", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"
Lengths = tuple[list[int], list[int]]


def serve(name: str, folder: str, launched: float, lengths: Lengths | None) -> dict[str, float]:
    from benchmarks.engines import Engine

    engine = Engine(name, folder)
    list(engine.stream([128], [1], **SAMPLING))
    figures = {"first token": time.time() - launched}
    if lengths:
        list(engine.stream([128] * 33, range(1, 34), **SAMPLING))  # vLLM compiles its top-p kernels on first use
        times, began = [[] for _ in lengths[0]], time.perf_counter()
        for index in engine.stream(*lengths, **SAMPLING):
            times[index].append(time.perf_counter())
        figures["tokens/s"] = sum(lengths[1]) / (time.perf_counter() - began)
        assert list(map(len, times)) == lengths[1]
        figures["p99"] = 1e3 * np.percentile(np.concatenate([np.diff(each) for each in times]), 99)
    engine.close()
    return figures


def in_new_process(name: str, folder: str, lengths: Lengths | None) -> dict[str, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        figures = pool.submit(serve, name, folder, time.time(), lengths).result()
    print(name, figures, file=sys.stderr, flush=True)
    return figures


def start_row(case: str, *runs: dict[str, float]) -> dict[str, object]:
    theirs, own = (run["first token"] for run in runs)
    return {"Seconds to the first token": f"Start-up, {case}", "vLLM": theirs, "Ours": own, "vLLM / ours": theirs / own}


def main() -> None:
    # Imported here, so that a timed process loads only its own engine.
    from benchmarks.engines import LIMITS, PEERS, write_config
    from benchmarks.gpu import card_name
    from benchmarks.plans import halves

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="Its second half is replayed.")
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("--engine", default="triton", choices=PEERS)
    parser.add_argument("--start-up", action="store_true", help="Also report start-up, cold and with warm caches.")
    options = parser.parse_args()
    requests = halves(options.trace)[1].sample(options.requests, LIMITS["max_model_len"])[0]
    lengths = [each.prompt_length for each in requests], [each.output_length for each in requests]
    cold, warm = [], []
    with tempfile.TemporaryDirectory() as folder:
        write_config(MODEL, folder)
        for name in (PEERS[options.engine], options.engine):
            os.environ.update({cache: f"{folder}/{name}/{cache}" for cache in _CACHES})
            cold.append(in_new_process(name, folder, lengths))
            if options.start_up:
                warm.append(in_new_process(name, folder, None))
    peer, own = cold
    speeds = {"Case": f"Chat, {options.engine}", "vLLM's tokens/s": peer["tokens/s"], "Ours": own["tokens/s"]}
    gaps = {"vLLM's p99, ms": peer["p99"], "Our p99, ms": own["p99"]}
    print(f"{card_name()}.\n")
    print_table([speeds | gaps | {"vLLM / ours, in time": own["tokens/s"] / peer["tokens/s"]}])
    if options.start_up:
        print()
        print_table([start_row("cold", *cold), start_row("warm caches", *warm)])


if __name__ == "__main__":
    main()
