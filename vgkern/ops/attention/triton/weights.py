"""The program that writes the attention weights, from the softmax statistics of a finished forward pass."""

import triton
import triton.language as tl

from vgkern.ops.attention.triton.matmul import convert_to_operand
from vgkern.ops.attention.triton.memory import (
    has_fallback_rows,
    load_key_block,
    load_query_mask,
    load_rows,
    load_softmax_stats,
)
from vgkern.ops.attention.triton.params import Head, Problem, decode_unspecialized, get_head
from vgkern.ops.attention.triton.scores import compute_scores, compute_shifted_exp, compute_tile_keep_mask


@triton.jit
def compute_weights(
    head: Head, start_m: tl.tensor, start_n: tl.tensor, CONFIG: tl.constexpr, BLOCK_N: tl.constexpr
) -> tl.tensor:
    """Return one head's weights [BLOCK_M, BLOCK_N] after dropout."""
    offs_m, valid_mask = load_query_mask(head, start_m, CONFIG, CONFIG.block_m)
    query = convert_to_operand(
        load_rows(head.query, start_m, valid_mask, CONFIG.head_dim, CONFIG.head_dim_padded), CONFIG
    )
    offs_n, bias, key_tile, _ = load_key_block(head, start_n, CONFIG, BLOCK_N)
    scores = compute_scores(head, query, convert_to_operand(key_tile, CONFIG), offs_m, offs_n, bias, CONFIG, 1)
    row_max, inv_row_sum = load_softmax_stats(head, offs_m, valid_mask, 0)
    p = compute_shifted_exp(scores, row_max[:, None], CONFIG) * (inv_row_sum * head.keep_scale)[:, None]
    if CONFIG.has_dropout:
        p = tl.where(compute_tile_keep_mask(head, offs_m, offs_n, CONFIG, 1), p, 0.0)
    return p


@triton.jit
def run_weights_program(
    problem: Problem, weights: tl.tensor, group_size: tl.tensor, program_idx: tl.tensor, CONFIG: tl.constexpr
) -> None:
    """Write one tile of weights [groups, seqlen_q, seqlen_k], averaged over `group_size` consecutive heads."""
    BLOCK_M: tl.constexpr = CONFIG.block_m
    BLOCK_N: tl.constexpr = CONFIG.block_n
    FALLBACK: tl.constexpr = CONFIG.fallback
    seqlen_q, seqlen_k = decode_unspecialized(problem.seqlen_q), decode_unspecialized(problem.seqlen_k)
    query_block_count, key_block_count = tl.cdiv(seqlen_q, BLOCK_M), tl.cdiv(seqlen_k, BLOCK_N)
    start_n = program_idx % key_block_count * BLOCK_N
    start_m = program_idx // key_block_count % query_block_count * BLOCK_M
    group_idx = program_idx // key_block_count // query_block_count

    acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for head_offset in range(group_size):
        head = get_head(problem, group_idx * group_size + head_offset, CONFIG)
        if CONFIG.precision == "fp16x3":
            if has_fallback_rows(head, start_m, tl.minimum(start_m + BLOCK_M, seqlen_q)):
                acc += compute_weights(head, start_m, start_n, FALLBACK, BLOCK_N)
            else:
                acc += compute_weights(head, start_m, start_n, CONFIG, BLOCK_N)
        else:
            acc += compute_weights(head, start_m, start_n, CONFIG, BLOCK_N)

    offs_m, offs_n = start_m + tl.arange(0, BLOCK_M), start_n + tl.arange(0, BLOCK_N)
    pointers = weights + (group_idx.to(tl.int64) * seqlen_q + offs_m)[:, None] * seqlen_k + offs_n[None, :]
    mask = (offs_m < seqlen_q)[:, None] & (offs_n < seqlen_k)[None, :]
    tl.store(pointers, (acc / group_size).to(weights.dtype.element_ty), mask)
