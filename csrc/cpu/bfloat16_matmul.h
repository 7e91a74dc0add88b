// Matrix product on AVX-512 BF16 or AMX. Both instructions consume two elements of the depth dimension at once. The
// operands are rounded to bfloat16, as on a GPU, and packed with two adjacent depth elements per 32-bit word.
#pragma once

#include "cpu/amx.h"
#include "cpu/matmul.h"
#include "cpu/rows.h"

namespace vgkern::cpu {
namespace {

#ifdef __AVX512BF16__

constexpr bool kHasBFloat16 = true;

VGKERN_INLINE Floats pack_adjacent_pairs(Floats low, Floats high) {
  return bit_cast<Floats>(_mm512_cvtne2ps_pbh(high, low));
}

VGKERN_INLINE Floats pack_interleaved_pairs(Floats even, Floats odd) {
  const Ints lanes = get_lane_indices<int32_t>();
  const __m512i permutation = bit_cast<__m512i>(lanes | (lanes + kLanes) << 16);
  return bit_cast<Floats>(_mm512_permutexvar_epi16(permutation, bit_cast<__m512i>(pack_adjacent_pairs(even, odd))));
}

struct BFloat16Fma {
  static VGKERN_INLINE Floats add_product(Floats sum, float a, Floats b) {
    return _mm512_dpbf16_ps(sum, bit_cast<__m512bh>(Words{} + bit_cast<uint32_t>(a)), bit_cast<__m512bh>(b));
  }
};

#else

// Used only with the software model of AMX.
constexpr bool kHasBFloat16 = kHasAmx;

inline Floats pack_adjacent_pairs(Floats low, Floats high) {
  BFloat16 halves[2 * kLanes];
  for (int lane = 0; lane < kLanes; ++lane) {
    halves[lane] = convert_from_float<BFloat16>(low[lane]);
    halves[kLanes + lane] = convert_from_float<BFloat16>(high[lane]);
  }
  Floats packed_pairs;
  std::memcpy(&packed_pairs, halves, sizeof packed_pairs);
  return packed_pairs;
}

inline Floats pack_interleaved_pairs(Floats even, Floats odd) {
  constexpr auto kLaneSequence = std::make_integer_sequence<int, kLanes>();
  return pack_adjacent_pairs(interleave<0>(even, odd, kLaneSequence), interleave<kLanes / 2>(even, odd, kLaneSequence));
}

using BFloat16Fma = Float32Fma;  // never executed

#endif

// Packs source [num_rows, depth] into destination [num_rows, num_pairs], padding the depth with zeros.
inline void pack_column_pairs(const float* source, int64_t stride, int64_t num_rows, int64_t depth, int64_t num_pairs,
                              Matrix destination) {
  for (int64_t k = 0; k < 2 * num_pairs; k += 2 * kLanes) {
    const int low_lane_count = int(std::clamp<int64_t>(depth - k, 0, kLanes));
    const int high_lane_count = int(std::clamp<int64_t>(depth - k - kLanes, 0, kLanes));
    for (int64_t row = 0; row < num_rows; ++row) {
      const float* first = source + row * stride + std::min(k, depth);
      store(destination[row] + k / 2, pack_adjacent_pairs(load_first(first, low_lane_count),
                                                          load_first(first + low_lane_count, high_lane_count)));
    }
  }
}

// Packs source [depth, num_columns] into destination [num_pairs, num_columns], padding the depth with zeros.
inline void pack_row_pairs(const float* source, int64_t stride, int64_t depth, int64_t num_pairs, int64_t num_columns,
                           Matrix destination) {
  for (int64_t k = 0; k < 2 * num_pairs; k += 2) {
    for (int64_t column = 0; column < num_columns; column += kLanes) {
      const Floats even = k < depth ? load(source + k * stride + column) : Floats{};
      const Floats odd = k + 1 < depth ? load(source + (k + 1) * stride + column) : Floats{};
      store(destination[k / 2] + column, pack_interleaved_pairs(even, odd));
    }
  }
}

// Buffers for the packed operands. Each has the size of the larger operand, rounded up to full tiles.
struct Workspaces {
  float *a, *b, *a_transposed;
};

inline void multiply_bfloat16(Prefetcher& prefetcher, MatrixA a, Matrix b, ProductShape shape, Matrix result,
                              bool accumulate, Workspaces workspaces) {
  const int64_t num_pairs = round_up(ceil_div(shape.depth, 2), kHasAmx ? kTileSide : 1);
  const Matrix packed_a{workspaces.a, round_up(num_pairs, kLanes)};
  const Matrix packed_a_transposed{workspaces.a_transposed, round_up(shape.num_rows, kLanes)};
  const Matrix packed_b{workspaces.b, round_up(shape.num_columns, kScratchPadding)};
  const bool is_row_major = a.depth_stride == 1;
  if (is_row_major) {
    pack_column_pairs(a.data, a.row_stride, shape.num_rows, shape.depth, num_pairs, packed_a);
  } else {
    pack_row_pairs(a.data, a.depth_stride, shape.depth, num_pairs, shape.num_rows, packed_a_transposed);
  }
  pack_row_pairs(b.data, b.stride, shape.depth, num_pairs, shape.num_columns, packed_b);
  const ProductShape packed_shape{shape.num_rows, shape.num_columns, num_pairs};
  if constexpr (kHasAmx) {
    if (!is_row_major) {
      transpose(packed_a_transposed.data, packed_a_transposed.stride, num_pairs, shape.num_rows, packed_a.data,
                packed_a.stride);
    }
    // A tile also accumulates into the result rows after shape.num_rows, so zero operands must keep those rows
    // unchanged.
    std::fill(packed_a[shape.num_rows], packed_a[round_up(shape.num_rows, kTileSide)], 0.0f);
    multiply_tiles(prefetcher, packed_a, packed_b, packed_shape, result, accumulate);
  } else {
    matmul<BFloat16Fma>(prefetcher,
                        is_row_major ? make_operand(packed_a) : make_transposed_operand(packed_a_transposed), packed_b,
                        packed_shape, result, accumulate);
  }
}

}  // namespace
}  // namespace vgkern::cpu
