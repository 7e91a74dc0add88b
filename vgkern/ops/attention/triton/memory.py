"""Loads and stores of tiles. Offsets are 64-bit, and a padded token is never read."""

import triton
import triton.language as tl

from vgkern.ops.attention.triton.params import Head, Matrix, Sequence

MASKED = tl.constexpr(float("-inf"))
SCAN_BLOCK = tl.constexpr(512)  # tokens per step, in a loop that reads one value for each
MAX_PACKED_KEYS = 32 * 32


@triton.jit
def get_tile_pointers(matrix: Matrix, start: tl.tensor, BLOCK: tl.constexpr, DIM_PADDED: tl.constexpr) -> tl.tensor:
    """Return the pointers [BLOCK, DIM_PADDED] to the rows of `matrix` from `start`."""
    rows, columns = (start + tl.arange(0, BLOCK)).to(tl.int64), tl.arange(0, DIM_PADDED).to(tl.int64)
    return matrix.pointer + rows[:, None] * matrix.row_stride + columns[None, :] * matrix.column_stride


@triton.jit
def get_tile_mask(row_mask: tl.tensor, DIM: tl.constexpr, DIM_PADDED: tl.constexpr) -> tl.tensor:
    """Return a mask that broadcasts to [BLOCK, DIM_PADDED]: row_mask [BLOCK], limited to the first DIM columns."""
    mask = row_mask[:, None]
    if DIM < DIM_PADDED:
        mask = mask & (tl.arange(0, DIM_PADDED) < DIM)[None, :]
    return mask


@triton.jit
def load_rows(
    matrix: Matrix, start: tl.tensor, row_mask: tl.tensor, DIM: tl.constexpr, DIM_PADDED: tl.constexpr
) -> tl.tensor:
    """Load BLOCK rows from `start` as a tile [BLOCK, DIM_PADDED], with zeros where row_mask [BLOCK] is false."""
    return tl.load(
        get_tile_pointers(matrix, start, row_mask.shape[0], DIM_PADDED),
        get_tile_mask(row_mask, DIM, DIM_PADDED),
        other=0.0,
    )


@triton.jit
def store_rows(matrix: Matrix, start: tl.tensor, row_mask: tl.tensor, tile: tl.tensor, DIM: tl.constexpr) -> None:
    """Store tile [BLOCK, DIM_PADDED] to the rows from `start` where row_mask [BLOCK] is true."""
    pointers, mask = (
        get_tile_pointers(matrix, start, row_mask.shape[0], tile.shape[1]),
        get_tile_mask(row_mask, DIM, tile.shape[1]),
    )
    tl.store(pointers, tile.to(matrix.pointer.dtype.element_ty), mask)


@triton.jit
def load_bias(sequence: Sequence, offsets: tl.tensor, HAS_PADDING: tl.constexpr) -> tl.tensor:
    """Return the value that padding adds to each token's scores: MASKED if the token is padded or past the end."""
    if not HAS_PADDING:
        bias = tl.where(offsets < sequence.length, 0.0, MASKED)
    else:
        pointers = sequence.padding + offsets.to(tl.int64) * sequence.padding_stride
        if sequence.padding.dtype.element_ty == tl.int1:
            bias = tl.where(tl.load(pointers, offsets < sequence.length, other=1), MASKED, 0.0)
        else:
            bias = tl.load(pointers, offsets < sequence.length, other=MASKED).to(tl.float32)
    return bias


