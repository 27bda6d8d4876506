"""The causal convolution in Triton. It writes the pool in place, and leaves filler tokens' outputs unset."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hpu_runtime.layers.context import Write
from hpu_runtime.mamba.metadata import Mamba2Metadata

_PROMPT_CHANNELS = 128
_ROW_CHANNELS = 512


class TritonConvolution:
    @staticmethod
    def convolve(
        x: Tensor, weight: Tensor, bias: Tensor | None, pool: Tensor, metadata: Mamba2Metadata
    ) -> tuple[Tensor, list[Write]]:
        tokens, prompts, chunks = metadata.num_prompt_tokens, metadata.num_prompts, metadata.num_chunks
        (width, channels), (load, store) = weight.shape, metadata.state_indices_tensor
        out = torch.empty(x.shape, dtype=x.dtype, device=x.device)
        shared = {
            "x_stride": x.stride(0),
            "channels": channels,
            "width": width,
            "kept": triton.next_power_of_2(width - 1),
        }
        if tokens:
            # Only a prompt's first tile may reach into its stored inputs.
            assert metadata.chunk_size >= width - 1
            convolve_prompts_kernel[chunks, triton.cdiv(channels, _PROMPT_CHANNELS)](
                *(x, weight, bias, pool, out, metadata.has_initial_states, load, store),
                *(metadata.batch_ptr, metadata.token_chunk_offset_ptr, metadata.query_start_loc),
                *(metadata.last_chunk_indices, metadata.chunk_offsets),
                tile=metadata.chunk_size,
                block=_PROMPT_CHANNELS,
                num_warps=8,
                **shared,
            )
        if metadata.num_rows:
            convolve_rows_kernel[metadata.num_rows, triton.cdiv(channels, _ROW_CHANNELS)](
                *(x[tokens:], weight, bias, pool, out[tokens:]),
                *(metadata.has_initial_states[prompts:], load[prompts:], store[chunks:]),
                block=_ROW_CHANNELS,
                num_warps=2,
                **shared,
            )
        return out, []


@triton.jit
def _inputs(
    x: tl.tensor, history: tl.tensor, offsets: tl.tensor, wanted: tl.tensor, reach: tl.tensor,
    x_stride: tl.tensor, channels: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A request's inputs at `offsets`, of which those from `-reach` to -1 lie before `history`, in the pool."""
    new = tl.load(x + offsets * x_stride, wanted & (offsets >= 0), 0.0)
    return new + tl.load(history + offsets * channels, wanted & (offsets < 0) & (offsets >= -reach), 0.0)


@triton.jit
def convolve_prompts_kernel(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, pool: tl.tensor, out: tl.tensor,
    has_initial: tl.tensor, load: tl.tensor, store: tl.tensor,
    tile_prompts: tl.tensor, tile_offsets: tl.tensor, bounds: tl.tensor, last_chunks: tl.tensor, edges: tl.tensor,
    x_stride: tl.tensor, channels: tl.constexpr, width: tl.constexpr, kept: tl.constexpr,
    tile: tl.constexpr, block: tl.constexpr,
) -> None:  # fmt: skip
    prompt = tl.load(tile_prompts + tl.program_id(0))
    first = tl.load(tile_offsets + tl.program_id(0))
    begin = tl.load(bounds + prompt).to(tl.int64)
    length = tl.load(bounds + prompt + 1) - begin
    if first >= length:
        return
    columns = (tl.program_id(1) * block + tl.arange(0, block))[None, :]
    offsets = (first + tl.arange(0, tile))[:, None].to(tl.int64)
    inside = columns < channels
    wanted = inside & (offsets < length)
    x += begin * x_stride + columns
    history = pool + (tl.load(load + prompt).to(tl.int64) + 1) * (width - 1) * channels + columns
    reach = tl.load(has_initial + prompt) * (width - 1)

    total = tl.zeros((tile, block), tl.float32)
    if bias is not None:
        total += tl.load(bias + columns, inside, 0.0).to(tl.float32)
    for tap in tl.static_range(width):
        if first == 0:
            values = _inputs(x, history, offsets + tap - (width - 1), wanted, reach, x_stride, channels)
        else:
            values = tl.load(x + (offsets + tap - (width - 1)) * x_stride, wanted, 0.0)
        total += values.to(tl.float32) * tl.load(weight + tap * channels + columns, inside, 0.0).to(tl.float32)
    tl.store(out + (begin + offsets) * channels + columns, total * tl.sigmoid(total), wanted)

    # The tile that reads the stored inputs also replaces them, so no other program can see them half written.
    if first == 0:
        rows = tl.arange(0, kept)[:, None].to(tl.int64)
        keeps = inside & (rows < width - 1)
        first_chunk = tl.load(last_chunks + prompt - 1, prompt > 0, -1) + 1
        for chunk in range(first_chunk, tl.load(last_chunks + prompt) + 1):
            slot = tl.load(store + chunk).to(tl.int64)
            if slot != 0:
                end = tl.load(edges + chunk + 1) - begin
                last = _inputs(x, history, end - (width - 1) + rows, keeps, reach, x_stride, channels)
                tl.debug_barrier()
                tl.store(pool + (slot * (width - 1) + rows) * channels + columns, last, keeps)


@triton.jit
def convolve_rows_kernel(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, pool: tl.tensor, out: tl.tensor,
    has_initial: tl.tensor, load: tl.tensor, store: tl.tensor,
    x_stride: tl.tensor, channels: tl.constexpr, width: tl.constexpr, kept: tl.constexpr, block: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    columns = (tl.program_id(1) * block + tl.arange(0, block))[None, :]
    taps = tl.arange(0, kept)[:, None]
    inside = columns < channels
    keeps = inside & (taps < width - 1)
    new = tl.load(x + row * x_stride + columns, inside, 0.0)
    loaded = inside & (taps < tl.load(has_initial + row) * (width - 1))
    old = tl.load(pool + (tl.load(load + row).to(tl.int64) * (width - 1) + taps) * channels + columns, loaded, 0.0)

    factors = tl.load(weight + taps * channels + columns, keeps, 0.0).to(tl.float32)
    total = tl.sum(old.to(tl.float32) * factors, 0)[None, :]
    total += new.to(tl.float32) * tl.load(weight + (width - 1) * channels + columns, inside, 0.0).to(tl.float32)
    if bias is not None:
        total += tl.load(bias + columns, inside, 0.0).to(tl.float32)
    tl.store(out + row * channels + columns, total * tl.sigmoid(total), inside)

    target = pool + tl.load(store + row).to(tl.int64) * (width - 1) * channels + columns
    tl.debug_barrier()
    tl.store(target + (taps - 1) * channels, old, keeps & (taps > 0))
    tl.store(target + (width - 2) * channels, new, inside)
