"""fp8 linear layers on tensor cores."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hpu_runtime.layers.fp8_matmul import StaticFp8Matmul
from hpu_runtime.quantization.fp8 import BLOCK
from hpu_runtime.quantization.triton_fp8 import quantize_activations

_FEW_ROWS = 64


class CutlassFp8Matmul(StaticFp8Matmul):
    def forward(self, x: Tensor) -> Tensor:
        narrow, scale = quantize_activations(x, self._group, self.input_scale)
        return torch._scaled_mm(
            narrow, self.weight.t(), scale, self.scale.view(1, -1), self.bias, out_dtype=x.dtype, use_fast_accum=True
        )


class TritonFp8Matmul(StaticFp8Matmul):
    def forward(self, x: Tensor) -> Tensor:
        narrow, scale = quantize_activations(x, self._group, self.input_scale)
        return scaled_matmul(narrow, scale, self.weight, self.scale, self.bias, x.dtype)


def scaled_matmul(
    x: Tensor, x_scale: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    (rows, inputs), outputs = x.shape, weight.shape[0]
    out = x.new_empty((rows, outputs), dtype=dtype)
    # Few rows only stream the weights, and need many narrow programs to do so.
    few = rows <= _FEW_ROWS
    block_m, block_n = (max(16, triton.next_power_of_2(rows)), 32) if few else (128, 128)
    fp8_matmul_kernel[triton.cdiv(rows, block_m), triton.cdiv(outputs, block_n)](
        *(x, x_scale, weight, scale, bias, out, rows, outputs, inputs, scale.shape[1], block_m, block_n, BLOCK),
        num_warps=4 if few else 8,
        num_stages=4,
    )
    return out


@triton.jit
def fp8_matmul_kernel(
    x: tl.tensor, x_scale: tl.tensor, weight: tl.tensor, scale: tl.tensor, bias: tl.tensor, out: tl.tensor,
    rows: tl.tensor, outputs: tl.constexpr, inputs: tl.constexpr, groups: tl.constexpr,
    block_m: tl.constexpr, block_n: tl.constexpr, block_k: tl.constexpr,
) -> None:  # fmt: skip
    m = tl.program_id(0).to(tl.int64) * block_m + tl.arange(0, block_m)[:, None]
    n = tl.program_id(1).to(tl.int64) * block_n + tl.arange(0, block_n)[None, :]
    # Rows and columns past the end repeat others and are not stored, which spares the loop their masks.
    row, column = m % rows, n % outputs
    total = tl.zeros((block_m, block_n), tl.float32)
    for step in range(tl.cdiv(inputs, block_k)):
        k = step * block_k + tl.arange(0, block_k)
        left = tl.load(x + row * inputs + k[None, :], k[None, :] < inputs, 0.0)
        right = tl.load(weight + column * inputs + k[:, None], k[:, None] < inputs, 0.0)
        if groups > 1:
            total += (
                tl.dot(left, right) * tl.load(x_scale + row * groups + step) * tl.load(scale + column * groups + step)
            )
        else:
            total = tl.dot(left, right, total)
    if groups == 1:
        total *= tl.load(x_scale + row) * tl.load(scale + column)
    if bias is not None:
        total += tl.load(bias + column).to(tl.float32)
    tl.store(out + m * outputs + n, total, (m < rows) & (n < outputs))
