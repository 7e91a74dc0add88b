"""The gradient of one tile of scores, which every backward program recomputes. KEY_AXIS is as in scores.py."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from vgkern.ops.attention.triton.matmul import Operand, multiply_rows
from vgkern.ops.attention.triton.memory import load_rows, load_softmax_stats, load_target_ranges
from vgkern.ops.attention.triton.params import Gradients, Head
from vgkern.ops.attention.triton.scores import (
    apply_keep_mask,
    compute_scores,
    compute_shifted_exp,
    compute_tile_keep_mask,
    mask_outside_range,
)


class RowStats(NamedTuple):
    """One value per query, [BLOCK_M] with a further axis of size 1 at KEY_AXIS."""

    row_max: Any
    inv_row_sum: Any
    delta: Any
    range_start: Any
    range_end: Any
    range_max: Any
    range_scale: Any


@triton.jit
def load_query_tiles(
    head: Head, grads: Gradients, start_m: tl.tensor, valid_mask: tl.tensor, CONFIG: tl.constexpr
) -> tl.tuple:
    """Return query [BLOCK_M, D] and grad_output [BLOCK_M, D_V]."""
    query = load_rows(head.query, start_m, valid_mask, CONFIG.head_dim, CONFIG.head_dim_padded)
    return query, load_rows(grads.output, start_m, valid_mask, CONFIG.head_dim_v, CONFIG.head_dim_v_padded)


@triton.jit
def compute_delta(
    head: Head, start_m: tl.tensor, valid_mask: tl.tensor, grad_output: tl.tensor, CONFIG: tl.constexpr
) -> tl.tensor:
    """Return delta [BLOCK_M] = rowsum(output * grad_output), from grad_output [BLOCK_M, D_V]."""
    output = load_rows(head.output, start_m, valid_mask, CONFIG.head_dim_v, CONFIG.head_dim_v_padded)
    return tl.sum(output.to(tl.float32) * grad_output.to(tl.float32), 1)


@triton.jit
def load_row_stats(
    head: Head,
    grads: Gradients,
    offs_m: tl.tensor,
    valid_mask: tl.tensor,
    delta: tl.tensor,
    CONFIG: tl.constexpr,
    KEY_AXIS: tl.constexpr,
) -> RowStats:
    """Load the RowStats of queries offs_m [BLOCK_M], given valid_mask [BLOCK_M] and delta [BLOCK_M]."""
    row_max, inv_row_sum = load_softmax_stats(head, offs_m, valid_mask, 0)
    range_start, range_end, range_max, range_scale = offs_m, offs_m, row_max, row_max  # unused without target ranges
    if CONFIG.has_target_ranges:
        # The gradient of window_log_prob is (softmax over the target range) - (softmax over all keys).
        range_start, range_end = load_target_ranges(head, offs_m, valid_mask)
        range_max, range_scale = load_softmax_stats(head, offs_m, valid_mask, 1)
        pointers = grads.window_log_prob.pointer + offs_m.to(tl.int64) * grads.window_log_prob.column_stride
        grad_log_prob = tl.load(pointers, valid_mask, other=0.0)
        range_scale *= grad_log_prob
        delta += grad_log_prob
    return RowStats(
        row_max=tl.expand_dims(row_max, KEY_AXIS),
        inv_row_sum=tl.expand_dims(inv_row_sum, KEY_AXIS),
        delta=tl.expand_dims(delta, KEY_AXIS),
        range_start=tl.expand_dims(range_start, KEY_AXIS),
        range_end=tl.expand_dims(range_end, KEY_AXIS),
        range_max=tl.expand_dims(range_max, KEY_AXIS),
        range_scale=tl.expand_dims(range_scale, KEY_AXIS),
    )


@triton.jit
def compute_grad_scores(
    head: Head,
    query: Operand,
    key: Operand,
    value: Operand,
    grad_output: Operand,
    stats: RowStats,
    offs_m: tl.tensor,
    offs_n: tl.tensor,
    bias: tl.tensor,
    CONFIG: tl.constexpr,
    KEY_AXIS: tl.constexpr,
) -> tl.tuple:
    """Return the weights after dropout, without keep_scale, and the gradient of the scores.

    The inputs are query [BLOCK_M, D], key [BLOCK_N, D], value [BLOCK_N, D_V], grad_output [BLOCK_M, D_V] and
    bias [BLOCK_N]. Both results are [BLOCK_N, BLOCK_M] if KEY_AXIS is 0, and otherwise [BLOCK_M, BLOCK_N].
    """
    scores = compute_scores(head, query, key, offs_m, offs_n, bias, CONFIG, KEY_AXIS)
    grad_p = multiply_rows(grad_output, value, CONFIG, KEY_AXIS)
    p = compute_shifted_exp(scores, stats.row_max, CONFIG) * stats.inv_row_sum
    dropped_p = p
    grad_p_scale = grad_output.scale * value.scale
    if CONFIG.has_dropout:
        keep_mask = compute_tile_keep_mask(head, offs_m, offs_n, CONFIG, KEY_AXIS)
        dropped_p, grad_p = apply_keep_mask(head, p, keep_mask), tl.where(keep_mask, grad_p, 0.0)
        grad_p_scale *= head.keep_scale
    grad_scores = p * (grad_p * grad_p_scale - stats.delta)
    if CONFIG.has_target_ranges:
        range_scores = mask_outside_range(
            scores, tl.expand_dims(offs_n, 1 - KEY_AXIS), stats.range_start, stats.range_end
        )
        grad_scores += compute_shifted_exp(range_scores, stats.range_max, CONFIG) * stats.range_scale
    elif CONFIG.precision != "native":
        # For a query's only key, grad_p - delta is exactly 0, but the two terms are rounded differently.
        grad_scores = tl.where(p == 1, 0.0, grad_scores)
    return dropped_p, grad_scores


@triton.jit
def store_grad_scores(
    head: Head, grads: Gradients, offs_m: tl.tensor, offs_n: tl.tensor, grad_scores: tl.tensor, KEY_AXIS: tl.constexpr
) -> None:
    """Store the tile grad_scores of queries offs_m [BLOCK_M] and keys offs_n [BLOCK_N] to grads.scores."""
    offs_m, offs_n = tl.expand_dims(offs_m, KEY_AXIS), tl.expand_dims(offs_n, 1 - KEY_AXIS)
    pointers = grads.scores + offs_m.to(tl.int64) * head.keys.length + offs_n
    tl.store(pointers, grad_scores, (offs_m < head.queries.length) & (offs_n < head.keys.length))
