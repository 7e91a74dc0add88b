// LayerNorm(residual + dropout(x)) and its gradients. Rows are processed one at a time, so later passes hit the cache.
#pragma once

#include <cmath>

#include "cpu/parallel.h"
#include "cpu/pointwise/vectors.h"

namespace vgkern::cpu {
namespace {

// Per-thread scratch rows [hidden_size].
class AddNormRows {
 public:
  AddNormRows(const AddNormProblem& problem, const DropoutScales& dropout)
      : problem_(problem),
        dropout_(dropout),
        hidden_size_(problem.hidden_size),
        storage_(kNumRows * round_up(hidden_size_, kLanes)) {
    if (!problem.weight) std::fill_n(get_scratch_row(kWeight), hidden_size_, 1.0f);
    weight_ = problem.weight ? read_floats(problem.weight, 0, hidden_size_, get_scratch_row(kWeight))
                             : get_scratch_row(kWeight);
    bias_ = problem.bias ? read_floats(problem.bias, 0, hidden_size_, get_scratch_row(kBias)) : get_scratch_row(kBias);
  }

  void forward(int64_t row) {
    const float rstd = center_row(row);
    const float *centered_row = get_scratch_row(kCenteredRow), *weight = weight_, *bias = bias_;
    write_floats(problem_.output, row * hidden_size_, hidden_size_, get_scratch_row(kBufferA), [&](float* output) {
      for_each_vector(hidden_size_, [=](int64_t offset, int lane_count) {
        const Floats x_hat = load(centered_row + offset) * rstd;
        store_partial(output + offset,
                      x_hat * load_partial(weight + offset, lane_count) + load_partial(bias + offset, lane_count),
                      lane_count);
      });
    });
  }

  // Writes the row's input gradients, and adds its grad_weight and grad_bias to partial_grad [2, hidden_size].
  void backward(int64_t row, float* partial_grad) {
    const float rstd = center_row(row);
    const float *centered_row = get_scratch_row(kCenteredRow), *weight = weight_;
    const float* grad_output =
        read_floats(problem_.output, row * hidden_size_, hidden_size_, get_scratch_row(kGradOutput));
    float *grad_weight = partial_grad, *grad_bias = partial_grad + hidden_size_;
    Floats sum{}, projection_sum{};
    for_each_vector(hidden_size_, [&](int64_t offset, int lane_count) {
      const Floats grad = load_partial(grad_output + offset, lane_count), x_hat = load(centered_row + offset) * rstd;
      store_partial(grad_weight + offset, load_partial(grad_weight + offset, lane_count) + grad * x_hat, lane_count);
      store_partial(grad_bias + offset, load_partial(grad_bias + offset, lane_count) + grad, lane_count);
      const Floats grad_x_hat = grad * load_partial(weight + offset, lane_count);
      sum += grad_x_hat;
      projection_sum += grad_x_hat * x_hat;
    });
    const float grad_mean = compute_mean(sum), projection = compute_mean(projection_sum) * rstd;
    const auto scales = dropout_.make_row_scales(row);
    const int64_t first = row * hidden_size_;
    write_floats(problem_.grad_residual, first, hidden_size_, get_scratch_row(kBufferA), [&](float* grad_residual) {
      write_floats(problem_.grad_x, first, hidden_size_, get_scratch_row(kBufferB), [&](float* grad_x) {
        for_each_vector(hidden_size_, [=](int64_t offset, int lane_count) {
          const Floats grad_x_hat =
              load_partial(grad_output + offset, lane_count) * load_partial(weight + offset, lane_count);
          const Floats grad = (grad_x_hat - grad_mean - load(centered_row + offset) * projection) * rstd;
          store_partial(grad_residual + offset, grad, lane_count);
          store_partial(grad_x + offset, grad * scales(offset), lane_count);
        });
      });
    });
  }

 private:
  enum ScratchRow { kWeight, kBias, kCenteredRow, kGradOutput, kBufferA, kBufferB, kNumRows };

  float* get_scratch_row(ScratchRow row) { return storage_.data() + row * round_up(hidden_size_, kLanes); }
  float compute_mean(Floats sums) const { return reduce_lane_sum<float>(sums) / float(hidden_size_); }

