"""From launching Python to the first token of Llama-3.1-8B, beside vLLM. Needs an H100."""

import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

from benchmarks.engines import SAMPLING, Engine, write_config
from benchmarks.gpu import card_name
from benchmarks.table import print_table

_CACHES = "VLLM_CACHE_ROOT", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"


def first_token(name: str, folder: str) -> float:
    engine = Engine(name, folder)
    list(engine.stream([128], [1], **SAMPLING))
    arrived = time.time()
    engine.close()
    return arrived


def seconds_in_new_process(name: str, folder: str) -> float:
    os.environ.update({cache: f"{folder}/{name}/{cache}" for cache in _CACHES})
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        launched = time.time()
        return pool.submit(first_token, name, folder).result() - launched


def main() -> None:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        write_config("llama-3.1-8b", folder)
        for case in ("Start-up, cold", "Start-up, warm caches"):
            theirs, own = (seconds_in_new_process(name, folder) for name in ("vLLM", "triton"))
            rows.append({"Seconds to the first token": case, "vLLM": theirs, "Ours": own, "vLLM / ours": theirs / own})
    print(f"{card_name()}.\n")
    print_table(rows)


if __name__ == "__main__":
    main()
