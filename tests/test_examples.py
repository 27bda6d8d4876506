import ast
import json
import re
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

from hpu_runtime import InputError
from hpu_runtime.building import BuildContext, CacheFormat, Kernels, load_layers
from hpu_runtime.moe import MoE, MoeConfig, RoutingConfig
from tests.support.double import ROOT


def run(name, *arguments):
    done = subprocess.run([sys.executable, ROOT / "examples" / name, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


def test_the_warm_up_job_hands_its_plan_to_the_next_start(checkpoints, tmp_path):
    *timed, last = run("warmup_job.py", checkpoints.get("llama").folder, tmp_path).splitlines()
    assert last == f"{len(timed)} buckets; 0 graphs built while serving"


def test_a_plan_from_recorded_traffic_is_quicker_and_is_used(checkpoints, tmp_path):
    *speeds, passes = run("plan_from_traffic.py", checkpoints.get("llama").folder, tmp_path / "new").splitlines()
    default, fitted = (int(line.split()[1]) for line in speeds)
    assert fitted > default
    assert 0 < len(ast.literal_eval(passes)) <= len(json.loads((tmp_path / "new/plan.json").read_text())["buckets"])


def test_a_model_of_your_own_decodes_as_it_prefills():
    assert float(re.fullmatch(r".* by (\S+)\n", run("own_model.py"))[1]) < 1e-4


def test_own_layers_load_from_files_that_hold_other_tensors_too(platform, tmp_path):
    def loaded(tensors):
        config = MoeConfig(routing=RoutingConfig(num_experts=1, top_k=1), inner_size=16)
        layer = MoE(BuildContext(Kernels(platform, torch.float32), CacheFormat(16, 16)), config, 16, "block")
        save_file(tensors, tmp_path / "own.safetensors")
        load_layers(layer, platform, [str(tmp_path / "own.safetensors")])
        return layer

    gate, up, down, x = (torch.randn(16, 16, generator=torch.Generator().manual_seed(seed)) / 4 for seed in range(4))
    tensors = {f"block.mlp.experts.0.{name}.weight": each for name, each in (("w1", gate), ("w3", up), ("w2", down))}
    with pytest.raises(InputError, match=r"lacks block\.mlp\.gate\.weight"):
        loaded(tensors)
    layer = loaded(tensors | {"block.mlp.gate.weight": torch.ones(1, 16), "own.weight": torch.ones(3)})
    expected = (torch.nn.functional.silu(x @ gate.T) * (x @ up.T)) @ down.T
    torch.testing.assert_close(layer(x.to(platform.device)).cpu(), expected, atol=1e-5, rtol=0)
