"""The scan, the one-step update and the gated norm in Triton. Filler tokens' outputs are left unset."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hpu_runtime.layers.context import Write
from hpu_runtime.mamba.metadata import Mamba2Metadata
from hpu_runtime.mamba.static import Dynamics

_SMALLEST_DOT = 16
_SCAN_STATE_TILE = 64 * 128  # of a state, which a program keeps in registers through a whole prompt
_STEP_STATE_TILE = 16 * 128
_LARGEST_STEP = 1e30


class TritonScan:
    chunk_size = 64

    @staticmethod
    def scan(
        x: Tensor, dt: Tensor, b: Tensor, c: Tensor, dynamics: Dynamics, pool: Tensor, metadata: Mamba2Metadata
    ) -> tuple[Tensor, list[Write]]:
        tokens, prompts, chunks = metadata.num_prompt_tokens, metadata.num_prompts, metadata.num_chunks
        (_, heads, head_dim), (_, groups, state_size) = x.shape, b.shape
        load, store = metadata.state_indices_tensor
        out = torch.empty(x.shape, dtype=x.dtype, device=x.device)
        block_n, whole_head = (max(_SMALLEST_DOT, triton.next_power_of_2(size)) for size in (state_size, head_dim))
        constants = dynamics.a, dynamics.d, dynamics.dt_bias, pool
        shared = {
            "x_stride": x.stride(0),
            "dt_stride": dt.stride(0),
            "b_stride": b.stride(0),
            "c_stride": c.stride(0),
            "low": dynamics.dt_limits[0],
            "high": min(dynamics.dt_limits[1], _LARGEST_STEP),
            "heads": heads,
            "groups": groups,
            "head_dim": head_dim,
            "state_size": state_size,
            "block_n": block_n,
        }
        if tokens:
            block_p = min(whole_head, _SCAN_STATE_TILE // block_n)
            scan_kernel[heads, triton.cdiv(head_dim, block_p), prompts](
                *(x, dt, b, c, out, *constants, metadata.has_initial_states, load, store),
                *(metadata.last_chunk_indices, metadata.chunk_offsets),
                block_p=block_p,
                block_t=max(_SMALLEST_DOT, triton.next_power_of_2(metadata.chunk_size)),
                num_warps=4,
                num_stages=1 if x.dtype == torch.float32 else 2,
                **shared,
            )
        if metadata.num_rows:
            block_p = min(whole_head, _STEP_STATE_TILE // block_n)
            state_step_kernel[triton.cdiv(head_dim, block_p), heads, metadata.num_rows](
                *(each[tokens:] for each in (x, dt, b, c, out)),
                *(*constants, metadata.has_initial_states[prompts:], load[prompts:], store[chunks:]),
                block_p=block_p,
                **shared,
            )
        return out, []


@triton.jit
def _step_size(raw: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(raw))
    # log(1 + small) would round a small step away, and small steps make the long memories.
    softplus = tl.maximum(raw, 0.0) + tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
    return tl.minimum(tl.maximum(softplus, low), high)


@triton.jit
def scan_kernel(
    x: tl.tensor, dt: tl.tensor, b: tl.tensor, c: tl.tensor, out: tl.tensor,
    a: tl.tensor, d: tl.tensor, dt_bias: tl.tensor, pool: tl.tensor,
    has_initial: tl.tensor, load: tl.tensor, store: tl.tensor, last_chunks: tl.tensor, edges: tl.tensor,
    x_stride: tl.tensor, dt_stride: tl.tensor, b_stride: tl.tensor, c_stride: tl.tensor,
    low: tl.tensor, high: tl.tensor,
    heads: tl.constexpr, groups: tl.constexpr, head_dim: tl.constexpr, state_size: tl.constexpr,
    block_n: tl.constexpr, block_p: tl.constexpr, block_t: tl.constexpr,
) -> None:  # fmt: skip
    """One program takes a head through all the chunks of a prompt, so states between chunks never reach memory."""
    head, prompt = tl.program_id(0), tl.program_id(2)
    first, last = tl.load(last_chunks + prompt - 1, prompt > 0, -1) + 1, tl.load(last_chunks + prompt)
    if first > last:
        return
    p = (tl.program_id(1) * block_p + tl.arange(0, block_p))[None, :]
    n, t = tl.arange(0, block_n), tl.arange(0, block_t)
    group_columns = (head // (heads // groups) * state_size + n)[None, :]
    rate, bypass, bias = tl.load(a + head), tl.load(d + head), tl.load(dt_bias + head)

    cells = pool + (head * head_dim + p) * state_size + n[:, None]
    slot_size: tl.constexpr = heads * head_dim * state_size
    loaded = (p < head_dim) & (n[:, None] < state_size * tl.load(has_initial + prompt))
    state = tl.load(cells + tl.load(load + prompt).to(tl.int64) * slot_size, loaded, 0.0).to(tl.float32)

    for chunk in range(first, last + 1):
        tokens = tl.load(edges + chunk).to(tl.int64) + t
        real = tokens < tl.load(edges + chunk + 1)
        rows, in_head, in_state = (
            tokens[:, None],
            real[:, None] & (p < head_dim),
            real[:, None] & (n < state_size)[None, :],
        )
        xs = tl.load(x + rows * x_stride + head * head_dim + p, in_head, 0.0)
        bs = tl.load(b + rows * b_stride + group_columns, in_state, 0.0)
        cs = tl.load(c + rows * c_stride + group_columns, in_state, 0.0)
        raw = tl.load(dt + tokens * dt_stride + head, real, 0.0).to(tl.float32)
        steps = tl.where(real, _step_size(raw + bias, low, high), 0.0)
        logs = tl.cumsum(steps * rate, 0)
        total = tl.min(logs, 0)

        decay = tl.exp(tl.where(t[:, None] >= t[None, :], logs[:, None] - logs[None, :], -float("inf")))
        mixing = tl.dot(cs, tl.trans(bs), input_precision="ieee") * decay * steps[None, :]
        y = tl.dot(cs, state.to(cs.dtype), input_precision="ieee") * tl.exp(logs)[:, None]
        y = tl.dot(mixing.to(xs.dtype), xs, y, input_precision="ieee") + xs.to(tl.float32) * bypass
        tl.store(out + (rows * heads + head) * head_dim + p, y, in_head)

        surviving = xs.to(tl.float32) * (steps * tl.exp(total - logs))[:, None]
        state = tl.dot(tl.trans(bs), surviving.to(xs.dtype), state * tl.exp(total), input_precision="ieee")
        slot = tl.load(store + chunk).to(tl.int64)
        if slot != 0:
            tl.store(cells + slot * slot_size, state, (p < head_dim) & (n[:, None] < state_size))


@triton.jit
def state_step_kernel(
    x: tl.tensor, dt: tl.tensor, b: tl.tensor, c: tl.tensor, out: tl.tensor,
    a: tl.tensor, d: tl.tensor, dt_bias: tl.tensor, pool: tl.tensor,
    has_initial: tl.tensor, load: tl.tensor, store: tl.tensor,
    x_stride: tl.tensor, dt_stride: tl.tensor, b_stride: tl.tensor, c_stride: tl.tensor,
    low: tl.tensor, high: tl.tensor,
    heads: tl.constexpr, groups: tl.constexpr, head_dim: tl.constexpr, state_size: tl.constexpr,
    block_n: tl.constexpr, block_p: tl.constexpr,
) -> None:  # fmt: skip
    head, row = tl.program_id(1), tl.program_id(2).to(tl.int64)
    p, n = tl.program_id(0) * block_p + tl.arange(0, block_p), tl.arange(0, block_n)
    cells = pool + (head * head_dim + p[:, None]) * state_size + n[None, :]
    slot_size: tl.constexpr = heads * head_dim * state_size
    # Filler rows neither load nor store, so padding a batch costs no traffic.
    loaded = (p[:, None] < head_dim * tl.load(has_initial + row)) & (n < state_size)[None, :]
    state = tl.load(cells + tl.load(load + row).to(tl.int64) * slot_size, loaded, 0.0).to(tl.float32)

    group_columns = head // (heads // groups) * state_size + n
    xs = tl.load(x + row * x_stride + head * head_dim + p, p < head_dim, 0.0).to(tl.float32)
    bs = tl.load(b + row * b_stride + group_columns, n < state_size, 0.0).to(tl.float32)
    cs = tl.load(c + row * c_stride + group_columns, n < state_size, 0.0).to(tl.float32)
    step = _step_size(tl.load(dt + row * dt_stride + head).to(tl.float32) + tl.load(dt_bias + head), low, high)
    state = state * tl.exp(step * tl.load(a + head)) + (xs * step)[:, None] * bs[None, :]

    slot = tl.load(store + row).to(tl.int64)
    if slot != 0:
        tl.store(cells + slot * slot_size, state, (p < head_dim)[:, None] & (n < state_size)[None, :])
    y = tl.sum(state * cs[None, :], 1) + xs * tl.load(d + head)
    tl.store(out + (row * heads + head) * head_dim + p, y, p < head_dim)


def gated_norm(y: Tensor, gate: Tensor, weight: Tensor, groups: int, eps: float) -> Tensor:
    out, size = torch.empty_like(y), y.shape[1] // groups
    block = triton.next_power_of_2(size)
    gated_norm_kernel[y.shape[0], groups](
        y, gate, weight, out, y.stride(0), gate.stride(0), eps, size, block, num_warps=min(16, max(1, block // 512))
    )
    return out


@triton.jit
def gated_norm_kernel(
    y: tl.tensor, gate: tl.tensor, weight: tl.tensor, out: tl.tensor,
    y_stride: tl.tensor, gate_stride: tl.tensor, eps: tl.tensor, size: tl.constexpr, block: tl.constexpr,
) -> None:  # fmt: skip
    row, inside = tl.program_id(0).to(tl.int64), tl.arange(0, block) < size
    columns = tl.program_id(1) * size + tl.arange(0, block)
    gates = tl.load(gate + row * gate_stride + columns, inside, 0.0).to(tl.float32)
    gated = tl.load(y + row * y_stride + columns, inside, 0.0).to(tl.float32) * gates * tl.sigmoid(gates)
    normed = gated * tl.rsqrt(tl.sum(gated * gated, 0) / size + eps)
    tl.store(out + row * y_stride + columns, normed * tl.load(weight + columns, inside, 0.0).to(tl.float32), inside)
