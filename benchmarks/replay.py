"""The cost model against a card: one trace through a fitted plan and through vllm-gaudi's list. Needs an H100.

The kernels are `static`, whose cost depends on padding as Gaudi's does. The model is calibrated on the default plan's
buckets, so most buckets of both lists are ones that it never timed.
"""

import argparse
import gc
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.plans import halves
from benchmarks.table import print_table
from hpu_runtime import LLM, SamplingParams, warmup
from hpu_runtime.planning import Deployment, Trace, fit_plan, read_plan, simulate, write_plan
from hpu_runtime.planning.presets import PRESETS

SETTINGS: dict[str, Any] = {
    "kernels": "static",
    "max_model_len": 4096,
    "max_num_seqs": 128,
    "max_num_batched_tokens": 2048,
    "num_gpu_blocks_override": 2000,
}
RANDOM_WEIGHTS: dict[str, Any] = {"load_format": "dummy", "skip_tokenizer_init": True, "dtype": "bfloat16"}


def measure(model: Path, plan: Path, deployment: Deployment, trace: Trace) -> dict[str, object]:
    gc.collect()
    torch.cuda.empty_cache()
    began = time.perf_counter()
    llm = LLM(model, plan=plan, **SETTINGS, **RANDOM_WEIGHTS)
    start_seconds = time.perf_counter() - began
    random, vocab_size = np.random.default_rng(0), deployment.config.vocab_size
    prompts = [{"prompt_token_ids": random.integers(0, vocab_size, r.prompt_length).tolist()} for r in trace.requests]
    params = [SamplingParams(temperature=0, max_tokens=r.output_length, ignore_eos=True) for r in trace.requests]
    began = time.perf_counter()
    results = llm.generate(prompts, params)
    speed = sum(len(result.outputs[0].token_ids) for result in results) / (time.perf_counter() - began)
    predicted = simulate(deployment, llm.plan, trace).output_tokens_per_second
    return {
        "device": llm.stats().device,
        "graphs": len(llm.plan),
        "start-up, s": start_seconds,
        "output tokens/s": speed,
        "modelled": predicted,
        "error": f"{predicted / speed - 1:+.1%}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="Fitted on its first half, and replayed from its second.")
    parser.add_argument("--requests", type=int, default=400)
    parser.add_argument("--config", type=Path, help="A config.json, in place of Llama-3.1-8B's.")
    options = parser.parse_args()
    seen, unseen = halves(options.trace)
    trace = Trace(unseen.sample(options.requests, SETTINGS["max_model_len"])[0])
    with tempfile.TemporaryDirectory() as folder:
        model, timings, ours, peer = (Path(folder, name) for name in ("", "timings.json", "plan.json", "peer.txt"))
        config = options.config.read_text() if options.config else json.dumps(PRESETS["llama-3.1-8b"])
        (model / "config.json").write_text(config)
        warmup(model, timings=timings, **SETTINGS, **RANDOM_WEIGHTS)
        deployment = Deployment(model, hardware="h100", timings=timings, **SETTINGS)
        gaudi = Deployment(model, hardware="gaudi2", **SETTINGS)
        write_plan(fit_plan(deployment, seen, mixed_passes=False), deployment, ours)
        write_plan(read_plan("vllm-gaudi:exp", gaudi), gaudi, peer)
        print(f"The calibration is within {deployment.calibration_error:.1%} of every timed bucket.\n")
        lists = {"fitted": ours, "vllm-gaudi's": peer}
        print_table([{"plan": name, **measure(model, plan, deployment, trace)} for name, plan in lists.items()])


if __name__ == "__main__":
    main()
