"""One rank: runs each case of a file, and writes what came of it."""

import importlib
import json
import os
import sys
from datetime import timedelta
from functools import partial
from pathlib import Path

from hpu_runtime import LLM, InputError, SamplingParams


def run(model, prompts, settings):
    from hpu_runtime.core.settings import Settings
    from hpu_runtime.loading.weights import weight_bytes
    from hpu_runtime.runner.blueprint import Blueprint

    try:
        llm = LLM(model, **settings)
    except InputError as error:
        return {"error": str(error)}
    outputs = [
        each.outputs[0] for each in llm.generate(prompts, SamplingParams(temperature=0.7, max_tokens=4, logprobs=3))
    ]
    loaded = llm._engine.runner.blueprint
    unloaded = Blueprint.draw(loaded.model.config, Settings(**settings), loaded.kernels.platform).model
    return {
        "tokens": [output.token_ids for output in outputs],
        "logprobs": [entry.logprob for output in outputs for step in output.logprobs for entry in step.values()],
        "weights": weight_bytes(unloaded),
        "blocks": llm.stats().num_blocks,
    }


def meet_through_a_file(folder, rank):
    """torch's own rendezvous would listen on every address of the machine."""
    import torch.distributed as dist

    meeting = {"init_method": f"file://{folder}/store", "rank": rank, "world_size": int(os.environ["WORLD_SIZE"])}
    dist.init_process_group = partial(dist.init_process_group, timeout=timedelta(seconds=200), **meeting)


if __name__ == "__main__":
    importlib.import_module("hpu_runtime.platforms")  # before torch, as the manual asks
    folder, rank, results = Path(sys.argv[1]), int(os.environ["RANK"]), {}
    meet_through_a_file(folder, rank)
    for name, case in json.loads((folder / "cases.json").read_text()).items():
        own = case.pop("later_ranks", {}) if rank else {}
        results[name] = run(case["model"], case["prompts"], case["settings"] | own)
    (folder / f"rank{rank}.json").write_text(json.dumps(results))
