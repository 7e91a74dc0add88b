// Software model of the AMX instructions, as Intel's manual defines them, to test csrc/cpu/amx.h on any processor.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>

namespace tile_model {

constexpr int kNumTiles = 8, kTileSize = 16;

struct State {
  bool is_configured = false;
  uint32_t tiles[kNumTiles][kTileSize][kTileSize];
};
inline thread_local State state;

// The processor faults on access to an unconfigured tile.
inline auto& get_tile(int index) {
  if (!state.is_configured) std::abort();
  return state.tiles[index];
}

inline void load_config(const void* layout) {
  uint8_t expected[64] = {1};
  for (int index = 0; index < kNumTiles; ++index)
    expected[16 + 2 * index] = 4 * kTileSize, expected[48 + index] = kTileSize;
  if (std::memcmp(layout, expected, sizeof expected) != 0) std::abort();
  state = {true, {}};
}

inline void load_tile(int index, const void* source, int64_t stride) {
  for (int row = 0; row < kTileSize; ++row)
    std::memcpy(get_tile(index)[row], static_cast<const char*>(source) + row * stride, 4 * kTileSize);
}

inline void store_tile(int index, void* destination, int64_t stride) {
  for (int row = 0; row < kTileSize; ++row)
    std::memcpy(static_cast<char*>(destination) + row * stride, get_tile(index)[row], 4 * kTileSize);
}

// Subnormal inputs are treated as zero.
__attribute__((always_inline, no_sanitize("address", "undefined"))) inline float decode_float(uint32_t bits) {
  if ((bits & 0x7f800000) == 0) bits &= 0x80000000;
  float value;
  __builtin_memcpy(&value, &bits, sizeof value);
  return value;
}

// Accesses only the tile registers, so the sanitizers are disabled for speed.
__attribute__((no_sanitize("address", "undefined"), optimize("O2"))) inline void multiply_tiles(int result_index,
                                                                                                int a_index,
                                                                                                int b_index) {
  auto &result = get_tile(result_index), &a = get_tile(a_index), &b = get_tile(b_index);
  for (int row = 0; row < kTileSize; ++row) {
    for (int column = 0; column < kTileSize; ++column) {
      float even_sum = 0, odd_sum = 0;
      for (int pair = 0; pair < kTileSize; ++pair) {
        even_sum += decode_float(a[row][pair] << 16) * decode_float(b[pair][column] << 16);
        odd_sum += decode_float(a[row][pair] & 0xffff0000) * decode_float(b[pair][column] & 0xffff0000);
      }
      const float sum = decode_float(result[row][column]) + (even_sum + odd_sum);
      __builtin_memcpy(&result[row][column], &sum, sizeof sum);
    }
  }
}

}  // namespace tile_model

#undef _tile_loadd
#undef _tile_stored
#undef _tile_zero
#undef _tile_dpbf16ps
#define _tile_loadconfig tile_model::load_config
#define _tile_release() (tile_model::state.is_configured = false)
#define _tile_loadd tile_model::load_tile
#define _tile_stored tile_model::store_tile
#define _tile_zero(index) std::memset(tile_model::get_tile(index), 0, sizeof tile_model::get_tile(index))
#define _tile_dpbf16ps tile_model::multiply_tiles
