"""Attention's backward programs.

In two passes, some programs own a key block and compute dK and dV, and others own a query block and compute dQ. Both
recompute the scores, which makes seven products per score. In one pass, a program owns a head and loops over its key
blocks, which makes five.

A program reads only what it wrote itself, so there are no atomics and the results are deterministic.
"""

import triton
import triton.language as tl

from vgkern.ops.attention.triton.grad_scores import (
    compute_delta,
    compute_grad_scores,
    load_query_tiles,
    load_row_stats,
    store_grad_scores,
)
from vgkern.ops.attention.triton.matmul import (
    Operand,
    compute_max_abs,
    convert_to_operand,
    make_operand,
    make_weights_operand,
    multiply_add,
    multiply_unscaled,
    transpose_operand,
)
from vgkern.ops.attention.triton.memory import (
    MASKED,
    align_start,
    clamp_loop_count,
    get_key_range,
    has_fallback_rows,
    load_key_block,
    load_query_mask,
    load_rows,
    store_rows,
)
from vgkern.ops.attention.triton.params import (
    WORKSPACE_ROWS,
    Gradients,
    Head,
    Matrix,
    Problem,
    decode_unspecialized,
    get_head,
    get_head_gradients,
)


@triton.jit
def compute_query_block_gradient(
    head: Head, grads: Gradients, start_m: tl.tensor, CONFIG: tl.constexpr, STORES_GRAD_SCORES: tl.constexpr
) -> None:
    """Compute dQ for CONFIG.block_n queries, in a backward of two passes."""
    BLOCK_M: tl.constexpr = CONFIG.block_n
    BLOCK_N: tl.constexpr = CONFIG.dq_block_n
    offs_m, valid_mask = load_query_mask(head, start_m, CONFIG, BLOCK_M)
    query_tile, grad_output_tile = load_query_tiles(head, grads, start_m, valid_mask, CONFIG)
    query, grad_output = convert_to_operand(query_tile, CONFIG), convert_to_operand(grad_output_tile, CONFIG)
    delta = compute_delta(head, start_m, valid_mask, grad_output_tile, CONFIG)
    stats = load_row_stats(head, grads, offs_m, valid_mask, delta, CONFIG, 1)

    grad_query = tl.full([BLOCK_M, CONFIG.head_dim_padded], 0.0, tl.float32)  # [BLOCK_M, D]
    key_start, key_count, valid_bits = get_key_range(head, start_m, start_m + BLOCK_M, CONFIG)
    for offset in range(0, key_count, BLOCK_N):
        offs_n, bias, key_tile, value_tile = load_key_block(head, key_start + offset, CONFIG, BLOCK_N, valid_bits)
        key, value = convert_to_operand(key_tile, CONFIG), convert_to_operand(value_tile, CONFIG)
        # [BLOCK_M, BLOCK_N]
        grad_scores = compute_grad_scores(head, query, key, value, grad_output, stats, offs_m, offs_n, bias, CONFIG, 1)[
            1
        ]
        grad_query = multiply_add(convert_to_operand(grad_scores.to(key_tile.dtype), CONFIG), key, grad_query, CONFIG)
        if STORES_GRAD_SCORES:
            store_grad_scores(head, grads, offs_m, offs_n, grad_scores, 1)
    store_rows(grads.query, start_m, offs_m < head.queries.length, grad_query * head.scale, CONFIG.head_dim)


@triton.jit
def store_head_delta(head: Head, grads: Gradients, CONFIG: tl.constexpr) -> tl.tuple:
    """Store delta for all queries in the workspace. Returns compute_max_abs of all of query and of grad_output."""
    query_max, grad_output_max = 0.0, 0.0
    for start_m in tl.range(0, head.queries.length, WORKSPACE_ROWS, num_stages=1):
        offs_m, valid_mask = load_query_mask(head, start_m, CONFIG, WORKSPACE_ROWS)
        query, grad_output = load_query_tiles(head, grads, start_m, valid_mask, CONFIG)
        tl.store(grads.delta + offs_m, compute_delta(head, start_m, valid_mask, grad_output, CONFIG))
        query_max = tl.maximum(query_max, compute_max_abs(query, CONFIG), tl.PropagateNan.ALL)
        grad_output_max = tl.maximum(grad_output_max, compute_max_abs(grad_output, CONFIG), tl.PropagateNan.ALL)
    return query_max, grad_output_max


