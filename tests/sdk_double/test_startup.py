"""Row 2, and the knobs that take effect at import. Each case needs a process of its own."""

import json
import subprocess
import sys

import pytest

from tests.sdk_double.launch import environment


def run(code: str, variables: dict[str, str]) -> subprocess.CompletedProcess:
    return subprocess.run([sys.executable, "-c", code], env=variables, capture_output=True, text=True, check=False)


def output_of(code: str, variables: dict[str, str]) -> str:
    process = run(code, variables)
    assert process.returncode == 0, process.stderr
    return process.stdout.strip()


@pytest.mark.parametrize(("build", "reason"), [("public", "Lazy mode"), ("mismatched", "major/minor")])
def test_the_import_refuses_a_torch_that_cannot_run_lazy_mode(build, reason):
    error = run("import habana_frameworks.torch", environment("lazy", torch_build=build)).stderr.splitlines()[-1]
    assert error.startswith("AssertionError")
    assert reason in error


def test_a_cuda_build_breaks_the_import_of_torch_itself():
    error = run("import torch", environment(None, torch_build="cuda")).stderr
    assert "+cu128 is neither HPU fork nor CPU upstream" in error
    assert "Failed to load the backend extension" in error


def test_without_a_driver_there_is_no_device():
    code = "import torch; h = torch.hpu; print(h.is_available(), h.device_count(), repr(h.get_device_name()))"
    assert output_of(code, environment(card="no_driver", torch_build="public")) == "False 0 ''"


def test_a_busy_card_is_listed_but_cannot_be_acquired():
    code = "import torch; print(torch.hpu.is_available()); torch.ones(1, device='hpu')"
    process = run(code, environment(card="busy"))
    assert process.stdout == "True\n"
    assert process.stderr.endswith("Device acquire failed.\n")


def test_an_old_sdk_lacks_newer_ops_and_arguments():
    code = """
import torch
from importlib.metadata import version
print(version("habana-torch-plugin"), torch.hpu.mem_get_info()[1], hasattr(torch.ops.hpu, "block_softmax"))
x = torch.ones(4, device="hpu")
torch.ops.hpu.rms_norm(x, x, 1e-6, x)
"""
    process = run(code, environment(sdk="1.19.0", memory=4096))
    assert process.stdout == "1.19.0.500 4096 False\n"
    assert "has no residual in SDK 1.19.0" in process.stderr


def test_a_second_process_finds_its_recipes_on_disk(tmp_path):
    code = """
import torch
assert not hasattr(torch, "hpu")  # Lazy mode does not autoload.
import habana_frameworks.torch
torch.ones(3, device="hpu").exp().cpu()
"""
    report = tmp_path / "counts.json"
    variables = environment("lazy", report=report) | {"PT_HPU_RECIPE_CACHE_CONFIG": f"{tmp_path}/recipes,false,1024"}
    for compilations in (1, 0):
        output_of(code, variables)
        counts = json.loads(report.read_text())
        assert (counts["recipes"], counts["compilations"]) == (1, compilations)


def test_lazy_collectives_are_captured_and_replayed():
    code = """
import torch, torch.distributed as dist, habana_frameworks.torch
dist.init_process_group("hccl", store=dist.HashStore(), rank=0, world_size=1)
part, whole, graph = torch.zeros(2, device="hpu"), torch.zeros(2, device="hpu"), torch.hpu.HPUGraph()
with torch.hpu.graph(graph):
    dist.all_gather_into_tensor(whole, part + 1)
part.fill_(4)
graph.replay()
print(whole.tolist())
"""
    variables = environment("lazy") | {"PT_HPU_ENABLE_LAZY_COLLECTIVES": "true", "GLOO_SOCKET_IFNAME": "lo"}
    assert output_of(code, variables).endswith("[5.0, 5.0]")  # Some releases of Gloo print a greeting.
