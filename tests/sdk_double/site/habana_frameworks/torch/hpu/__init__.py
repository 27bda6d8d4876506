"""`torch.hpu`. It has the names of data/gaudi-ops.json and no others, bar `_lazy_init`, which torch calls."""

# ruff: noqa: F401

from ._device import (
    current_device,
    device_count,
    get_device_capability,
    get_device_name,
    get_device_properties,
    init,
    is_available,
    is_initialized,
    set_device,
    synchronize,
)
from ._device import init as _lazy_init
from ._memory import (
    max_memory_allocated,
    mem_get_info,
    memory_allocated,
    memory_reserved,
    memory_stats,
    reset_peak_memory_stats,
)
from ._streams import Event, Stream, current_stream, default_stream, set_stream, stream
from .graphs import HPUGraph, graph, wrap_in_hpu_graph, wrap_in_hpu_graph_func
from .metrics import metric_global, metric_localcontext