@triton.jit
def accumulate_grad_query(
    head: Head,
    grads: Gradients,
    grad_scores: Operand,
    key: Operand,
    start_m: tl.tensor,
    start_n: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    """Add the term of grad_scores [BLOCK_N, BLOCK_M] and key [BLOCK_N, D] to dQ, in a backward of one pass."""
    if CONFIG.block_m < 64:  # sm_90's matrix instruction needs 64 rows
        product = tl.trans(multiply_unscaled(transpose_operand(key), grad_scores, CONFIG))
    else:
        product = multiply_unscaled(transpose_operand(grad_scores), key, CONFIG)
    grad_query = product * (head.scale * grad_scores.scale * key.scale)  # [BLOCK_M, D]
    offs_m, end_m = start_m + tl.arange(0, CONFIG.block_m), head.queries.length
    if not CONFIG.has_one_key_block:
        has_partial_sum = offs_m < tl.where(start_n > 0, end_m, 0)
        if grads.query.pointer.dtype.element_ty == tl.float32:
            grad_query += load_rows(grads.query, start_m, has_partial_sum, CONFIG.head_dim, CONFIG.head_dim_padded)
        else:
            # Only the last key block rounds the sum to half precision.
            DIM: tl.constexpr = CONFIG.head_dim_padded
            accumulator = Matrix(grads.query_accumulator, DIM, 1)
            grad_query += load_rows(accumulator, start_m, has_partial_sum, DIM, DIM)
            end_m = tl.where(start_n + CONFIG.block_n >= head.keys.length, end_m, 0)
            store_rows(accumulator, start_m, offs_m < head.queries.length - end_m, grad_query, DIM)
    store_rows(grads.query, start_m, offs_m < end_m, grad_query, CONFIG.head_dim)


@triton.jit
def get_query_range(head: Head, start_n: tl.tensor, bias: tl.tensor, CONFIG: tl.constexpr) -> tl.tuple:
    """Return the start and count of the queries that the key block at start_n, with bias [BLOCK_N], must visit."""
    start, count = 0, head.queries.length
    if CONFIG.is_local and CONFIG.dq_block_n > 0:
        start = align_start(start_n - head.window_size_right)
        count = tl.minimum(count, start_n + CONFIG.block_n + head.window_size_left) - start
    if CONFIG.has_key_padding and not CONFIG.has_one_key_block:
        is_skipped = tl.max((bias != MASKED).to(tl.int32)) == 0
        if CONFIG.dq_block_n == 0:  # the first block initializes dQ, and the last stores it
            is_skipped &= (start_n > 0) & (start_n + CONFIG.block_n < head.keys.length)
        count = tl.where(is_skipped, 0, count)
    return start, clamp_loop_count(count)


@triton.jit
def compute_key_block_gradients(
    head: Head,
    grads: Gradients,
    start_n: tl.tensor,
    CONFIG: tl.constexpr,
    STORES_GRAD_SCORES: tl.constexpr,
    head_maxima: tl.tuple = None,
) -> None:
    """Compute dK and dV for one key block and, in one pass, its term of dQ. head_maxima is from store_head_delta."""
    BLOCK_M: tl.constexpr = CONFIG.block_m
    BLOCK_N: tl.constexpr = CONFIG.block_n
    KEY_AXIS: tl.constexpr = CONFIG.key_axis
    offs_n, bias, key_tile, value_tile = load_key_block(head, start_n, CONFIG, BLOCK_N)
    key, value = convert_to_operand(key_tile, CONFIG), convert_to_operand(value_tile, CONFIG)

    grad_key = tl.full([BLOCK_N, CONFIG.head_dim_padded], 0.0, tl.float32)  # [BLOCK_N, D]
    grad_value = tl.full([BLOCK_N, CONFIG.head_dim_v_padded], 0.0, tl.float32)  # [BLOCK_N, D_V]
    query_start, query_count = get_query_range(head, start_n, bias, CONFIG)
    for offset in range(0, query_count, BLOCK_M):
        start_m = query_start + offset
        offs_m, valid_mask = load_query_mask(head, start_m, CONFIG, BLOCK_M)
        query_tile, grad_output_tile = load_query_tiles(head, grads, start_m, valid_mask, CONFIG)
        if head_maxima is None:
            delta = compute_delta(head, start_m, valid_mask, grad_output_tile, CONFIG)
            query, grad_output = convert_to_operand(query_tile, CONFIG), convert_to_operand(grad_output_tile, CONFIG)
        else:
            delta = tl.load(grads.delta + offs_m)
            query = make_operand(query_tile, head_maxima[0], CONFIG)
            grad_output = make_operand(grad_output_tile, head_maxima[1], CONFIG)
        stats = load_row_stats(head, grads, offs_m, valid_mask, delta, CONFIG, KEY_AXIS)
        # [BLOCK_N, BLOCK_M] if KEY_AXIS is 0, and otherwise [BLOCK_M, BLOCK_N]
        p, grad_scores_tile = compute_grad_scores(
            head, query, key, value, grad_output, stats, offs_m, offs_n, bias, CONFIG, KEY_AXIS
        )
        weights = make_weights_operand(p.to(key_tile.dtype), CONFIG)
        grad_value = multiply_add(transpose_to_key_major(weights, KEY_AXIS), grad_output, grad_value, CONFIG)
        grad_scores = transpose_to_key_major(convert_to_operand(grad_scores_tile.to(key_tile.dtype), CONFIG), KEY_AXIS)
        grad_key = multiply_add(grad_scores, query, grad_key, CONFIG)
        if CONFIG.dq_block_n == 0:
            accumulate_grad_query(head, grads, grad_scores, key, start_m, start_n, CONFIG)
            if STORES_GRAD_SCORES:
                store_grad_scores(head, grads, offs_m, offs_n, grad_scores_tile, KEY_AXIS)

    is_valid, row_mask = (bias != MASKED)[:, None], offs_n < head.keys.length
    store_rows(grads.key, start_n, row_mask, tl.where(is_valid, grad_key * head.scale, 0.0), CONFIG.head_dim)
    store_rows(grads.value, start_n, row_mask, tl.where(is_valid, grad_value * head.keep_scale, 0.0), CONFIG.head_dim_v)


@triton.jit
def transpose_to_key_major(operand: Operand, KEY_AXIS: tl.constexpr) -> Operand:
    """Return a tile of weights or score gradients as [BLOCK_N, BLOCK_M]."""
    return operand if KEY_AXIS == 0 else transpose_operand(operand)


@triton.jit
def compute_gradients(
    head: Head, grads: Gradients, block_idx: tl.tensor, CONFIG: tl.constexpr, STORES_GRAD_SCORES: tl.constexpr
) -> None:
    """Compute the gradients of block `block_idx` in two passes, or of the whole head in one pass."""
    if CONFIG.dq_block_n > 0:
        key_block_count = tl.cdiv(head.keys.length, CONFIG.block_n)
        if block_idx < key_block_count:
            compute_key_block_gradients(head, grads, block_idx * CONFIG.block_n, CONFIG, STORES_GRAD_SCORES)
        else:
            start_m = (block_idx - key_block_count) * CONFIG.block_n
            compute_query_block_gradient(head, grads, start_m, CONFIG, STORES_GRAD_SCORES)
    elif CONFIG.has_one_key_block:
        compute_key_block_gradients(head, grads, 0, CONFIG, STORES_GRAD_SCORES)
    else:
        head_maxima = store_head_delta(head, grads, CONFIG)
        for start_n in tl.range(0, clamp_loop_count(head.keys.length), CONFIG.block_n, num_stages=1):
            tl.debug_barrier()  # other threads of this program stored delta and the partial sums of dQ
            compute_key_block_gradients(head, grads, start_n, CONFIG, STORES_GRAD_SCORES, head_maxima)


@triton.jit
def run_backward_program(
    problem: Problem,
    gradients: Gradients,
    program_idx: tl.tensor,
    CONFIG: tl.constexpr,
    STORES_GRAD_SCORES: tl.constexpr,
) -> None:
    block_count = 1
    if CONFIG.dq_block_n > 0:
        seqlen_q, seqlen_k = decode_unspecialized(problem.seqlen_q), decode_unspecialized(problem.seqlen_k)
        block_count = tl.cdiv(seqlen_k, CONFIG.block_n) + tl.cdiv(seqlen_q, CONFIG.block_n)
    head = get_head(problem, program_idx // block_count, CONFIG)
    grads, block_idx = get_head_gradients(gradients, head, CONFIG), program_idx % block_count
    if CONFIG.precision == "fp16x3":
        FALLBACK: tl.constexpr = CONFIG.fallback
        if has_fallback_rows(head, 0, head.queries.length):
            compute_gradients(head, grads, block_idx, FALLBACK, STORES_GRAD_SCORES)
        else:
            compute_gradients(head, grads, block_idx, CONFIG, STORES_GRAD_SCORES)
    else:
        compute_gradients(head, grads, block_idx, CONFIG, STORES_GRAD_SCORES)
