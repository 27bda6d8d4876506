"""SmolLM2 on the CPU, beside transformers' `generate` in its better dtype for each case."""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from benchmarks.table import print_table
from hpu_runtime import LLM, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS = 64
STARTS = {
    "ours": f"from hpu_runtime import LLM; LLM({MODEL!r}, device='cpu')",
    "transformers": (
        "from transformers import AutoModelForCausalLM, AutoTokenizer;"
        f"AutoTokenizer.from_pretrained({MODEL!r}); AutoModelForCausalLM.from_pretrained({MODEL!r})"
    ),
}


def medians(contenders: Mapping[str, Callable[[], object]], rounds: int = 3) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, call in contenders.items():
            began = time.perf_counter()
            call()
            times[name].append(time.perf_counter() - began)
    return {name: statistics.median(each) for name, each in times.items()}


def peer_generate(model: torch.nn.Module, prompts: list[list[int]], batch: int, tokens: int = NEW_TOKENS) -> None:
    """Left-padded batches of prompts of like length."""
    prompts = sorted(prompts, key=len)
    for start in range(0, len(prompts), batch):
        some = prompts[start : start + batch]
        ids = torch.tensor([[0] * (len(some[-1]) - len(prompt)) + prompt for prompt in some])
        model.generate(ids, attention_mask=ids > 0, do_sample=False, min_new_tokens=tokens, max_new_tokens=tokens)


def floor(model: torch.nn.Module, prompts: list[list[int]]) -> float:
    """In float32: each step reads the weights or multiplies by them, whichever takes longer."""
    stream, square = torch.randn(2**27), torch.randn(2048, 2048)
    rates = medians(
        {
            "read": stream.sum,
            "matmul": partial(torch.ops.mkldnn._linear_pointwise, square, square, None, "none", [], ""),
        },
        5,
    )
    weights = model.num_parameters()
    read, token = weights / stream.numel() * rates["read"], rates["matmul"] / 2048**3
    prefill = sum(map(len, prompts)) * model.num_parameters(exclude_embeddings=True) * token
    return max(read, prefill) + (NEW_TOKENS - 1) * max(read, len(prompts) * weights * token)


def main() -> None:
    llm = LLM(MODEL, device="cpu", enable_prefix_caching=False)
    wide, narrow = (
        AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype) for dtype in (torch.float32, torch.bfloat16)
    )
    random = np.random.default_rng(0)
    params = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True)
    rows = []
    for name, lengths in (("1 prompt of 32", [32]), ("32 prompts of 16 to 256", np.geomspace(16, 256, 32).astype(int))):
        prompts = [random.integers(20, 49152, length).tolist() for length in random.permutation(lengths)]
        # Where the CPU emulates bfloat16, a whole batch in it takes minutes, so a short trial picks the dtype.
        trial = [prompt[:16] for prompt in prompts]
        trials = medians({model: partial(peer_generate, model, trial, 32, 8) for model in (wide, narrow)}, 1)
        models = [wide, narrow] if trials[narrow] < 2 * trials[wide] else [wide]
        peers = {
            f"{model.dtype}, batches of {batch}": partial(peer_generate, model, prompts, batch)
            for model in models
            for batch in {min(16, len(prompts)), len(prompts)}
        }
        seconds = medians({**peers, "ours": partial(llm.generate, [{"prompt_token_ids": p} for p in prompts], params)})
        best = min(peers, key=seconds.__getitem__)
        rows.append(_row(name, seconds[best], seconds["ours"], floor(wide, prompts), best.removeprefix("torch.")))
    run = partial(subprocess.run, check=True, capture_output=True)
    seconds = medians({name: partial(run, [sys.executable, "-c", code]) for name, code in STARTS.items()})
    rows.append(_row("start-up", seconds["transformers"], seconds["ours"], "", "defaults"))
    print(f"{llm.stats().device}, torch {torch.__version__}. Seconds, for {NEW_TOKENS} new tokens a prompt.\n")
    print_table(rows)


def _row(case: str, peer: float, ours: float, floor: float | str, settings: str) -> dict[str, object]:
    return {
        "case": case,
        "transformers": peer,
        "its settings": settings,
        "ours": ours,
        "floor": floor,
        "ratio": peer / ours,
    }


if __name__ == "__main__":
    main()
