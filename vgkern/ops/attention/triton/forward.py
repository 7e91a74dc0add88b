"""Attention's forward program: an online softmax over key blocks, for one block of queries."""

import triton
import triton.language as tl

from vgkern.ops.attention.triton.matmul import compute_max_abs, make_operand, make_weights_operand, multiply_add
from vgkern.ops.attention.triton.memory import (
    get_key_range,
    load_key_block,
    load_query_mask,
    load_rows,
    load_target_ranges,
    store_rows,
)
from vgkern.ops.attention.triton.params import Head, Problem, decode_unspecialized, get_head
from vgkern.ops.attention.triton.scores import (
    LOG2_E,
    apply_keep_mask,
    compute_scores,
    compute_shifted_exp,
    compute_tile_keep_mask,
    mask_outside_range,
)

MIN_SCORE = tl.constexpr(-3.4028234663852886e38)  # unlike -inf, it can be subtracted from a masked score
# "fp16x3" has an absolute error of 2^-39 of a tile's largest element. Within these limits that is below float32's own.
MAX_SCORE_TERM = tl.constexpr(2.0**12)  # scale * max|query| * max|key|
MAX_VALUE_RATIO = tl.constexpr(2.0**14)  # max|value| / max|output|


@triton.jit
def update_online_softmax(scores: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor, CONFIG: tl.constexpr) -> tl.tuple:
    """Update row_max and row_sum [BLOCK_M] with scores [BLOCK_M, BLOCK_N].

    Returns (p, row_scale, row_max, row_sum), where p = exp(scores - row_max) and row_scale rescales acc_o.
    """
    new_row_max = tl.maximum(row_max, tl.max(scores, 1))
    row_scale = compute_shifted_exp(row_max, new_row_max, CONFIG)
    p = compute_shifted_exp(scores, new_row_max[:, None], CONFIG)
    return p, row_scale, new_row_max, row_sum * row_scale + tl.sum(p, 1)


@triton.jit
def store_softmax_stats(
    head: Head, offs_m: tl.tensor, row_max: tl.tensor, inv_row_sum: tl.tensor, INDEX: tl.constexpr
) -> None:
    """Store row_max and inv_row_sum [BLOCK_M], over all keys (INDEX 0) or over the target range (INDEX 1)."""
    pointers = head.softmax_stats + 2 * INDEX * head.queries.length + offs_m
    tl.store(pointers, row_max, offs_m < head.queries.length)
    tl.store(pointers + head.queries.length, inv_row_sum, offs_m < head.queries.length)


@triton.jit
def invert_row_sum(row_sum: tl.tensor, valid_mask: tl.tensor) -> tl.tensor:
    """Return 1 / row_sum [BLOCK_M], or 0 for a padded query and for a query with no key."""
    return tl.where(valid_mask & (row_sum != 0), 1 / row_sum, 0.0)


