// The valid (not padded) tokens of one sample.
#pragma once

#include <algorithm>
#include <vector>

#include "cpu/rows.h"

namespace vgkern::cpu {
namespace {

class ValidTokens {
 public:
  explicit ValidTokens(int64_t length) : positions_(length), bias_(length) {}

  void load_padding_mask(const TensorView& padding_mask, int64_t batch_idx) {
    count_ = 0;
    has_bias_ = false;
    for (int64_t position = 0; position < int64_t(positions_.size()); ++position) {
      const int64_t offset = batch_idx * padding_mask.strides[0] + position * padding_mask.strides[1];
      float bias = 0;
      if (padding_mask && padding_mask.dtype == Dtype::boolean) {
        bias = padding_mask.as<uint8_t>()[offset] ? -kInfinity : 0;
      } else if (padding_mask) {
        dispatch_float_dtype(padding_mask, [&](auto* data) { bias = convert_to_float(data[offset]); });
      }
      if (bias == -kInfinity) continue;
      has_bias_ |= bias != 0;
      bias_[count_] = bias;
      positions_[count_++] = position;
    }
  }

  int64_t count() const { return count_; }
  int64_t operator[](int64_t token) const { return positions_[token]; }
  bool has_bias() const { return has_bias_; }
  float get_bias(int64_t token) const { return bias_[token]; }

  int64_t count_before(int64_t position) const {
    return std::lower_bound(positions_.data(), positions_.data() + count_, position) - positions_.data();
  }

  // Returns the longest prefix of `range` whose positions are consecutive.
  Range get_first_run(Range range) const {
    int64_t end = range.first + 1;
    while (end < range.end && positions_[end] == positions_[end - 1] + 1) ++end;
    return {range.first, end};
  }

  bool has_mean_run_length(int64_t mean_length) const {
    int64_t num_runs = 0;
    for (int64_t first = 0; first < count_; first = get_first_run({first, count_}).end) ++num_runs;
    return num_runs <= 1 || num_runs * mean_length <= count_;
  }

  template <class Visit>
  void for_each_padded(const Visit& visit) const {
    if (count_ == int64_t(positions_.size())) return;
    for (int64_t position = 0, token = 0; position < int64_t(positions_.size()); ++position) {
      if (token < count_ && positions_[token] == position) {
        ++token;
      } else {
        visit(position);
      }
    }
  }

 private:
  std::vector<int64_t> positions_;
  std::vector<float> bias_;
  int64_t count_ = 0;
  bool has_bias_ = false;
};

}  // namespace
}  // namespace vgkern::cpu
