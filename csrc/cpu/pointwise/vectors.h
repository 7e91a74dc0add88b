// Helpers of the pointwise kernels: vectorized access to contiguous tensors, and per-row dropout scales.
#pragma once

#include <vector>

#include "cpu/rows.h"
#include "math/random.h"
#include "pointwise_problem.h"

namespace vgkern::cpu {
namespace {

constexpr int64_t kElementsPerTask = 16384;  // amortizes the cost of starting a thread

// Calls visit(offset, lane_count) for each vector of `count` elements. Only the last vector can be partial.
template <class Visit>
VGKERN_INLINE void for_each_vector(int64_t count, const Visit& visit) {
  int64_t first = 0;
  for (; first + kLanes <= count; first += kLanes) visit(first, kLanes);
  if (first < count) visit(first, int(count - first));
}

// Returns `count` elements as float32: in place for a float32 tensor, and otherwise converted into `buffer`.
inline const float* read_floats(const TensorView& view, int64_t first, int64_t count, float* buffer) {
  if (view.dtype == Dtype::float32) return view.as<float>() + first;
  dispatch_float_dtype(view, [&](auto* data) { convert_elements(data + first, 1, buffer, 1, count); });
  return buffer;
}

// Calls fill(floats), and stores those `count` elements in the tensor.
template <class Fill>
VGKERN_INLINE void write_floats(const TensorView& view, int64_t first, int64_t count, float* buffer, const Fill& fill) {
  fill(view.dtype == Dtype::float32 ? view.as<float>() + first : buffer);
  if (view.dtype != Dtype::float32)
    dispatch_float_dtype(view, [&](auto* data) { convert_elements(buffer, 1, data + first, 1, count); });
}

class DropoutScales {
 public:
  explicit DropoutScales(const RowDropout& dropout)
      : seed_(dropout.seed ? *dropout.seed.as<int64_t>() : 0),
        // A product of odd numbers is never INT32_MIN, so that threshold keeps every element.
        threshold_(dropout.seed ? dropout.dropout_threshold : INT32_MIN),
        keep_scale_(dropout.keep_scale),
        column_hashes_(round_up(dropout.row_size, kLanes)) {
    for (size_t column = 0; column < column_hashes_.size(); ++column)
      column_hashes_[column] = hash_column(seed_, column);
  }

  // Returns a function from a column index to the vector of scales that starts there: 0 or keep_scale.
  VGKERN_INLINE auto make_row_scales(int64_t row) const {
    return [multiplier = row_hasher_.compute_multiplier(row), row_xor = row_hasher_.compute_xor(row),
            hashes = column_hashes_.data(), threshold = threshold_, scales = splat(keep_scale_)](int64_t column) {
      return bit_cast<Ints>((load(hashes + column) ^ row_xor) * multiplier) > threshold ? scales : Floats{};
    };
  }

 private:
  const int64_t seed_;
  const RowHasher row_hasher_{seed_, 0, 0};
  const int32_t threshold_;
  const float keep_scale_;
  std::vector<uint32_t> column_hashes_;
};

VGKERN_INLINE Floats load_partial(const float* source, int lane_count) {
  return lane_count == kLanes ? load(source) : load_first(source, lane_count);
}

VGKERN_INLINE void store_partial(float* destination, Floats vector, int lane_count) {
  lane_count == kLanes ? store(destination, vector) : store_first(destination, vector, lane_count);
}

}  // namespace
}  // namespace vgkern::cpu
