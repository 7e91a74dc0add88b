// Matrix product on Intel AMX. A tile is 16 x 16 words: float32 accumulators or bfloat16 pairs.
#pragma once

#include "cpu/matmul.h"

#ifdef VGKERN_TILE_MODEL
#include VGKERN_TILE_MODEL  // software model of the instructions, for the tests
#endif

namespace vgkern::cpu {
namespace {

constexpr int kTileSide = 16;

#if defined(__AMX_BF16__) || defined(VGKERN_TILE_MODEL)

constexpr bool kHasAmx = true;

// Configures all eight tiles at full size for a scope. Other libraries on the thread load their own configuration.
class TileConfigGuard {
 public:
  TileConfigGuard() {
    struct alignas(64) {
      uint8_t palette = 1, first_row = 0, reserved[14] = {};
      uint16_t row_bytes[16] = {};
      uint8_t row_counts[16] = {};
    } layout;
    std::fill_n(layout.row_bytes, 8, kTileSide * sizeof(float));
    std::fill_n(layout.row_counts, 8, kTileSide);
    // GCC's tile intrinsics do not declare their memory accesses.
    asm volatile("" : : "r"(&layout) : "memory");
    _tile_loadconfig(&layout);
    asm volatile("" : : "r"(&layout) : "memory");
  }
  TileConfigGuard(const TileConfigGuard&) = delete;
  ~TileConfigGuard() { _tile_release(); }
};

// Computes up to 2 x 2 result tiles, so that each loaded tile is used in two products. Tiles 0 to 3 are accumulators,
// 4 and 5 hold `a`, and 6 and 7 hold `b`. The instructions require literal tile numbers.
template <bool kTwoRowTiles, bool kTwoColumnTiles>
void multiply_tile_block(Matrix a, Matrix b, int64_t num_pairs, Matrix result, bool accumulate) {
  const int64_t a_stride_bytes = a.stride * 4, b_stride_bytes = b.stride * 4, result_stride_bytes = result.stride * 4;
  float *upper_result = result[0], *lower_result = result[kTwoRowTiles ? kTileSide : 0];
  asm volatile("" ::: "memory");
  if (accumulate) {
    _tile_loadd(0, upper_result, result_stride_bytes);
    if (kTwoColumnTiles) _tile_loadd(1, upper_result + kTileSide, result_stride_bytes);
    if (kTwoRowTiles) _tile_loadd(2, lower_result, result_stride_bytes);
    if (kTwoRowTiles && kTwoColumnTiles) _tile_loadd(3, lower_result + kTileSide, result_stride_bytes);
  } else {
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
  }
  for (int64_t pair = 0; pair < num_pairs; pair += kTileSide) {
    _tile_loadd(4, a[0] + pair, a_stride_bytes);
    _tile_loadd(6, b[pair], b_stride_bytes);
    _tile_dpbf16ps(0, 4, 6);
    if (kTwoColumnTiles) {
      _tile_loadd(7, b[pair] + kTileSide, b_stride_bytes);
      _tile_dpbf16ps(1, 4, 7);
    }
    if (kTwoRowTiles) {
      _tile_loadd(5, a[kTileSide] + pair, a_stride_bytes);
      _tile_dpbf16ps(2, 5, 6);
      if (kTwoColumnTiles) _tile_dpbf16ps(3, 5, 7);
    }
  }
  _tile_stored(0, upper_result, result_stride_bytes);
  if (kTwoColumnTiles) _tile_stored(1, upper_result + kTileSide, result_stride_bytes);
  if (kTwoRowTiles) _tile_stored(2, lower_result, result_stride_bytes);
  if (kTwoRowTiles && kTwoColumnTiles) _tile_stored(3, lower_result + kTileSide, result_stride_bytes);
  asm volatile("" ::: "memory");
}

// `a` and `b` hold bfloat16 pairs, and shape.depth counts pairs. All three matrices are padded to full tiles.
inline void multiply_tiles(Prefetcher& prefetcher, Matrix a, Matrix b, ProductShape shape, Matrix result,
                           bool accumulate) {
  for (int64_t row = 0; row < shape.num_rows; row += 2 * kTileSide) {
    for (int64_t column = 0; column < shape.num_columns; column += 2 * kTileSide) {
      const bool has_two_row_tiles = shape.num_rows - row > kTileSide,
                 has_two_column_tiles = shape.num_columns - column > kTileSide;
      const auto multiply_block =
          has_two_row_tiles
              ? (has_two_column_tiles ? multiply_tile_block<true, true> : multiply_tile_block<true, false>)
              : (has_two_column_tiles ? multiply_tile_block<false, true> : multiply_tile_block<false, false>);
      multiply_block(a.get_submatrix(row), b.get_submatrix(0, column), shape.depth, result.get_submatrix(row, column),
                     accumulate);
      // The prefetch rate is per tile of matmul.h, and one block covers about three of those.
      for (int step = 0; step < 3; ++step) prefetcher.advance();
    }
  }
}

#else

constexpr bool kHasAmx = false;

struct TileConfigGuard {};
inline void multiply_tiles(Prefetcher&, Matrix, Matrix, ProductShape, Matrix, bool) {}

#endif

// Scratch matrices are padded to a multiple of this in both dimensions.
constexpr int kScratchPadding = kHasAmx ? kTileSide : kLanes;

}  // namespace
}  // namespace vgkern::cpu
