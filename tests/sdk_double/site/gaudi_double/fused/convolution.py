"""Causal depthwise convolution. Both ops return the new state and mutate nothing."""

import torch
import torch.nn.functional as F

from ..refusal import require
from .context import UNDEFINED, require_all


def update(x, conv_state, weight, bias, activation, pad_slot_id=-1):
    batch, tokens, channels = x.shape
    fits = conv_state.shape == (batch, len(weight) - 1, channels) and weight.shape[1] == channels
    require(fits, 1, "the convolution takes weights [width, channels] and states [rows, width - 1, channels]")
    history = torch.cat([conv_state.float(), x.float()], 1)
    output = sum(history[:, tap : tap + tokens] * weight[tap].float() for tap in range(len(weight)))
    output = output if bias is None else output + bias
    return (F.silu(output) if activation else output).to(x.dtype), history[:, tokens:].to(conv_state.dtype)


def prefill(x, conv_state, weight, bias, has_initial_state, query_start_loc, cache_indices, activation, pad_slot_id):
    metadata = (has_initial_state, query_start_loc, cache_indices)
    require(all(tensor.dtype == torch.int32 for tensor in metadata), 1, "the convolution's metadata must be int32")
    slots = cache_indices[cache_indices != pad_slot_id]
    require_all((slots >= 0) & (slots < len(conv_state)), 10, "a state slot is out of range")
    require_all(slots[slots > 0].unique(return_counts=True)[1] == 1, 10, "a state slot is written twice")
    bounds_fit = (query_start_loc >= 0) & (query_start_loc <= len(x))
    require_all(bounds_fit.all() & (query_start_loc.diff() >= 0), 10, "query_start_loc must ascend within the tokens")
    output, states = torch.full_like(x, UNDEFINED), conv_state.clone()
    bounds = query_start_loc.tolist()
    for row, slot in enumerate(cache_indices.tolist()):
        if slot != pad_slot_id:
            span = slice(bounds[row], bounds[row + 1])
            start = conv_state[slot] if has_initial_state[row] else torch.zeros_like(conv_state[slot])
            result, state = update(x[None, span], start[None], weight, bias, activation)
            output[span], states[slot] = result[0], state[0]
    return output, states
