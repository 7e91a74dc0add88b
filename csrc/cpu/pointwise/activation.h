// Fused activation and dropout, forward and backward.
#pragma once

#include "cpu/parallel.h"
#include "cpu/pointwise/vectors.h"

namespace vgkern::cpu {
namespace {

// Returns the normal distribution function, so that GELU is x times the result, or in backward GELU's derivative.
// The tail probability is formula 26.2.17 of Abramowitz and Stegun, with an error below 7.5e-8.
VGKERN_INLINE Floats compute_gelu_factor(Floats x, bool is_backward) {
  const Floats density = 0.39894228f * fast_exp(-0.5f * x * x), t = 1 / (1 + 0.2316419f * (x < 0 ? -x : x));
  Floats series{};
  for (float coefficient : {1.330274429f, -1.821255978f, 1.781477937f, -0.356563782f, 0.319381530f})
    series = (series + coefficient) * t;
  const Floats cdf = x < 0 ? density * series : 1 - density * series;
  return is_backward ? cdf + x * density : cdf;
}

void activation_dropout(const ActivationProblem& problem, int num_threads) {
  const DropoutScales dropout(problem.dropout);
  const int64_t row_size = problem.dropout.row_size;
  const bool is_backward = bool(problem.grad_output);
  for_each_chunk(
      ceil_div(problem.numel, row_size), ceil_div(kElementsPerTask, row_size), num_threads, [&](Range row_range) {
        std::vector<float> buffers(3 * row_size);
        for (int64_t row = row_range.first; row < row_range.end; ++row) {
          const int64_t row_offset = row * row_size, element_count = std::min(row_size, problem.numel - row_offset);
          const float* values = read_floats(problem.values, row_offset, element_count, &buffers[0]);
          const float* operand =
              is_backward ? read_floats(problem.grad_output, row_offset, element_count, &buffers[row_size]) : values;
          const auto scales = dropout.make_row_scales(row);
          write_floats(problem.output, row_offset, element_count, &buffers[2 * row_size], [&](float* output) {
            for_each_vector(element_count, [=, activation = problem.activation](int64_t offset, int lane_count)
                                               __attribute__((always_inline)) {
                                                 const Floats x = load_partial(values + offset, lane_count);
                                                 Floats result = load_partial(operand + offset, lane_count);
                                                 if (activation == ActivationProblem::relu)
                                                   result = x <= 0 ? Floats{} : result;
                                                 if (activation == ActivationProblem::gelu)
                                                   result *= compute_gelu_factor(x, is_backward);
                                                 store_partial(output + offset, result * scales(offset), lane_count);
                                               });
          });
        }
      });
}

}  // namespace
}  // namespace vgkern::cpu
