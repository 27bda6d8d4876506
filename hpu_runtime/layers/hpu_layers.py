"""The Gaudi SDK's fused norm and rotation."""

from habana_frameworks.torch.hpex.kernels import RotaryPosEmbeddingMode, apply_rotary_pos_emb
from habana_frameworks.torch.hpex.normalization import FusedRMSNorm
from torch import Tensor

from hpu_runtime.layers.norm import StaticNorm


class HpuNorm(StaticNorm):
    """The fused op does not return the residual sum, so that stays an op of its own."""

    @staticmethod
    def norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
        # Three axes is the form that is known to work.
        return FusedRMSNorm.apply(x.reshape(1, -1, x.shape[-1]), weight, eps).view(x.shape)


def rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    query, key = (apply_rotary_pos_emb(x, cos, sin, None, 0, RotaryPosEmbeddingMode.BLOCKWISE) for x in (query, key))
    return query, key
