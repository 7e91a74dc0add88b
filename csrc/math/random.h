// Dropout's random numbers, as vgkern/ops/seeds.py and vgkern/ops/dropout/rng.py specify them.
#pragma once

#include <cstdint>

namespace vgkern {

// Returns the first 64 bits of torch's CUDA generator at `seed` and `offset`, which is a multiple of 4: one block of
// Philox-4x32-10 (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3", 2011).
inline uint64_t compute_philox_bits(uint64_t seed, uint64_t offset) {
  uint32_t key_low = uint32_t(seed), key_high = uint32_t(seed >> 32);
  uint32_t a = uint32_t(offset / 4), b = uint32_t(offset / 4 >> 32), c = 0, d = 0;
  for (int round = 0; round < 10; ++round) {
    const uint64_t product_a = uint64_t(0xD2511F53) * a, product_c = uint64_t(0xCD9E8D57) * c;
    a = uint32_t(product_c >> 32) ^ b ^ key_low;
    b = uint32_t(product_c);
    c = uint32_t(product_a >> 32) ^ d ^ key_high;
    d = uint32_t(product_a);
    key_low += 0x9E3779B9;
    key_high += 0xBB67AE85;
  }
  return uint64_t(a) << 32 | b;
}

// Maps `index` injectively to a value that is 1 modulo 4, selected by `offset`.
inline uint32_t mix_index(int64_t index, uint32_t offset) {
  const uint32_t state = uint32_t(index) * 0x61C88644u + (4 * offset + 1);
  return state ^ (state >> 15 & ~3u);
}

inline uint32_t hash_column(int64_t seed, int64_t column) {
  return mix_index(column, uint32_t(seed >> 1)) * 0x2C1B3C6Du;
}

// The two words of each row of one head. An element is kept if
// int32(multiplier * (column_hash ^ xor)) > threshold.
class RowHasher {
 public:
  RowHasher(int64_t seed, int direction, int64_t batch_head_idx) : offset_(uint32_t(seed >> 31)) {
    constexpr uint64_t kMultiplier = 0x2545F4914F6CDD1D;
    uint64_t state = uint64_t(2 * batch_head_idx + direction) * kMultiplier + uint64_t(seed >> 1);
    for (int round = 0; round < 2; ++round) state = (state ^ state >> 32) * kMultiplier;
    head_multiplier_ = uint32_t(state ^ state >> 32) | 1;
    head_xor_ = uint32_t(state >> 32) & ~1u;
  }

  uint32_t compute_multiplier(int64_t row) const { return mix_index(row, offset_) * head_multiplier_; }
  uint32_t compute_xor(int64_t row) const { return uint32_t(row) * 0x6A09E666u + head_xor_; }

 private:
  uint32_t offset_, head_multiplier_, head_xor_;
};

}  // namespace vgkern
