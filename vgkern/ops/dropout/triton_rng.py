"""Triton implementation of the dropout keep mask that rng.py specifies."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from vgkern.ops.dropout import rng
from vgkern.ops.seeds import Seed
from vgkern.ops.symbolic_tensor import SymTensor
from vgkern.ops.triton_launch import make_null_tensor

INDEX_STEP, ROW_XOR_STEP = tl.constexpr(rng.INDEX_STEP), tl.constexpr(rng.ROW_XOR_STEP)
COLUMN_MULTIPLIER, HEAD_MULTIPLIER = tl.constexpr(rng.COLUMN_MULTIPLIER), tl.constexpr(rng.HEAD_MULTIPLIER)

_SEED_IS_IN_MEMORY = -(2**40) - 1  # odd and 64-bit, like every host seed, so both use one compiled kernel


class Dropout(NamedTuple):
    """Dropout arguments of a kernel."""

    seed: Any  # negative if the seed must be loaded from seed_in_memory
    seed_in_memory: Any
    threshold: Any
    keep_scale: Any


class RowHash(NamedTuple):
    multiplier: Any  # int32 [ROWS], odd
    xor: Any  # int32 [ROWS], even


def make_dropout_arguments(seed: Seed, dropout_p: float, device: torch.device) -> Dropout:
    is_in_memory = isinstance(seed, torch.Tensor | SymTensor)
    return Dropout(
        seed=_SEED_IS_IN_MEMORY if is_in_memory or seed is None else seed,
        seed_in_memory=seed if is_in_memory else make_null_tensor(torch.int64, device),
        threshold=rng.compute_threshold(dropout_p),
        keep_scale=rng.compute_keep_scale(dropout_p),
    )


@triton.jit
def load_seed(dropout: Dropout) -> tl.tensor:
    return tl.load(dropout.seed_in_memory, dropout.seed < 0, other=dropout.seed)


@triton.jit
def multiply_add_wrapping(value: tl.tensor, multiplier: tl.tensor, addend: tl.tensor) -> tl.tensor:
    return tl.add(tl.mul(value, multiplier, sanitize_overflow=False), addend, sanitize_overflow=False)


@triton.jit
def mix_index(indices: tl.tensor, offset: tl.tensor) -> tl.tensor:
    """Map indices [N] injectively to int32 values [N] that are 1 modulo 4."""
    state = multiply_add_wrapping(indices.to(tl.int32), INDEX_STEP, (4 * offset + 1).to(tl.int32))
    return state ^ ((state >> 15) & 0x1FFFC)


@triton.jit
def xorshift_halves(state: tl.tensor) -> tl.tensor:
    return state ^ (state.to(tl.uint64) >> 32).to(tl.int64)


@triton.jit
def hash_rows(seed: tl.tensor, batch_head_idx: tl.tensor, rows: tl.tensor, DIRECTION: tl.constexpr) -> RowHash:
    """Hash the row (query) indices [ROWS] of head batch_head_idx = batch_idx * num_heads + head_idx."""
    head_hash = (2 * batch_head_idx.to(tl.int64) + DIRECTION) * HEAD_MULTIPLIER + (seed >> 1)  # scalar, loop-invariant
    for _ in tl.static_range(2):
        head_hash = xorshift_halves(head_hash) * HEAD_MULTIPLIER
    head_hash = xorshift_halves(head_hash)
    return RowHash(
        multiplier=tl.mul(mix_index(rows, seed >> 31), head_hash.to(tl.int32) | 1, sanitize_overflow=False),
        xor=multiply_add_wrapping(rows.to(tl.int32), ROW_XOR_STEP, (head_hash >> 32).to(tl.int32) & -2),
    )


@triton.jit
def hash_columns(seed: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """Hash the column (key) indices [COLUMNS] to odd int32 values [COLUMNS]."""
    return tl.mul(mix_index(columns, seed >> 1), COLUMN_MULTIPLIER, sanitize_overflow=False)


@triton.jit
def compute_keep_mask(
    row_hash: RowHash, column_hash: tl.tensor, threshold: tl.tensor, TRANSPOSED: tl.constexpr = False
) -> tl.tensor:
    """Return the keep mask [ROWS, COLUMNS], or [COLUMNS, ROWS] if TRANSPOSED."""
    COLUMN_AXIS: tl.constexpr = 0 if TRANSPOSED else 1
    element_hash = tl.expand_dims(column_hash, 1 - COLUMN_AXIS) ^ tl.expand_dims(row_hash.xor, COLUMN_AXIS)
    return tl.mul(tl.expand_dims(row_hash.multiplier, COLUMN_AXIS), element_hash, sanitize_overflow=False) > threshold


@triton.jit
def compute_dropout_scales(dropout: Dropout, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """Return the factors [ROWS, COLUMNS] of the pointwise ops: keep_scale for a kept element, and otherwise 0."""
    seed = load_seed(dropout)
    row_hash = hash_rows(seed, tl.full([], 0, tl.int32), rows, 0)
    keep_mask = compute_keep_mask(row_hash, hash_columns(seed, columns), dropout.threshold)
    return tl.where(keep_mask, dropout.keep_scale, 0.0)
