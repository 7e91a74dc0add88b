"""Scores of one tile. Its keys lie along KEY_AXIS: 1 for [BLOCK_M, BLOCK_N], and 0 for [BLOCK_N, BLOCK_M]."""

import triton
import triton.language as tl

from vgkern.ops.attention.triton.matmul import Operand, multiply_rows
from vgkern.ops.attention.triton.memory import MASKED
from vgkern.ops.attention.triton.params import Head
from vgkern.ops.dropout.triton_rng import compute_keep_mask, hash_columns, hash_rows

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def compute_scores(
    head: Head,
    query: Operand,
    key: Operand,
    offs_m: tl.tensor,
    offs_n: tl.tensor,
    bias: tl.tensor,
    CONFIG: tl.constexpr,
    KEY_AXIS: tl.constexpr,
) -> tl.tensor:
    """Return the scaled and masked scores of query [BLOCK_M, D] and key [BLOCK_N, D], with bias [BLOCK_N] added."""
    offs_m, offs_n = tl.expand_dims(offs_m, KEY_AXIS), tl.expand_dims(offs_n, 1 - KEY_AXIS)
    scale = head.scale * (LOG2_E / CONFIG.log2_scale) * (query.scale * key.scale)
    scores = tl.fma(multiply_rows(query, key, CONFIG, KEY_AXIS), scale, tl.expand_dims(bias, 1 - KEY_AXIS))
    if CONFIG.has_attn_mask:
        mask = head.attn_mask
        pointers = mask.pointer + offs_m.to(tl.int64) * mask.row_stride + offs_n.to(tl.int64) * mask.column_stride
        mask_tile = tl.load(pointers, (offs_m < head.queries.length) & (offs_n < head.keys.length), other=0)
        if mask.pointer.dtype.element_ty == tl.int1:
            scores = tl.where(mask_tile, scores, MASKED)
        else:
            addend = mask_tile.to(tl.float32)
            scores = tl.where(addend == MASKED, MASKED, scores + addend)
    if CONFIG.is_local:
        is_visible = (offs_n >= offs_m - head.window_size_left) & (offs_n <= offs_m + head.window_size_right)
        scores = tl.where(is_visible, scores, MASKED)
    return scores


@triton.jit
def mask_outside_range(scores: tl.tensor, offs_n: tl.tensor, start: tl.tensor, end: tl.tensor) -> tl.tensor:
    """Mask the scores whose key is outside [start, end). offs_n, start and end broadcast to the tile `scores`."""
    return tl.where((offs_n >= start) & (offs_n < end), scores, MASKED)


@triton.jit
def compute_shifted_exp(scores: tl.tensor, row_max: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """Return exp(scores - row_max), in the units of CONFIG.log2_scale. row_max broadcasts to `scores`."""
    return tl.exp2((scores - row_max) * CONFIG.log2_scale)


@triton.jit
def compute_tile_keep_mask(
    head: Head, offs_m: tl.tensor, offs_n: tl.tensor, CONFIG: tl.constexpr, KEY_AXIS: tl.constexpr
) -> tl.tensor:
    """Return dropout's keep mask for queries offs_m [BLOCK_M] and keys offs_n [BLOCK_N].

    The compiler moves the hash of the loop-invariant axis out of the loop.
    """
    row_hash = hash_rows(head.seed, head.batch_head_idx, offs_m, CONFIG.direction)
    return compute_keep_mask(row_hash, hash_columns(head.seed, offs_n), head.dropout_threshold, KEY_AXIS == 0)


@triton.jit
def apply_keep_mask(head: Head, p: tl.tensor, keep_mask: tl.tensor) -> tl.tensor:
    # With a constant zero, the compiler moves the select after the cast to half precision, where it costs double.
    return tl.where(keep_mask, p, head.keep_scale * 0.0)
