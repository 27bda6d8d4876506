"""What fp8 costs in accuracy: SmolLM2's perplexity on a text file, by default the start of Python's manual."""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from benchmarks.table import print_table
from hpu_runtime import LLM, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CASES = {
    "bf16": {},
    "fp8 weights": {"quantization": "fp8"},
    "fp8 weights and cache": {"quantization": "fp8", "kv_cache_dtype": "fp8"},
}
_WINDOW = 512
_MOST_TOKENS = 16_384


def perplexity(text: str, **settings: str) -> tuple[float, int]:
    limits = {"max_model_len": _WINDOW + 1, "max_num_seqs": 32, "num_gpu_blocks_override": 16, "skip_warmup": True}
    llm = LLM(MODEL, dtype="bfloat16", **limits, **settings)
    ids = llm.get_tokenizer().encode(text)[:_MOST_TOKENS]
    windows = [{"prompt_token_ids": ids[start : start + _WINDOW]} for start in range(0, len(ids), _WINDOW)]
    logprobs = [
        entries[token].logprob
        for result in llm.generate(windows, SamplingParams(max_tokens=1, prompt_logprobs=0))
        for token, entries in zip(result.prompt_token_ids[1:], result.prompt_logprobs[1:], strict=True)
    ]
    return float(np.exp(-np.mean(logprobs))), len(logprobs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path)
    path = parser.parse_args().text
    text = " ".join((path.read_text() if path else " ".join(topics.values())).split())
    results = {name: perplexity(text, **settings) for name, settings in CASES.items()}
    print_table(
        [
            {
                "case": name,
                "tokens": tokens,
                "perplexity": f"{value:.3f}",
                "rise": f"{value / results['bf16'][0] - 1:.1%}",
            }
            for name, (value, tokens) in results.items()
        ]
    )


if __name__ == "__main__":
    main()
