"""The time and memory of `buckets plan` as a trace grows. The given trace is repeated, later each time."""

import argparse
import csv
import itertools
import os
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.table import print_table
from hpu_runtime.planning import Trace, read_trace

ROWS = 10_000, 100_000, 1_000_000


def write_rows(trace: Trace, count: int, path: Path) -> None:
    span = trace.requests[-1].time - trace.requests[0].time
    rows = (
        (each.time + lap * span, each.prompt_length, each.output_length)
        for lap in itertools.count()
        for each in trace.requests
    )
    with path.open("w", newline="") as file:
        header = "time", "prompt_tokens", "output_tokens"
        csv.writer(file).writerows(itertools.chain([header], itertools.islice(rows, count)))


def measure(path: Path) -> dict[str, float]:
    command = "-m hpu_runtime buckets plan --preset llama-3.1-8b --max-model-len 4096 --trace"
    quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
    began = time.perf_counter()
    child = os.posix_spawn(sys.executable, [sys.executable, *command.split(), path], os.environ, file_actions=quiet)
    _, status, usage = os.wait4(child, 0)
    if status:
        sys.exit("buckets plan failed")
    return {"seconds": time.perf_counter() - began, "peak MiB": usage.ru_maxrss / 2**10}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    trace, results = read_trace(parser.parse_args().trace), []
    with tempfile.TemporaryDirectory() as folder:
        for count in ROWS:
            write_rows(trace, count, path := Path(folder, "trace.csv"))
            results.append({"rows": f"{count:,}", **measure(path)})
    print_table(results)


if __name__ == "__main__":
    main()
