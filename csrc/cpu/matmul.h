// Register-tiled matrix product, from which attention's products are built.
#pragma once

#include <algorithm>

#include "cpu/prefetch.h"
#include "cpu/simd.h"

namespace vgkern::cpu {
namespace {

// Row-major matrix whose rows are padded to a multiple of kLanes.
struct Matrix {
  float* data;
  int64_t stride;

  float* operator[](int64_t row) const { return data + row * stride; }
  Matrix get_submatrix(int64_t row, int64_t column = 0) const { return {data + row * stride + column, stride}; }
};

// The A operand is read one element at a time, so transposing it only swaps the strides.
struct MatrixA {
  const float* data;
  int64_t row_stride, depth_stride;
};

inline MatrixA make_operand(Matrix matrix) { return {matrix.data, matrix.stride, 1}; }
inline MatrixA make_transposed_operand(Matrix matrix) { return {matrix.data, 1, matrix.stride}; }

struct Float32Fma {
  static VGKERN_INLINE Floats add_product(Floats sum, float a, Floats b) { return sum + a * b; }
};

// The accumulators occupy three quarters of the registers, and the operands the rest.
constexpr int kTileRows = 6, kTileVectors = kRegisterCount / 8;

template <class Fma, int kRows, int kVectors>
VGKERN_INLINE void multiply_tile(MatrixA a, Matrix b, int64_t depth, Matrix result, bool accumulate) {
  Floats accumulators[kRows][kVectors] = {};
  for (int64_t k = 0; k < depth; ++k) {
    Floats b_vectors[kVectors];
#pragma GCC unroll 8
    for (int vector = 0; vector < kVectors; ++vector) b_vectors[vector] = load(b[k] + vector * kLanes);
#pragma GCC unroll 8
    for (int row = 0; row < kRows; ++row) {
      const float a_element = a.data[row * a.row_stride + k * a.depth_stride];
#pragma GCC unroll 8
      for (int vector = 0; vector < kVectors; ++vector)
        accumulators[row][vector] = Fma::add_product(accumulators[row][vector], a_element, b_vectors[vector]);
    }
  }
#pragma GCC unroll 8
  for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 8
    for (int vector = 0; vector < kVectors; ++vector) {
      float* destination = result[row] + vector * kLanes;
      store(destination, accumulate ? load(destination) + accumulators[row][vector] : accumulators[row][vector]);
    }
  }
}

// Processes full tiles, then passes the remainder to the next smaller instantiation. Inlining would spill the strides.
template <class Fma, int kRows, int kVectors>
__attribute__((noinline)) void multiply_rows(Prefetcher& prefetcher, MatrixA a, Matrix b, int64_t num_rows,
                                             int64_t depth, Matrix result, bool accumulate) {
  for (; num_rows >= kRows; num_rows -= kRows) {
    prefetcher.advance();
    multiply_tile<Fma, kRows, kVectors>(a, b, depth, result, accumulate);
    a.data += kRows * a.row_stride;
    result = result.get_submatrix(kRows);
  }
  if constexpr (kRows > 1) {
    if (num_rows > 0) multiply_rows<Fma, kRows - 1, kVectors>(prefetcher, a, b, num_rows, depth, result, accumulate);
  }
}

struct ProductShape {
  int64_t num_rows, num_columns, depth;
};

inline int64_t count_tiles(ProductShape shape) {
  return ceil_div(shape.num_rows, kTileRows) * ceil_div(shape.num_columns, kTileVectors * kLanes);
}

// Computes result = a [num_rows, depth] x b [depth, num_columns], or adds the product if `accumulate`.
// Advances the prefetcher once per tile.
template <class Fma = Float32Fma, int kVectors = kTileVectors>
void matmul(Prefetcher& prefetcher, MatrixA a, Matrix b, ProductShape shape, Matrix result, bool accumulate = false) {
  for (; shape.num_columns > (kVectors - 1) * kLanes; shape.num_columns -= kVectors * kLanes) {
    multiply_rows<Fma, kTileRows, kVectors>(prefetcher, a, b, shape.num_rows, shape.depth, result, accumulate);
    b = b.get_submatrix(0, kVectors * kLanes);
    result = result.get_submatrix(0, kVectors * kLanes);
  }
  if constexpr (kVectors > 1) {
    if (shape.num_columns > 0) matmul<Fma, kVectors - 1>(prefetcher, a, b, shape, result, accumulate);
  }
}

}  // namespace
}  // namespace vgkern::cpu
