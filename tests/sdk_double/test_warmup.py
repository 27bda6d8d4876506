"""Row 8, the counters, and the faults that a test can plant."""

from types import SimpleNamespace

import pytest
import torch

from tests.sdk_double.support import as_graph, capture, compiled, double, hpu, ones, planted, sdk
from tests.sdk_double.worker import on_card, refused


def total(metric_name: str) -> int:
    return dict(sdk("hpu.metrics").metric_global(metric_name).stats())["TotalNumber"]


@on_card("compile", "lazy")
def test_after_warmup_only_known_shapes_and_scalars_run():
    short, long = ones(13), ones(17)
    torch.hpu.synchronize()
    (short * 3).cpu()
    double().end_warmup()
    (short * 3).cpu()
    with refused(8, "17"):
        (long * 3).cpu()
    with refused(8, "4"):
        (short * 4).cpu()


@on_card("lazy")
def test_after_warmup_a_new_flush_point_is_a_new_recipe():
    x = ones(19)
    torch.hpu.synchronize()
    x.exp().sin().cpu()
    double().end_warmup()
    x.exp()
    with refused(8, "recipe"):
        sdk("core").mark_step()


@on_card("lazy")
def test_after_warmup_nothing_is_captured():
    double().end_warmup()
    with refused(8, "capture"), capture():
        pass


@on_card("compile")
def test_after_warmup_nothing_is_traced():
    region = compiled(lambda x, scale: x * scale)
    region(ones(2), 2)
    double().end_warmup()
    region(ones(2), 2)
    with refused(8, "trace"):
        region(ones(3), 2)
    with refused(8, "trace"):
        region(ones(2), 3)


@on_card("compile")
def test_after_warmup_a_symbolic_trace_takes_no_new_shape():
    region = torch.compile(lambda x: x.view(-1) + 1, backend="hpu_backend", dynamic=True)
    region(ones(2, 3))
    double().end_warmup()
    with refused(8, "recipe"):
        region(ones(4, 5))


@on_card("lazy")
def test_tensors_inside_an_opaque_argument_are_refused():
    with refused(8, "SimpleNamespace"):
        torch.hpu.wrap_in_hpu_graph_func(lambda batch: batch.x + 1)(SimpleNamespace(x=ones(2)))


@on_card("compile", "lazy")
def test_a_steady_pass_compiles_nothing():
    buffer, result = hpu([0, 0], torch.int32), hpu([0.0])
    before = total("graph_compilation")
    launch = as_graph(lambda: result.copy_(buffer[:1] * 0.25 + buffer[1:]))
    warm = total("graph_compilation")
    double().end_warmup()
    buffer.copy_(torch.tensor([8, 1], dtype=torch.int32), non_blocking=True)
    launch()
    assert result.cpu().item() == 3
    assert before < warm == total("graph_compilation")


@pytest.mark.parametrize("counter", ["graph_compilation", "cpu_fallback"])
@on_card("compile", "lazy")
def test_a_counter_can_be_made_to_rise(counter):
    x = ones(2)
    launch = as_graph(lambda: x.mul_(1))
    before = total(counter)
    with planted(counter, "rises"):
        launch()
    assert total(counter) == before + 1


@on_card("compile", "lazy")
def test_a_replay_can_be_made_to_fail():
    x, result = ones(1), ones(1)
    launch = as_graph(lambda: result.copy_(x * 2))
    with planted("replay", "wrong"):
        launch()
    assert result.item() != 2
    with planted("replay", "raises"), pytest.raises(RuntimeError, match="planted"):
        launch()
    launch()
    assert result.item() == 2


@on_card("compile")
def test_a_fused_op_can_be_made_to_fail():
    norm = sdk("hpex.normalization").FusedRMSNorm.apply
    with planted("FusedRMSNorm", "wrong"):
        assert norm(ones(1), ones(1), 0.0).item() != 1
    with planted("rms_norm", "raises"), pytest.raises(RuntimeError, match="planted"):
        norm(ones(1), ones(1), 0.0)
    with pytest.raises(ValueError, match="no fault"):
        double().set_fault("FusedRMSnorm", "wrong")
