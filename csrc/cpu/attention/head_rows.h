// Reads and writes the rows of one head of a [batch_size, num_heads, seqlen, dim] tensor, in any dtype and layout.
#pragma once

#include <vector>

#include "attention_problem.h"
#include "cpu/attention/tokens.h"
#include "cpu/matmul.h"

namespace vgkern::cpu {
namespace {

class HeadRows {
 public:
  explicit HeadRows(const AttentionProblem& problem)
      : num_heads_(problem.num_heads), zeros_(std::max(problem.head_dim, problem.head_dim_v)) {}

  // Reads the tokens in `range` into destination [range.size(), dim], zero-padding each row to a multiple of kLanes.
  void read_rows(const TensorView& view, const ValidTokens& tokens, Range range, int64_t dim, Matrix destination,
                 float scale = 1) const {
    if (range.size() == 0) return;
    dispatch_float_dtype(view, [&](auto* data) {
      data += get_offset(view, 0);
      for (int64_t row = 0; row < range.size();) {
        const auto* source = data + tokens[range.first + row] * view.strides[2];
        if (is_token_contiguous(view, tokens, {range.first + row, range.end})) {
          read_transposed(source, view.strides[3], scale, destination[row], destination.stride, dim);
          row += kLanes;
          continue;
        }
        if (dim % kLanes != 0) store(destination[row] + dim / kLanes * kLanes, Floats{});
        convert_elements(source, view.strides[3], destination[row++], 1, dim, scale);
      }
    });
  }

  // Writes source [range.size(), dim] to the tokens in `range`, scaling each row by get_scale(row).
  template <class GetScale>
  void write_rows(const TensorView& view, const ValidTokens& tokens, Range range, int64_t dim, Matrix source,
                  const GetScale& get_scale) const {
    dispatch_float_dtype(view, [&](auto* data) {
      for (int64_t row = 0; row < range.size();) {
        auto* destination = data + get_offset(view, tokens[range.first + row]);
        if (!is_token_contiguous(view, tokens, {range.first + row, range.end})) {
          convert_elements(source[row], 1, destination, view.strides[3], dim, get_scale(row));
          ++row;
          continue;
        }
        Floats scales;
        for (int lane = 0; lane < kLanes; ++lane) scales[lane] = get_scale(row + lane);
        write_transposed(source[row], source.stride, scales, destination, view.strides[3], dim);
        row += kLanes;
      }
    });
  }

  void zero_padded_rows(const TensorView& view, const ValidTokens& tokens, int64_t dim) const {
    dispatch_float_dtype(view, [&](auto* data) {
      const auto zero_row = [&](int64_t position) {
        convert_elements(zeros_.data(), 1, data + get_offset(view, position), view.strides[3], dim);
      };
      tokens.for_each_padded(zero_row);
    });
  }

  // Returns the element of a query in a float32 [batch_size, num_heads, seqlen_q] tensor.
  float& get_query_element(const TensorView& view, int64_t position) const {
    return view.as<float>()[get_offset(view, position)];
  }

 protected:
  struct HeadIndex {
    int64_t batch_idx, head_idx;
  };

  HeadIndex unflatten_head_index(int64_t index) const { return {index / num_heads_, index % num_heads_}; }
  static int64_t get_head_offset(const TensorView& view, HeadIndex head_index) {
    return head_index.batch_idx * view.strides[0] + head_index.head_idx * view.strides[1];
  }

  int64_t get_offset(const TensorView& view, int64_t position) const {
    return get_head_offset(view, head_index_) + position * view.strides[2];
  }

  HeadIndex head_index_{-1, -1};

 private:
  // Returns whether the first kLanes tokens of `range` are adjacent in memory, as in the output of a convolution.
  static bool is_token_contiguous(const TensorView& view, const ValidTokens& tokens, Range range) {
    return view.strides[2] == 1 && range.size() >= kLanes &&
           tokens[range.first + kLanes - 1] - tokens[range.first] == kLanes - 1;
  }

  const int64_t num_heads_;
  const std::vector<float> zeros_;
};

}  // namespace
}  // namespace vgkern::cpu
