"""Checkpoints as their authors published them, where that differs from what transformers saves today."""

import json

import pytest
import torch
from safetensors.torch import save_file

from hpu_runtime import InputError, SamplingParams
from tests.support.checkpoints import assert_matches_transformers, random_prompts
from tests.support.fp8_checkpoints import tensors_of

GREEDY = SamplingParams(temperature=0, max_tokens=3, logprobs=3)
QUICK = {"max_graphs": 2, "skip_warmup": True}


@pytest.mark.parametrize(
    ("family", "architecture", "tower"),
    [
        ("gemma3", "Gemma3ForConditionalGeneration", "vision_tower"),
        ("llama4", "Llama4ForConditionalGeneration", "vision_model"),
    ],
)
def test_a_multimodal_checkpoint_serves_text(start, checkpoints, tmp_path, family, architecture, tower):
    checkpoint = checkpoints.get(family)
    tensors = {f"language_model.{name}": tensor for name, tensor in tensors_of(checkpoint.folder).items()}
    tensors |= {f"{tower}.patch.weight": torch.ones(3), "multi_modal_projector.linear.weight": torch.ones(3)}
    save_file(tensors, tmp_path / "model.safetensors")
    text = json.loads((checkpoint.folder / "config.json").read_text())
    config = {"architectures": [architecture], "text_config": text, "vision_config": {}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_matches_transformers(checkpoint, start(tmp_path, **QUICK).generate(random_prompts(40), GREEDY))


@pytest.mark.parametrize(
    ("family", "edits"),
    [
        (
            "gemma3",
            {
                "layer_types": ...,
                "sliding_window_pattern": 2,
                "rope_parameters": ...,
                "rope_theta": 1000.0,
                "rope_scaling": {"rope_type": "linear", "factor": 8.0},
                "rope_local_base_freq": 50.0,
            },
        ),
        ("llama4", {"layer_types": ..., "moe_layers": ..., "attn_temperature_tuning": 4}),
        ("bloom", {"hidden_size": ..., "n_embed": 96, "architectures": ["BloomModel"]}),
        ("bamba", {"mamba_d_head": "auto"}),
        ("granite_hybrid", {"layer_types": ["mamba", "attention"]}),
        ("nemotron_h", {"layers_block_type": ..., "hybrid_override_pattern": "M*-E"}),
    ],
)
def test_older_config_spellings(start, checkpoints, tmp_path, family, edits):
    checkpoint = checkpoints.get(family)
    llm = start(checkpoint.copy(tmp_path, **edits), **QUICK)
    assert_matches_transformers(checkpoint, llm.generate(random_prompts(40), GREEDY))


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("gemma3", "final_logit_softcapping", 30.0),
        ("gemma3", "use_bidirectional_attention", True),
        ("bloom", "apply_residual_connection_post_layernorm", True),
        ("deepseek_v2", "topk_method", "sampled"),
        ("nemotron_h", "moe_latent_size", 16),
        ("mamba2", "rms_norm", False),
    ],
)
def test_an_option_that_would_be_ignored_is_refused(start, checkpoints, tmp_path, family, key, value):
    with pytest.raises(InputError, match=key):
        start(checkpoints.get(family).copy(tmp_path, **{key: value}))
