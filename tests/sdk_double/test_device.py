"""Device tensors, memory and transfers, with the refusals of rows 3 and 9."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from tests.sdk_double.support import double, hpu, ones, sdk, variables
from tests.sdk_double.worker import on_card, refused


@on_card("compile", "lazy")
def test_a_module_loads_by_slices_and_matches_the_host():
    host, x = torch.nn.Linear(4, 6), torch.randn(2, 3, 4)
    with torch.device("meta"):
        module = torch.nn.Linear(4, 6).requires_grad_(False)
    module.to_empty(device="hpu")
    module.bias.copy_(host.bias.detach())
    module.weight[:2].copy_(host.weight[:2].detach())
    assert module.weight[2:].isnan().all()
    module.weight[2:].copy_(host.weight[2:].detach())
    result = module(hpu(x))
    assert (type(result), result.device) == (torch.Tensor, torch.device("hpu:0"))
    assert_close(result.cpu(), host(x))
    assert repr(hpu([0.5])) == "tensor([0.5000], device='hpu:0')"


@on_card("compile")
def test_memory_follows_the_life_of_a_storage():
    torch.hpu.reset_peak_memory_stats()
    free, _ = torch.hpu.mem_get_info()
    before = torch.hpu.memory_allocated()
    view = torch.zeros(1000, device="hpu")[:1]
    assert torch.hpu.mem_get_info()[0] == free - 4000
    del view
    assert (torch.hpu.memory_allocated(), torch.hpu.max_memory_allocated()) == (before, before + 4000)
    with pytest.raises(RuntimeError, match="Allocation failed"):
        torch.empty(free + 1, dtype=torch.uint8, device="hpu")


@on_card("compile", "lazy")
def test_transfers_are_counted():
    counts = double().counts
    uploads, downloads = counts.uploads, counts.downloads
    (hpu([1, 2]) + 1).cpu()
    assert (counts.uploads, counts.downloads) == (uploads + 1, downloads + 1)


@on_card("compile", "lazy")
def test_an_op_without_a_kernel_falls_back_to_the_cpu():
    with sdk("hpu.metrics").metric_localcontext("cpu_fallback") as metric:
        ones(2, 2).tril()
        ones(2, 2, dtype=torch.int32).tril()
    ones(2).lgamma()
    assert dict(metric.stats()) == {"TotalNumber": 1, "FallbackOps": {"aten::tril": 1}}
    with variables(PT_HPU_PLACE_ON_CPU="none"), refused(4, "PT_HPU_PLACE_ON_CPU"):
        ones(2, 2, dtype=torch.int32).tril()


@on_card("compile")
def test_eager_mode_has_no_graphs_and_no_inductor():
    with refused(2, "lazy mode"):
        torch.hpu.HPUGraph()
    with refused(2, "lazy mode"):
        torch.hpu.wrap_in_hpu_graph(torch.nn.ReLU())
    with refused(3, "Inductor"):
        torch.compile(lambda x: x + 1)(ones(2))


@on_card("lazy")
def test_lazy_mode_has_no_compile():
    with refused(3, "lazy mode"):
        torch.compile(lambda x: x + 1, backend="hpu_backend")(ones(2))


@pytest.mark.parametrize("name", ["PT_HPU_LAZY_MODE", "PT_HPU_ENABLE_LAZY_COLLECTIVES"])
@on_card("compile")
def test_settings_cannot_change_after_import(name):
    with variables(**{name: "1"}), refused(3, name):
        torch.hpu.synchronize()


@on_card("compile")
def test_a_second_card_is_refused():
    with refused(3, "one card"):
        torch.hpu.set_device(1)
    with refused(3, "one card"):
        torch.ones(2).to("hpu:1")


@on_card("compile", "lazy")
def test_float64_is_refused():
    with refused(9, "float64"):
        hpu(np.ones(2))
    with refused(9, "float64"):
        ones(2).sum(dtype=torch.float64)


@on_card("lazy")
def test_lazy_mode_refuses_int64_beyond_int32():
    with refused(9, "int32"):
        hpu([2**31])
    with refused(9, "int32"):
        hpu([2**30]) * 2


@on_card("compile")
def test_eager_mode_has_real_int64():
    assert (hpu([2**31]) * 2).item() == 2**32


@on_card("compile", "lazy")
def test_host_tensors_are_refused_as_operands():
    with refused(9, "host tensor"):
        F.linear(ones(2, 4), torch.ones(3, 4))
    with refused(9, "host tensor"):
        torch.ops.hpu.rms_norm(ones(2, 4), torch.ones(4), 1e-6)
    with refused(9, "host tensor"):
        torch.ops.hpu.rms_norm(torch.ones(2, 4), torch.ones(4), 1e-6)


@on_card("compile", "lazy")
def test_the_source_of_an_upload_must_wait_for_a_synchronize():
    source, buffer = np.zeros(3, np.float32), ones(3)
    buffer.copy_(torch.from_numpy(source), non_blocking=True)
    torch.hpu.synchronize()
    source += 1
    buffer.copy_(torch.from_numpy(source), non_blocking=True)
    source += 1
    with refused(9, "source"):
        torch.hpu.synchronize()


@on_card("compile", "lazy")
def test_a_download_arrives_with_the_event_recorded_after_it():
    source, earlier, later = hpu([1.0, 2.0]), torch.hpu.Event(), torch.hpu.Event()
    earlier.record()
    host = torch.empty(2).copy_(source, non_blocking=True)
    later.record()
    source.zero_()
    earlier.synchronize()
    with refused(9, "destination"):
        host.tolist()
    later.synchronize()
    assert host.tolist() == [1, 2]


@on_card("compile")
def test_an_alias_of_a_download_sees_garbage_and_must_not_write():
    array = np.zeros(2, np.float32)
    torch.from_numpy(array).copy_(ones(2), non_blocking=True)
    assert np.isnan(array).all()
    array[0] = 5
    with refused(9, "written"):
        torch.hpu.synchronize()
