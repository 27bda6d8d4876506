"""A chat trace on Llama-3.1-8B, beside vLLM. Each engine has the whole H100 in turn."""

import argparse
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks.engines import LIMITS, PEERS, SAMPLING, Engine, config_folder
from benchmarks.gpu import card_name
from benchmarks.plans import halves
from benchmarks.table import print_table


def replay(name: str, prompts: list[int], outputs: list[int]) -> tuple[float, float]:
    """Output tokens a second, and the 99th percentile of the milliseconds between a request's tokens."""
    engine = Engine(name, config_folder("llama-3.1-8b"))
    list(engine.stream([128] * 33, range(1, 34), **SAMPLING))  # vLLM compiles its top-p kernels on first use
    times, began = [[] for _ in prompts], time.perf_counter()
    for index in engine.stream(prompts, outputs, **SAMPLING):
        times[index].append(time.perf_counter())
    speed = sum(outputs) / (time.perf_counter() - began)
    assert list(map(len, times)) == outputs
    p99 = 1e3 * np.percentile(np.concatenate([np.diff(each) for each in times]), 99)
    print(name, speed, p99, file=sys.stderr, flush=True)
    engine.close()
    return speed, p99


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="Its second half is replayed.")
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("--engine", default="triton", choices=PEERS)
    options = parser.parse_args()
    requests = halves(options.trace)[1].sample(options.requests, LIMITS["max_model_len"])[0]
    lengths = [each.prompt_length for each in requests], [each.output_length for each in requests]
    (peer_speed, peer_p99), (speed, p99) = (replay(name, *lengths) for name in (PEERS[options.engine], options.engine))
    speeds = {"Case": f"Chat, {options.engine}", "vLLM's tokens/s": peer_speed, "Ours": speed}
    print(f"{card_name()}.\n")
    print_table([speeds | {"vLLM's p99, ms": peer_p99, "Our p99, ms": p99, "vLLM / ours, in time": speed / peer_speed}])


if __name__ == "__main__":
    main()