  // Stores the centered row of residual + dropout(x) in kCenteredRow, and returns its reciprocal standard deviation.
  float center_row(int64_t row) {
    const float* x = read_floats(problem_.x, row * hidden_size_, hidden_size_, get_scratch_row(kBufferA));
    const float* residual = read_floats(problem_.residual, row * hidden_size_, hidden_size_, get_scratch_row(kBufferB));
    float* centered_row = get_scratch_row(kCenteredRow);
    const auto scales = dropout_.make_row_scales(row);
    const float inv_hidden_size = 1 / float(hidden_size_);
    Floats scaled_sum{}, deviation_sum{}, square_sum{};
    for_each_vector(hidden_size_, [&](int64_t offset, int lane_count) {
      const Floats pre_norm =
          load_partial(residual + offset, lane_count) + load_partial(x + offset, lane_count) * scales(offset);
      store(centered_row + offset, pre_norm);
      scaled_sum += pre_norm * inv_hidden_size;  // an unscaled sum can overflow
    });
    const auto load_shifted = [&](int64_t offset, int lane_count, float shift) {
      const Floats difference = load(centered_row + offset) - shift;
      return lane_count == kLanes ? difference : get_lane_indices<int32_t>() < lane_count ? difference : Floats{};
    };
    // The rounding error of a large mean can exceed the standard deviation, so a second pass measures and removes it.
    const float mean = reduce_lane_sum<float>(scaled_sum);
    for_each_vector(hidden_size_, [&](int64_t offset, int lane_count) {
      const Floats difference = load_shifted(offset, lane_count, mean);
      store(centered_row + offset, difference);
      deviation_sum += difference;
    });
    const float mean_error = compute_mean(deviation_sum);
    for_each_vector(hidden_size_, [&](int64_t offset, int lane_count) {
      const Floats difference = load_shifted(offset, lane_count, mean_error);
      store(centered_row + offset, difference);
      square_sum += difference * difference;
    });
    return 1 / std::sqrt(compute_mean(square_sum) + problem_.eps);
  }

  const AddNormProblem& problem_;
  const DropoutScales& dropout_;
  const int64_t hidden_size_;
  std::vector<float> storage_;
  const float *weight_, *bias_;
};

// Depends only on the shape, so that the parameter gradients are summed in the same order for any thread count.
inline int64_t get_rows_per_partition(const AddNormProblem& problem) {
  return std::max(ceil_div(problem.num_rows, problem.max_partitions), ceil_div(kElementsPerTask, problem.hidden_size));
}

void add_norm_forward(const AddNormProblem& problem, int num_threads) {
  const DropoutScales dropout(problem.dropout);
  for_each_chunk(problem.num_rows, get_rows_per_partition(problem), num_threads, [&](Range row_range) {
    AddNormRows scratch(problem, dropout);
    for (int64_t row = row_range.first; row < row_range.end; ++row) scratch.forward(row);
  });
}

void add_norm_backward(const AddNormProblem& problem, int num_threads) {
  const DropoutScales dropout(problem.dropout);
  const int64_t rows_per_partition = get_rows_per_partition(problem), hidden_size = problem.hidden_size;
  float* partial_grads = problem.partial_grads.as<float>();
  for_each_chunk(problem.num_rows, rows_per_partition, num_threads, [&](Range row_range) {
    AddNormRows scratch(problem, dropout);
    float* partial_grad = partial_grads + row_range.first / rows_per_partition * 2 * hidden_size;
    std::fill_n(partial_grad, 2 * hidden_size, 0.0f);
    for (int64_t row = row_range.first; row < row_range.end; ++row) scratch.backward(row, partial_grad);
  });
  std::fill(partial_grads + ceil_div(problem.num_rows, rows_per_partition) * 2 * hidden_size,
            partial_grads + problem.max_partitions * 2 * hidden_size, 0.0f);
  // Pairwise summation has a smaller rounding error than a running sum.
  for (int64_t count = ceil_div(problem.num_rows, rows_per_partition); count > 1; count -= count / 2) {
    const float* upper_half = partial_grads + (count - count / 2) * 2 * hidden_size;
#pragma omp simd
    for (int64_t offset = 0; offset < count / 2 * 2 * hidden_size; ++offset)
      partial_grads[offset] += upper_half[offset];
  }
  for (const auto& [grad, sums] :
       {std::pair{&problem.grad_weight, partial_grads}, {&problem.grad_bias, partial_grads + hidden_size}}) {
    if (*grad)
      dispatch_float_dtype(*grad, [&, sums = sums](auto* data) { convert_elements(sums, 1, data, 1, hidden_size); });
  }
}

}  // namespace
}  // namespace vgkern::cpu
