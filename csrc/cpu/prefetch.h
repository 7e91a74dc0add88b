// Prefetches the next head's rows during the current head's matrix products.
// The rows are short and have a large stride, so the hardware prefetcher misses them, and the cache misses would take
// as long as the products.
#pragma once

#include "tensor_view.h"

namespace vgkern::cpu {
namespace {

class Prefetcher {
 public:
  void clear() { num_regions_ = current_region_ = num_lines_ = line_budget_ = 0; }

  void add_region(const char* first_row, int64_t row_stride, int64_t num_rows, int64_t row_bytes) {
    if (num_rows == 0 || num_regions_ == kMaxRegions) return;
    regions_[num_regions_++] = {first_row, row_stride, num_rows, row_bytes};
    num_lines_ += num_rows * ceil_div(row_bytes, kCacheLineBytes);
  }

  // Distributes the added regions over `num_steps` calls of advance().
  void set_step_count(int64_t num_steps) { lines_per_step_ = ceil_div(num_lines_, num_steps + 1); }

  VGKERN_INLINE void advance() {
    for (line_budget_ += lines_per_step_; line_budget_ > 0 && current_region_ < num_regions_;) {
      Region& region = regions_[current_region_];
      for (int64_t byte_offset = 0; byte_offset < region.row_bytes; byte_offset += kCacheLineBytes, --line_budget_)
        __builtin_prefetch(region.row + byte_offset, 0, 2);
      region.row += region.row_stride;
      current_region_ += --region.num_rows == 0;
    }
  }

 private:
  static constexpr int64_t kCacheLineBytes = 64, kMaxRegions = 8;

  struct Region {
    const char* row;
    int64_t row_stride, num_rows, row_bytes;
  };

  Region regions_[kMaxRegions];
  int64_t num_regions_ = 0, current_region_ = 0, num_lines_ = 0, lines_per_step_ = 0, line_budget_ = 0;
};

}  // namespace
}  // namespace vgkern::cpu
