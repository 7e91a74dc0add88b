// Matrix product with very few columns, for which matmul.h would leave most lanes unused. The lanes run along the depth
// dimension and are reduced at the end.
#pragma once

#include "cpu/matmul.h"

namespace vgkern::cpu {
namespace {

constexpr int kMaxSmallSeqlenQ = kLanes / 2;

// Returns a vector whose lane i is the sum of vectors[i]. All sums use the same order.
template <int kHalf = kLanes / 2>
VGKERN_INLINE Floats reduce_each_vector(Floats (&vectors)[kLanes]) {
  constexpr auto kLaneSequence = std::make_integer_sequence<int, kLanes>();
#pragma GCC unroll 8
  for (int i = 0; i < kHalf; ++i) {
    vectors[i] = interleave<0>(vectors[i], vectors[i + kHalf], kLaneSequence) +
                 interleave<kLanes / 2>(vectors[i], vectors[i + kHalf], kLaneSequence);
  }
  if constexpr (kHalf > 1) return reduce_each_vector<kHalf / 2>(vectors);
  return vectors[0];
}

// Computes result[i][j] = dot(a[i], b[j]) for i < shape.num_rows and j < shape.num_columns, and leaves other columns
// undefined. The depth must be zero-padded to a multiple of kLanes, and `b` must have kMaxSmallSeqlenQ rows.
template <int kColumns = kMaxSmallSeqlenQ>
void compute_dot_products(Prefetcher& prefetcher, Matrix a, Matrix b, ProductShape shape, Matrix result) {
  if constexpr (kColumns > 1) {
    if (shape.num_columns <= kColumns / 2) return compute_dot_products<kColumns / 2>(prefetcher, a, b, shape, result);
  }
  constexpr int kRows = kLanes / kColumns;
  for (int64_t first = 0, prefetched_row_count = 0; first < shape.num_rows; first += kRows) {
    for (; prefetched_row_count < first + kRows; prefetched_row_count += kTileRows) prefetcher.advance();
    // The loops over the accumulators are unrolled to keep them in registers.
    Floats accumulators[kLanes];
#pragma GCC unroll 16
    for (int index = 0; index < kLanes; ++index) accumulators[index] = Floats{};
    for (int64_t k = 0; k < shape.depth; k += kLanes) {
#pragma GCC unroll 16
      for (int row = 0; row < kRows; ++row) {
        const Floats a_vector = load(a[std::min(first + row, shape.num_rows - 1)] + k);
#pragma GCC unroll 8
        for (int column = 0; column < kColumns; ++column)
          accumulators[row * kColumns + column] += a_vector * load(b[column] + k);
      }
    }
    float sums[kLanes];
    store(sums, reduce_each_vector(accumulators));
#pragma GCC unroll 16
    for (int row = 0; row < kRows; ++row)
      std::memcpy(result[first + row], sums + row * kColumns, kColumns * sizeof(float));
  }
}

}  // namespace
}  // namespace vgkern::cpu
