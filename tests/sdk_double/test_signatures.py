"""Row 1: the double has the surface of gaudi-ops.json, and no more."""

import inspect
import json
import pkgutil

import pytest
import torch

from tests.sdk_double.launch import HERE
from tests.sdk_double.support import compiled, ones, sdk
from tests.sdk_double.worker import on_card, refused

SPECIFICATION = json.loads((HERE / "data" / "gaudi-ops.json").read_text())


def as_specified(default: object) -> object:
    if isinstance(default, tuple):
        return list(default)
    return str(default) if isinstance(default, sdk("hpex.kernels").RotaryPosEmbeddingMode) else default


@on_card("compile")
def test_ops_have_the_specified_arguments():
    for spec in SPECIFICATION["ops"]:
        schema = getattr(getattr(torch.ops.hpu, spec["name"].rpartition(".")[2]), spec["overload"])._schema
        found = [(arg.name, not arg.has_default_value(), arg.default_value, arg.kwarg_only) for arg in schema.arguments]
        wanted = [(a["name"], a["required"], a.get("default"), a.get("keyword_only", False)) for a in spec["args"]]
        assert (found, len(schema.returns)) == (wanted, len(spec["returns"])), spec["schema"]


@on_card("lazy")
def test_callables_have_the_specified_arguments():
    for spec in SPECIFICATION["callables"]:
        parameters = inspect.signature(pkgutil.resolve_name(spec["name"])).parameters.values()
        parameters = [parameter for parameter in parameters if parameter.name != "self"]
        found = [(parameter.name, as_specified(parameter.default)) for parameter in parameters]
        assert found == [(arg["name"], arg.get("default", inspect.Parameter.empty)) for arg in spec["args"]], spec
        for parameter in parameters:
            assert (parameter.kind is parameter.POSITIONAL_ONLY) == spec.get("positional_only", False), spec


@on_card("compile")
def test_torch_hpu_has_no_unspecified_names():
    prefix = "habana_frameworks.torch.hpu."
    specified = {spec["name"].removeprefix(prefix).split(".")[0] for spec in SPECIFICATION["callables"]}
    public = {name for name in vars(torch.hpu) if not name.startswith("_")}
    assert public - specified == {"metric_global", "metric_localcontext"}  # The SDK re-exports these.


@on_card("lazy")
def test_calls_outside_the_specification_are_refused():
    x, gamma = ones(2, 4), ones(4)
    with pytest.raises(AttributeError):
        torch.ops.hpu.paged_attention(x)
    with pytest.raises(AttributeError):
        torch.ops.hpu.rms_norm.scalar(x, gamma, 1e-6)
    with pytest.raises(RuntimeError, match="gamma"):
        torch.ops.hpu.rms_norm(x, 1e-6, gamma)
    with pytest.raises(RuntimeError, match="epsilon"):
        torch.ops.hpu.rms_norm(x, gamma, eps=1e-6)
    with pytest.raises(TypeError):
        sdk("hpex.normalization").FusedRMSNorm.apply(x, gamma, eps=1e-6)
    with pytest.raises(TypeError):
        torch.hpu.synchronize(0)
    with pytest.raises(TypeError):
        torch.hpu.graph(torch.hpu.HPUGraph(), pool=None)
    with refused(1, "dry_run", TypeError):
        torch.hpu.HPUGraph().capture_begin((0, 1))
    with refused(1, "RotaryPosEmbeddingMode"):
        sdk("hpex.kernels").apply_rotary_pos_emb(x, x, x, None, 0, 0)
    with refused(1, "unverified"):
        torch.ops.hpu.mamba_pscan(x, x, x, x, x)


@on_card("compile")
def test_an_unknown_backend_option_is_refused():
    with refused(1, "use_graph_freezing"):
        compiled(lambda x: x + 1, use_graph_freezing=True)(ones(2))
