"""Every family against one uncached pass of transformers."""

import numpy as np
import pytest
import torch

from graphs import Bucket, Plan
from hpu_runtime import SamplingParams
from tests.support.checkpoints import (
    FAMILIES,
    MOE_FAMILIES,
    assert_matches_transformers,
    logprob_errors,
    random_prompts,
)

GREEDY = SamplingParams(temperature=0, max_tokens=6, logprobs=5)
SCORED = SamplingParams(temperature=0, max_tokens=6, logprobs=5, prompt_logprobs=2)


@pytest.mark.parametrize("family", FAMILIES)
def test_batches_across_block_chunk_and_bucket_edges(start, checkpoints, family, kernels, interpret_only):
    interpret_only("qwen3", "mixtral", "gemma3", "llama4", "bloom", "deepseek_v3", "mamba2", "nemotron_h")
    checkpoint = checkpoints.get(family)
    # Llama keeps the whole plan even where --max-graphs cuts it for the others.
    llm = start(checkpoint, kernels=kernels, **{"max_graphs": 6} if family == "llama" else {})
    results = llm.generate(random_prompts(1, 15, 16, 17, 49, 30), SCORED)
    assert_matches_transformers(checkpoint, results)
    for result in results:
        tokens = result.prompt_token_ids + result.outputs[0].token_ids
        assert tokens[-6:] == checkpoint.logits(tokens).argmax(-1)[-7:-1].tolist()
        assert result.prompt_logprobs[0] is None
        assert all(token in entries for token, entries in zip(tokens[1:], result.prompt_logprobs[1:], strict=False))
    if family == "mamba2":
        assert llm.stats().kernels["mamba.convolution"] == kernels.replace("auto", "static")
    else:
        assert llm.stats().kernels["attention"] == kernels.replace("auto", "ragged")
    assert llm.stats().graphs_built_after_warmup == 0


@pytest.mark.parametrize("family", FAMILIES)
def test_prefix_hits_and_preemption(start, checkpoints, family, kernels, interpret_only):
    interpret_only("llama", "gemma3", "bamba")
    checkpoint = checkpoints.get(family)
    llm = start(checkpoint, kernels=kernels, num_gpu_blocks_override=5, max_model_len=64)
    [shared], tails = random_prompts(32), random_prompts(13, 12, 14, seed=1)
    prompts = [{"prompt_token_ids": shared["prompt_token_ids"] + tail["prompt_token_ids"]} for tail in tails]
    results = llm.generate(prompts, GREEDY)
    assert_matches_transformers(checkpoint, results)
    assert [result.num_cached_tokens for result in results] == [0, 32, 32]
    assert (llm.stats().preemptions > 0) == (family != "mamba2")  # a state never grows


def test_mixed_passes(start, checkpoints, kernels):
    checkpoint = checkpoints.get("qwen2")
    llm = start(checkpoint, kernels=kernels, plan=Plan([Bucket(24, 8, 3, 12)]), max_num_batched_tokens=20)
    assert_matches_transformers(checkpoint, llm.generate(random_prompts(3, 40, 9, 33), SCORED))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
# With experts, a rounding that flips one choice outweighs all others; tests/moe holds their kernels to the dtype.
@pytest.mark.parametrize("family", [family for family in FAMILIES if family not in MOE_FAMILIES])
def test_half_precision_is_no_noisier_than_transformers(start, checkpoints, device, family, kernels, dtype):
    if (kernels, device) == ("triton", "cpu") and (family, dtype) != ("qwen3", "float16"):
        pytest.skip("Triton's interpreter is slow, and has no bfloat16 arithmetic")
    if (kernels, dtype) == ("hpu", "float16"):
        pytest.skip("the SDK's fused ops take no float16")
    checkpoint = checkpoints.get(family)
    results = start(checkpoint, kernels=kernels, dtype=dtype).generate(random_prompts(17, 49, 30), SCORED)
    noise = []
    for result in results:
        tokens = result.prompt_token_ids + result.outputs[0].token_ids
        noise.append(abs(checkpoint.logprobs(tokens, getattr(torch, dtype)) - checkpoint.logprobs(tokens)).ravel())
    errors, noise = logprob_errors(checkpoint, results), np.concatenate(noise)
    assert np.sqrt(np.mean(errors**2)) < 1.5 * np.sqrt(np.mean(noise**2))
    assert errors.max() < 1.5 * noise.max()


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "default"},
        {"rope_type": "linear", "factor": 2.5},
        {"rope_type": "dynamic", "factor": 2.0},
        {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128, "truncate": False},
        {
            "rope_type": "yarn",
            "factor": 8.0,
            "original_max_position_embeddings": 64,
            "beta_fast": 4.0,
            "beta_slow": 2.0,
        },
        {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128, "attention_factor": 1.3},
        {
            "rope_type": "yarn",
            "factor": 4.0,
            "original_max_position_embeddings": 128,
            "mscale": 2.0,
            "mscale_all_dim": 0.5,
        },
    ],
    ids=lambda rope: "-".join(map(str, rope.values())),
)
@pytest.mark.parametrize("spelling", ["transformers-5", "transformers-4", "type"])
def test_rope_scalings_in_each_spelling(start, checkpoints, tmp_path, rope, spelling):
    checkpoint = checkpoints.get("llama", rope_parameters={**rope, "rope_theta": 300.0})
    folder = checkpoint.folder
    if spelling != "transformers-5":
        scaling = {("type" if (key, spelling) == ("rope_type", "type") else key): value for key, value in rope.items()}
        old = {"rope_scaling": scaling if len(rope) > 1 else None, "rope_theta": 300, "torch_dtype": "float32"}
        folder = checkpoint.copy(tmp_path, rope_parameters=..., dtype=..., head_dim=..., **old)
    llm = start(folder, max_graphs=2, skip_warmup=True)
    assert_matches_transformers(checkpoint, llm.generate(random_prompts(100), GREEDY))


@pytest.mark.parametrize(
    ("family", "overrides", "edits"),
    [
        ("qwen2", {}, {"layer_types": ...}),
        ("qwen2", {"use_sliding_window": False}, {"layer_types": ..., "sliding_window": 4}),
        ("qwen3", {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 0}, {}),
        ("mistral", {"sliding_window": None}, {}),
        (
            "llama",
            {"attention_bias": True, "num_key_value_heads": 6},
            {"num_key_value_heads": ..., "architectures": ...},
        ),
    ],
)
def test_config_variants(start, checkpoints, tmp_path, family, overrides, edits):
    checkpoint = checkpoints.get(family, **overrides)
    llm = start(checkpoint.copy(tmp_path, **edits), max_graphs=2, skip_warmup=True)
    assert_matches_transformers(checkpoint, llm.generate(random_prompts(40), GREEDY))
