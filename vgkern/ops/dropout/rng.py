"""Dropout keep mask, identical on every backend.

Each call takes one seed from torch's generator. In signed 32-bit arithmetic, an element is kept if

    row_multiplier * (column_hash ^ row_xor) > threshold

where row_multiplier and column_hash are odd and row_xor is even. The mask costs one xor and one multiplication per
element before the comparison, in any register layout, so the backward pass recomputes it instead of storing it.

column_hash and the row words are injective in their index up to 2^30. column_hash is 1 modulo 4, since hashes that are
each other's negation give dependent columns. Two rows of different heads are equal with probability about 2^-60.

In attention, rows are queries and columns are keys. The other ops treat their tensor as the matrix of a single head.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vgkern.ops.seeds import Seed

# csrc/math/random.h repeats these four constants.
INDEX_STEP, ROW_XOR_STEP = 0x61C88644, 0x6A09E666  # 4 and 2 times an odd number
COLUMN_MULTIPLIER = 0x2C1B3C6D  # 1 modulo 4
HEAD_MULTIPLIER = 0x2545F4914F6CDD1D

_LOW_32_BITS = 2**32 - 1


class ScoreIndices(NamedTuple):
    """int64 indices of attention scores. Each tensor broadcasts to the scores."""

    head: Tensor  # batch_idx * num_heads + head_idx
    query: Tensor
    key: Tensor


def make_score_indices(scores_shape: Sequence[int], device: torch.device) -> ScoreIndices:
    batch_size, num_heads, seqlen_q, seqlen_k = scores_shape
    return ScoreIndices(
        head=torch.arange(batch_size * num_heads, device=device).view(batch_size, num_heads, 1, 1),
        query=torch.arange(seqlen_q, device=device)[:, None],
        key=torch.arange(seqlen_k, device=device),
    )


def compute_threshold(dropout_p: float) -> int:
    """Return the int32 value that a uniform int32 exceeds with probability 1 - dropout_p."""
    return min(round(dropout_p * 2**32), 2**32 - 1) - 2**31


def compute_keep_scale(dropout_p: float) -> float:
    return 1 / (1 - dropout_p) if dropout_p < 1 else 0.0


def make_kernel_fields(dropout_p: float) -> dict[str, Any]:
    return {"dropout_threshold": compute_threshold(dropout_p), "keep_scale": compute_keep_scale(dropout_p)}


def compute_keep_mask(seed: Any, indices: ScoreIndices, dropout_p: float, direction: int = 0) -> Tensor:
    """Return the bool keep mask at `indices`. `direction` is 1 for co-attention's second problem, and otherwise 0."""
    head_hash = _hash_head(seed, 2 * indices.head + direction)
    row_multiplier = (_mix_index(indices.query, seed >> 31) * (head_hash | 1)).int()
    row_xor = (indices.query * ROW_XOR_STEP + ((head_hash >> 32) & -2)).int()
    column_hash = (_mix_index(indices.key, seed >> 1) * COLUMN_MULTIPLIER).int()
    return row_multiplier * (column_hash ^ row_xor) > compute_threshold(dropout_p)


def apply_row_dropout(values: Tensor, seed: Seed, dropout_p: float, row_size: int) -> Tensor:
    """Apply dropout to `values`, flattened into rows of `row_size` elements. The last row may be partial."""
    if seed is None or values.numel() == 0:
        return values
    numel = values.numel()
    indices = make_score_indices((1, 1, (numel + row_size - 1) // row_size, row_size), values.device)
    keep_mask = compute_keep_mask(seed, indices, dropout_p).flatten()[:numel].view(values.shape)
    return values * (keep_mask.to(values.dtype) * compute_keep_scale(dropout_p))


def apply_attention_dropout(
    weights: Tensor, seed: Seed, dropout_p: float, direction: int = 0, indices: ScoreIndices | None = None
) -> Tensor:
    """Apply dropout to `weights`. `indices` is required unless they are the full [batch, heads, seqlen_q, seqlen_k]."""
    if seed is None:
        return weights
    indices = indices or make_score_indices(weights.shape, weights.device)
    keep_mask = compute_keep_mask(seed, indices, dropout_p, direction)
    return weights * (keep_mask.to(weights.dtype) * compute_keep_scale(dropout_p))


def _mix_index(indices: Tensor, offset: Any) -> Tensor:
    """Map `indices` injectively to 32-bit values that are 1 modulo 4, selected by the low 30 bits of `offset`."""
    state = (indices * INDEX_STEP + (4 * offset + 1)) & _LOW_32_BITS
    return state ^ ((state >> 15) & -4)


def _hash_head(seed: Any, counters: Tensor) -> Tensor:
    """Map `counters` injectively to 64-bit values, with two rounds of multiplication and xorshift."""
    state = counters * HEAD_MULTIPLIER + (seed >> 1)
    for _ in range(2):
        state = _xorshift_halves(state) * HEAD_MULTIPLIER
    return _xorshift_halves(state)


def _xorshift_halves(state: Tensor) -> Tensor:
    return state ^ ((state >> 32) & _LOW_32_BITS)
