"""Small trials of a device against the CPU, run the way that real graphs run."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from hpu_runtime.platforms.interface import Platform

# A row may be off by a few roundings of its dtype; float32 matmuls may round their operands to 10 bits.
_ROUNDINGS = 4
_LEAST_TOLERANCE = 2e-3
_WIDTH = 128


def failure_of(trial: Callable[[], str | None]) -> str | None:
    """What the trial found wrong, or what it raised."""
    try:
        with torch.inference_mode():
            return trial()
    except Exception as error:  # whatever the SDK or a compiler raises is the finding
        return f"raised {type(error).__name__}: {' '.join(str(error).split())[:200]}".replace("; ", ", ")


def compare_kernel(
    platform: Platform, kernel: Callable[..., Tensor], reference: Callable[..., Tensor], inputs: Sequence[Tensor]
) -> str | None:
    """`reference` gets the same host `inputs`, in float32."""
    expected = reference(*(x.float() if x.is_floating_point() else x for x in inputs))
    on_device = [x.to(platform.device) for x in inputs]
    out, region = platform.zeros(expected.shape, torch.float32), platform.compile(_store)
    platform.capture(lambda: region(out, kernel, on_device))()
    actual = torch.from_numpy(platform.download(out)())
    error = float(((actual - expected).flatten(1).norm(dim=1) / expected.flatten(1).norm(dim=1)).max())
    tolerance = max(_ROUNDINGS * torch.finfo(inputs[0].dtype).eps, _LEAST_TOLERANCE)
    return None if error <= tolerance else f"differs from the CPU by {error:.2g}, where {tolerance:.2g} is allowed"


def _store(out: Tensor, kernel: Callable[..., Tensor], inputs: Sequence[Tensor]) -> None:
    out.copy_(kernel(*inputs))


def check_replay(platform: Platform) -> str | None:
    """Replays must see new inputs and earlier writes, with uploads and downloads queued but not awaited."""
    rows, table, out = platform.zeros((2,), torch.int32), *(platform.zeros((n, _WIDTH), torch.float32) for n in (4, 2))
    read, write = platform.compile(_read), platform.compile(_write)
    replay = platform.capture(lambda: write(table, rows, read(out, rows), out))
    expected_table = platform.download(table)().copy()
    expected_out = platform.download(out)().copy()
    waits, expected = [], []
    for chosen in ([1, 2], [3, 1], [2, 3]):
        platform.upload(np.array(chosen, np.int32), rows)
        replay()
        waits.append(platform.download(out))
        expected_table[chosen] = expected_out + np.array(chosen)[:, None]
        expected_out = expected_table[:2] * 2
        expected.append(expected_out)
    if all(np.array_equal(wait(), values) for wait, values in zip(waits, expected, strict=True)):
        return None
    return "gives stale or wrong values"


def _read(out: Tensor, rows: Tensor) -> Tensor:
    return out + rows.float()[:, None]


def _write(table: Tensor, rows: Tensor, values: Tensor, out: Tensor) -> None:
    table.index_copy_(0, rows.long(), values)
    out.copy_(table[:2] * 2)