@triton.jit
def load_block_bias(sequence: Sequence, start: tl.tensor, HAS_PADDING: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """Return load_bias [BLOCK] from `start`, reading a bool mask as one word per 32 tokens.

    A thread then loads 2 bytes instead of 20. Triton also lays out a product's operands for the narrowest load that
    they depend on, so a mask of bytes would prevent ldmatrix on sm_80.
    """
    offsets = tl.arange(0, BLOCK)
    if HAS_PADDING and sequence.padding.dtype.element_ty == tl.int1:
        lanes = tl.arange(0, 32)
        words = tl.zeros([BLOCK], tl.int32)
        for word_start in tl.static_range(0, BLOCK, 32):
            word = tl.sum(tl.where(load_bias(sequence, start + word_start + lanes, HAS_PADDING) == 0, 1 << lanes, 0))
            words = tl.where(offsets >= word_start, word, words)
        bias = tl.where(words >> (offsets & 31) & 1 != 0, 0.0, MASKED)
    else:
        bias = load_bias(sequence, start + offsets, HAS_PADDING)
    return bias


@triton.jit
def pack_key_padding(head: Head) -> tl.tuple:
    """Read a bool padding mask once, into registers, so that no load in the loop over keys waits for it.

    Returns valid_bits [32], where bit j of element i is set if key 32 * j + i is valid, and the end of the valid keys.
    """
    valid_bits, valid_key_ends = tl.zeros([32], tl.int32), tl.zeros([32], tl.int32)
    for start_n in tl.range(0, head.keys.length, 256, num_stages=1):
        for word_start in tl.static_range(0, 256, 32):
            offs_n = start_n + word_start + tl.arange(0, 32)
            is_valid = load_bias(head.keys, offs_n, True) != MASKED
            valid_bits |= is_valid.to(tl.int32) << ((start_n + word_start) >> 5)
            valid_key_ends = tl.where(is_valid, offs_n + 1, valid_key_ends)
    return valid_bits, tl.max(valid_key_ends)


@triton.jit
def unpack_bias(valid_bits: tl.tensor, start_n: tl.tensor, BLOCK_N: tl.constexpr) -> tl.tensor:
    """Return load_bias [BLOCK_N] from the result of pack_key_padding. start_n is a multiple of BLOCK_N."""
    offsets = tl.arange(0, BLOCK_N)
    words = tl.zeros([BLOCK_N], tl.int32)
    for word_start in tl.static_range(0, BLOCK_N, 32):
        word = tl.sum((valid_bits >> ((start_n + word_start) >> 5) & 1) << tl.arange(0, 32))
        if BLOCK_N < 32:
            word >>= start_n & 31
        words = tl.where(offsets >= word_start, word, words)
    return tl.where(words & (1 << (offsets & 31)) != 0, 0.0, MASKED)


@triton.jit
def load_query_mask(head: Head, start_m: tl.tensor, CONFIG: tl.constexpr, BLOCK_M: tl.constexpr) -> tl.tuple:
    """Return offs_m [BLOCK_M] and valid_mask [BLOCK_M], which is false for queries that are padded or past the end."""
    valid_mask = load_block_bias(head.queries, start_m, CONFIG.has_query_padding, BLOCK_M) != MASKED
    return start_m + tl.arange(0, BLOCK_M), valid_mask


@triton.jit
def load_key_block(
    head: Head, start_n: tl.tensor, CONFIG: tl.constexpr, BLOCK_N: tl.constexpr, valid_bits: tl.tensor = None
) -> tl.tuple:
    """Return offs_n [BLOCK_N], bias [BLOCK_N], key [BLOCK_N, D] and value [BLOCK_N, D_V]."""
    offs_n = start_n + tl.arange(0, BLOCK_N)
    if CONFIG.packs_key_padding and valid_bits is not None:
        bias = unpack_bias(valid_bits, start_n, BLOCK_N)
    else:
        bias = load_block_bias(head.keys, start_n, CONFIG.has_key_padding, BLOCK_N)
    key = load_rows(head.key, start_n, bias != MASKED, CONFIG.head_dim, CONFIG.head_dim_padded)
    value = load_rows(head.value, start_n, bias != MASKED, CONFIG.head_dim_v, CONFIG.head_dim_v_padded)
    return offs_n, bias, key, value


@triton.jit
def load_softmax_stats(head: Head, offs_m: tl.tensor, valid_mask: tl.tensor, INDEX: tl.constexpr) -> tl.tuple:
    """Return row_max and inv_row_sum [BLOCK_M], over all keys (INDEX 0) or over the target range (INDEX 1)."""
    pointers = head.softmax_stats + 2 * INDEX * head.queries.length + offs_m
    row_max = tl.load(pointers, valid_mask, other=-MASKED)
    return row_max, tl.abs(tl.load(pointers + head.queries.length, valid_mask, other=0.0))


@triton.jit
def has_fallback_rows(head: Head, start_m: tl.tensor, end_m: tl.tensor) -> tl.tensor:
    """Return whether the forward pass used CONFIG.fallback for any query in [start_m, end_m)."""
    bits = tl.zeros([SCAN_BLOCK], tl.int32)
    for start in tl.range(start_m, end_m, SCAN_BLOCK, num_stages=1):
        offs_m = start + tl.arange(0, SCAN_BLOCK)
        inv_row_sum = tl.load(head.softmax_stats + head.queries.length + offs_m, offs_m < end_m, other=0.0)
        bits |= inv_row_sum.to(tl.int32, bitcast=True)
    return tl.min(bits) < 0  # the flag is the sign bit


@triton.jit
def load_target_ranges(head: Head, offs_m: tl.tensor, valid_mask: tl.tensor) -> tl.tuple:
    """Return the start and end [BLOCK_M] of each query's target range, clamped to the keys so that they fit int32."""
    pointers = head.target_ranges.pointer + offs_m.to(tl.int64) * head.target_ranges.row_stride
    start = tl.load(pointers, valid_mask, other=0)
    end = tl.load(pointers + head.target_ranges.column_stride, valid_mask, other=0)
    seqlen_k = head.keys.length
    return tl.minimum(tl.maximum(start, 0), seqlen_k).to(tl.int32), tl.minimum(tl.maximum(end, 0), seqlen_k).to(
        tl.int32
    )


@triton.jit
def get_key_range(head: Head, start_m: tl.tensor, end_m: tl.tensor, CONFIG: tl.constexpr) -> tl.tuple:
    """Return the start and count of the keys that queries [start_m, end_m) attend to, and load_key_block's valid_bits.

    Trailing padding is not counted.
    """
    start, end, valid_bits = 0, head.keys.length, 0
    if CONFIG.is_local:
        start = align_start(start_m - head.window_size_left)
        end = tl.minimum(end, end_m + head.window_size_right)
    if CONFIG.packs_key_padding:
        valid_bits, end = pack_key_padding(head)
    elif CONFIG.has_key_padding:
        valid_key_ends = tl.zeros([SCAN_BLOCK], tl.int32)
        for start_n in tl.range(start, end, SCAN_BLOCK, num_stages=1):
            offs_n = start_n + tl.arange(0, SCAN_BLOCK)
            valid_key_ends = tl.where(load_bias(head.keys, offs_n, True) != MASKED, offs_n + 1, valid_key_ends)
        end = tl.minimum(end, tl.max(valid_key_ends))
    return start, clamp_loop_count(end - start), valid_bits


@triton.jit
def align_start(start: tl.tensor) -> tl.tensor:
    """Round a loop's start down to a multiple of 16, so that contiguous tokens can be loaded as vectors."""
    return tl.maximum(start, 0) // 16 * 16


@triton.jit
def clamp_loop_count(count: tl.tensor) -> tl.tensor:
    """Return at least 1. If a loop may run zero times, ptxas serializes the kernel's sm_90 matrix instructions."""
    return tl.maximum(count, 1)