@triton.jit
def attend_query_block(head: Head, start_m: tl.tensor, CONFIG: tl.constexpr, IS_FALLBACK: tl.constexpr) -> tl.tensor:
    """Compute and store one block's results. Returns False, and stores nothing, if CONFIG.precision lacks the range."""
    BLOCK_M: tl.constexpr = CONFIG.block_m
    offs_m, valid_mask = load_query_mask(head, start_m, CONFIG, BLOCK_M)
    query_tile = load_rows(head.query, start_m, valid_mask, CONFIG.head_dim, CONFIG.head_dim_padded)  # [BLOCK_M, D]
    key_start, key_count, valid_bits = get_key_range(head, start_m, start_m + BLOCK_M, CONFIG)
    query_max, key_max, value_max = compute_max_abs(query_tile, CONFIG), 0.0, 0.0
    query = make_operand(query_tile, query_max, CONFIG)

    row_max, row_sum = tl.full([BLOCK_M], MIN_SCORE, tl.float32), tl.zeros([BLOCK_M], tl.float32)
    acc_o = tl.full([BLOCK_M, CONFIG.head_dim_v_padded], 0.0, tl.float32)  # [BLOCK_M, D_V]
    if CONFIG.has_target_ranges:
        # The target range has its own maximum, since its scores may be far below the others.
        range_start, range_end = load_target_ranges(head, offs_m, valid_mask)
        range_max, range_sum = row_max, row_sum
    for offset in range(0, key_count, CONFIG.block_n):
        offs_n, bias, key_tile, value_tile = load_key_block(
            head, key_start + offset, CONFIG, CONFIG.block_n, valid_bits
        )
        key_max = tl.maximum(key_max, compute_max_abs(key_tile, CONFIG), tl.PropagateNan.ALL)
        value_max = tl.maximum(value_max, compute_max_abs(value_tile, CONFIG), tl.PropagateNan.ALL)
        key, value = make_operand(key_tile, key_max, CONFIG), make_operand(value_tile, value_max, CONFIG)
        scores = compute_scores(head, query, key, offs_m, offs_n, bias, CONFIG, 1)  # [BLOCK_M, BLOCK_N]
        if CONFIG.has_target_ranges:
            range_scores = mask_outside_range(scores, offs_n[None, :], range_start[:, None], range_end[:, None])
            range_max, range_sum = update_online_softmax(range_scores, range_max, range_sum, CONFIG)[2:]
        p, row_scale, row_max, row_sum = update_online_softmax(scores, row_max, row_sum, CONFIG)
        if CONFIG.has_dropout:
            p = apply_keep_mask(head, p, compute_tile_keep_mask(head, offs_m, offs_n, CONFIG, 1))
        acc_o = multiply_add(
            make_weights_operand(p.to(value_tile.dtype), CONFIG), value, acc_o * row_scale[:, None], CONFIG
        )

    inv_row_sum = invert_row_sum(row_sum, valid_mask)
    output = acc_o * (inv_row_sum * head.keep_scale)[:, None]  # [BLOCK_M, D_V]
    if CONFIG.has_query_padding:
        output = tl.where(valid_mask[:, None], output, 0.0)
    is_in_range = tl.full([], 1, tl.int1)
    if CONFIG.precision == "fp16x3":
        is_in_range = tl.abs(head.scale) * query_max * key_max <= MAX_SCORE_TERM
        is_empty = tl.max(inv_row_sum) == 0  # every query is padded or has no key
        is_in_range &= is_empty | (value_max * (1 / MAX_VALUE_RATIO) <= compute_max_abs(output, CONFIG))
    if is_in_range:
        store_rows(head.output, start_m, offs_m < head.queries.length, output, CONFIG.head_dim_v)
        # The sign bit of inv_row_sum makes the backward pass use the fallback too.
        sign_bit: tl.constexpr = -(2**31) if IS_FALLBACK else 0
        flagged_inv_row_sum = (inv_row_sum.to(tl.int32, bitcast=True) | sign_bit).to(tl.float32, bitcast=True)
        store_softmax_stats(head, offs_m, row_max, flagged_inv_row_sum, 0)
        if CONFIG.has_target_ranges:
            store_softmax_stats(head, offs_m, range_max, invert_row_sum(range_sum, valid_mask), 1)
            log_prob = (range_max - row_max) * (CONFIG.log2_scale / LOG2_E) + tl.log(range_sum * inv_row_sum)
            tl.store(head.window_log_prob + offs_m, log_prob, valid_mask)
    return is_in_range


@triton.jit
def run_forward_program(problem: Problem, program_idx: tl.tensor, CONFIG: tl.constexpr) -> None:
    block_count = tl.cdiv(decode_unspecialized(problem.seqlen_q), CONFIG.block_m)
    head = get_head(problem, program_idx // block_count, CONFIG)
    start_m = program_idx % block_count * CONFIG.block_m
    is_stored = attend_query_block(head, start_m, CONFIG, False)
    if CONFIG.precision == "fp16x3":
        FALLBACK: tl.constexpr = CONFIG.fallback
        if not is_stored:
            attend_query_block(head, start_m, FALLBACK, True)
