"""Matrix products of tiles, in the precision that CONFIG.precision names.

- "native": one product in the inputs' dtype. For float32 that is TF32.
- "tf32x3": float32 accuracy from three TF32 products.
- "fp16x3": float32 accuracy from three float16 products, which run at twice the rate of TF32. A tile is scaled by a
  power of two and split into a high and a low term. An element keeps 22 bits, down to 2^-39 of the tile's largest.
  The forward program detects inputs for which that limit matters, and then both passes use "tf32x3".
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

_MAX_EXPONENT = tl.constexpr(14)  # of a scaled tile; float16 overflows at 2^16


class Operand(NamedTuple):
    """A tile equal to (high + low) * scale. Only "fp16x3" uses low and scale."""

    high: Any
    low: Any
    scale: Any


@triton.jit
def compute_max_abs(tile: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """Return the largest magnitude in `tile`, or NaN if it has one. Precisions other than "fp16x3" get 1."""
    if CONFIG.precision == "fp16x3":
        return tl.max(tile.to(tl.int32, bitcast=True) & 0x7FFFFFFF).to(tl.float32, bitcast=True)
    else:
        return tl.full([], 1.0, tl.float32)


@triton.jit
def make_operand(tile: tl.tensor, max_abs: tl.tensor, CONFIG: tl.constexpr) -> Operand:
    """Convert `tile`, whose magnitudes are at most the float32 scalar `max_abs`."""
    if CONFIG.precision == "fp16x3":
        exponent = tl.maximum((max_abs.to(tl.int32, bitcast=True) >> 23 & 255) - _MAX_EXPONENT, 1)  # biased
        scaled_tile = tile * ((254 - exponent) << 23).to(tl.float32, bitcast=True)
        high = scaled_tile.to(tl.float16)
        low = (scaled_tile - high.to(tl.float32)).to(tl.float16)
        return Operand(high, low, (exponent << 23).to(tl.float32, bitcast=True))
    else:
        return Operand(tile, tile, tl.full([], 1.0, tl.float32))


@triton.jit
def convert_to_operand(tile: tl.tensor, CONFIG: tl.constexpr) -> Operand:
    """Convert `tile` [M, N] with the scale of its largest magnitude."""
    return make_operand(tile, compute_max_abs(tile, CONFIG), CONFIG)


@triton.jit
def make_weights_operand(p: tl.tensor, CONFIG: tl.constexpr) -> Operand:
    """Convert a tile `p` of softmax weights, which are at most 1."""
    return make_operand(p, tl.full([], 1.0, tl.float32), CONFIG)


@triton.jit
def transpose_operand(operand: Operand) -> Operand:
    return Operand(tl.trans(operand.high), tl.trans(operand.low), operand.scale)


@triton.jit
def split_tf32(operand: Operand) -> Operand:
    """Split operand.high [M, N] into its value rounded to TF32 and the remainder."""
    high = ((operand.high.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
    return Operand(high, operand.high - high, operand.scale)


@triton.jit
def multiply_split_operands(a: Operand, b: Operand, SWAP_TERMS: tl.constexpr) -> tl.tensor:
    """Return a [M, K] times b [K, N] without their scales. The small terms come first, which rounds less."""
    if SWAP_TERMS:
        product = tl.dot(a.high, b.low, input_precision="tf32")
        product = tl.dot(a.low, b.high, product, input_precision="tf32")
    else:
        product = tl.dot(a.low, b.high, input_precision="tf32")
        product = tl.dot(a.high, b.low, product, input_precision="tf32")
    return tl.dot(a.high, b.high, product, input_precision="tf32")


@triton.jit
def multiply_rows(per_query: Operand, per_key: Operand, CONFIG: tl.constexpr, KEY_AXIS: tl.constexpr) -> tl.tensor:
    """Return the dot products of the rows of per_query [BLOCK_M, D] and per_key [BLOCK_N, D], without their scales.

    The result is [BLOCK_N, BLOCK_M] if KEY_AXIS is 0, and otherwise [BLOCK_M, BLOCK_N]. Both have the same bits,
    which the backward pass requires in order to subtract the forward pass's row_max.
    """
    if CONFIG.precision == "tf32x3":
        per_query, per_key = split_tf32(per_query), split_tf32(per_key)
    if KEY_AXIS == 0:
        a, b = per_key, transpose_operand(per_query)
    else:
        a, b = per_query, transpose_operand(per_key)
    if CONFIG.precision == "native":
        return tl.dot(a.high, b.high, input_precision="tf32")
    else:
        return multiply_split_operands(a, b, KEY_AXIS == 0)


@triton.jit
def multiply_unscaled(a: Operand, b: Operand, CONFIG: tl.constexpr, acc: tl.tensor = None) -> tl.tensor:
    """Return a [M, K] times b [K, N] without their scales. The precisions that have no scales also add acc [M, N]."""
    if CONFIG.precision == "fp16x3":
        return multiply_split_operands(a, b, False)
    else:
        return tl.dot(a.high, b.high, acc, input_precision="tf32x3" if CONFIG.precision == "tf32x3" else "tf32")


@triton.jit
def multiply_add(a: Operand, b: Operand, acc: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """Return acc [M, N] plus a [M, K] times b [K, N]."""
    if CONFIG.precision == "fp16x3":
        # Each tile has its own scale. Tensor cores also truncate when they accumulate, which would bias a long sum.
        return tl.fma(multiply_unscaled(a, b, CONFIG), a.scale * b.scale, acc)
    else:
        return multiply_unscaled(a, b, CONFIG, acc)
