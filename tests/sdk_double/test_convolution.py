"""The causal convolution ops."""

import torch
import torch.nn.functional as F
from torch.testing import assert_close

from tests.sdk_double.support import hpu, ones
from tests.sdk_double.worker import on_card, refused


def convolve(history: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return F.silu(F.conv1d(history.T, weight.T[:, None], groups=weight.shape[1])).T


def prefill(x, states, weight, has_state, bounds, slots):
    metadata = (hpu(values, torch.int32) for values in (has_state, bounds, slots))
    return torch.ops.hpu.causal_conv1d_fwd(hpu(x), hpu(states), hpu(weight), None, *metadata, activation=True)


@on_card("compile")
def test_prefill_continues_or_starts_each_sequence():
    x, states, weight = torch.randn(8, 5), torch.randn(3, 3, 5), torch.randn(4, 5)
    output, new_states = (result.cpu() for result in prefill(x, states, weight, [1, 0, 0], [0, 2, 7, 8], [2, 1, -1]))
    continued, started = torch.cat([states[2], x[:2]]), torch.cat([torch.zeros(3, 5), x[2:7]])
    assert_close(output[:7], torch.cat([convolve(continued, weight), convolve(started, weight)]))
    assert_close(new_states, torch.stack([states[0], started[-3:], continued[-3:]]))


@on_card("compile")
def test_the_convolution_refuses():
    operands = (torch.ones(2, 5), torch.ones(3, 3, 5), torch.ones(4, 5), [0, 0], [0, 1, 2])
    for slots, reason in [([1, -2], "out of range"), ([1, 3], "out of range"), ([1, 1], "twice")]:
        with refused(10, reason):
            prefill(*operands, slots)
    with refused(1, "width, channels"):
        torch.ops.hpu.causal_conv1d_update(ones(1, 1, 5), ones(1, 3, 5), ones(5, 4), None)
