"""The Python fronts of the fused attention and rotary ops. Dynamo traces through them, as it does the SDK's."""

from enum import Enum

import torch
from gaudi_double.refusal import require


class RotaryPosEmbeddingMode(Enum):
    BLOCKWISE = 0
    PAIRWISE = 1


def apply_rotary_pos_emb(p, cos, sin, position_ids=None, offset=0, mode=RotaryPosEmbeddingMode.BLOCKWISE, /):
    require(isinstance(mode, RotaryPosEmbeddingMode), 1, "the rotary mode must be a RotaryPosEmbeddingMode")
    return torch.ops.hpu.rotary_pos_embedding(p, sin, cos, position_ids, offset, mode.value)


def _group_heads(q, k, v, mask):
    """Give each KV head its own group of query heads, on a new axis."""
    require(q.dim() == k.dim() == v.dim() == 4, 12, "q, k and v must be [batch, heads, tokens, head size]")
    heads, groups = q.shape[1], k.shape[1]
    require(heads % groups == 0, 11, "the query heads are not a multiple of the KV heads")
    if mask is not None and mask.dim() == 2:
        require(mask.shape == (q.shape[2], k.shape[2]), 12, "a 2-D mask must be [queries, keys]")
        mask = mask.expand(q.shape[0], 1, -1, -1)
    if groups in (1, heads):
        return q, k, v, mask
    if mask is not None:
        mask = mask.unflatten(1, (groups, -1)) if mask.shape[1] == heads else mask.unsqueeze(1)
    return q.unflatten(1, (groups, -1)), k.unsqueeze(2), v.unsqueeze(2), mask


def _ungroup_heads(tensor):
    return tensor.flatten(1, 2) if tensor.dim() == 5 else tensor


class FusedSDPA:
    @staticmethod
    def apply(
        q,
        k,
        v,
        attn_mask=None,
        dropout_p=0.0,
        is_causal=False,
        scale=None,
        softmax_mode="None",
        recompute_mode=None,
        valid_seq_len=None,
        seq_padding_type="left",
        return_dropout_mask=False,
        return_attn_probs=False,
        window_size=(-1, -1),
        sink=None,
        /,
    ):
        require(not return_dropout_mask, 12, "dropout is not modelled")
        # The default of recompute_mode is a process-wide setting, so a window or sink must ask for it.
        recomputes = (recompute_mode or q.shape[-2] == 1) and not return_attn_probs
        sliced = sink is not None or tuple(window_size) != (-1, -1)
        require(recomputes or not sliced, 12, "a window or sink is silently dropped outside recompute mode")
        scale = q.shape[-1] ** -0.5 if scale is None else scale
        leading = (*_group_heads(q, k, v, attn_mask), dropout_p, scale, is_causal)
        trailing = (softmax_mode.lower(), valid_seq_len, seq_padding_type.lower())
        if recomputes:
            return _ungroup_heads(torch.ops.hpu.sdpa_recomp_fwd(*leading, False, *trailing, window_size, sink)[0])
        output, probabilities, _ = torch.ops.hpu.sdpa_fwd(*leading, *trailing)
        return (_ungroup_heads(output), _ungroup_heads(probabilities)) if return_attn_probs else _ungroup_heads(output)


def fp8_fused_sdpa(
    q,
    k,
    v,
    attn_mask=None,
    dropout_p=0.0,
    is_causal=False,
    scale=None,
    softmax_mode="None",
    d_scale_q=None,
    d_scale_k=None,
    d_scale_v=None,
    q_scale_s=None,
    q_scale_o=None,
    d_scale_s=None,
    is_amax_s=False,
    is_amax_o=False,
    valid_seq_len=None,
    seq_padding_type="left",
    recompute=None,
    requires_grad=None,
    window_size=(-1, -1),
    sink=None,
):
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    leading = (*_group_heads(q, k, v, attn_mask), dropout_p, scale, is_causal, False, softmax_mode.lower())
    scales = (d_scale_q, d_scale_k, d_scale_v, q_scale_s, q_scale_o, d_scale_s)
    trailing = (is_amax_s, is_amax_o, valid_seq_len, seq_padding_type.lower(), window_size, sink)
    output, *_, amax_s, amax_o = torch.ops.hpu.fp8_sdpa_recomp_fwd(*leading, *scales, *trailing)
    return _ungroup_heads(output), amax_s, amax_o
