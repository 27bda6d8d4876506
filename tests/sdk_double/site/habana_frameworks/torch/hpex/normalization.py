import torch
from gaudi_double.refusal import require


class FusedRMSNorm:
    @staticmethod
    def apply(
        data_in, gamma, eps, use_stages=True, bwd_mode=0, fast_math=False, residual=None, addOneToWeight=False, /
    ):
        if fast_math:
            require(residual is None and not addOneToWeight, 1, "fast_math excludes residual and addOneToWeight")
            return torch.ops.hpu.rms_norm_fast(data_in, gamma, eps)[0]
        return torch.ops.hpu.rms_norm(data_in, gamma, eps, residual, addOneToWeight)[0]
