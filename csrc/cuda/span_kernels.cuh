// Span ops on a GPU: one thread per pair of spans.
#pragma once

#include "cuda/block.cuh"
#include "span_problem.h"

namespace vgkern::cuda {

__device__ inline bool is_valid(const SpanProblem& problem, const SpanProblem::Offsets& offsets) {
  return !problem.valid || problem.valid.as<uint8_t>()[offsets.valid];
}

template <class Scalar>
__device__ SpanPair<Scalar, Scalar> load_pair(const SpanProblem& problem, const SpanProblem::Offsets& offsets) {
  const Scalar* first = problem.first.as<Scalar>() + offsets.first;
  const Scalar* second = problem.second.as<Scalar>() + offsets.second;
  return {{first[0], first[problem.first.strides[problem.num_dims]]},
          {second[0], second[problem.second.strides[problem.num_dims]]},
          problem.formula.to<Scalar>()};
}

template <class Scalar>
__global__ void span_forward_kernel(const SpanProblem problem) {
  PartialSum partial_sum{};
  for (int64_t pair = get_global_thread_index(), num_pairs = problem.count_pairs(); pair < num_pairs;
       pair += get_grid_thread_count()) {
    const auto offsets = problem.compute_offsets(pair);
    const bool is_valid_pair = is_valid(problem, offsets);
    const Scalar value = is_valid_pair ? load_pair<Scalar>(problem, offsets).compute_value() : 0;
    if (problem.reduction.mode == Reduction::none) {
      problem.reduction.result.as<Scalar>()[pair] = value;
    } else {
      partial_sum.add({value, double(is_valid_pair)});
    }
  }
  reduce_block_sums<Scalar>(problem.reduction, partial_sum);
}

template <class Scalar>
__global__ void span_backward_kernel(const SpanProblem problem) {
  // The gradient tensors are new allocations, so each span is aligned and needs a single store.
  struct alignas(2 * sizeof(Scalar)) AlignedSpan {
    Span<Scalar> span;
  };
  const Scalar grad_scale = problem.reduction.get_grad_scale<Scalar>(problem.count_pairs());
  for (int64_t pair = get_global_thread_index(), num_pairs = problem.count_pairs(); pair < num_pairs;
       pair += get_grid_thread_count()) {
    const auto offsets = problem.compute_offsets(pair);
    AlignedSpan grad_first{}, grad_second{};
    if (is_valid(problem, offsets)) {
      const auto spans = load_pair<Scalar>(problem, offsets);
      const Scalar grad_output = grad_scale * problem.reduction.result.as<Scalar>()[offsets.result];
      if (problem.grad_first) grad_first.span = spans.compute_grad_first(grad_output);
      if (problem.grad_second) grad_second.span = spans.compute_grad_second(grad_output);
    }
    if (problem.grad_first) problem.grad_first.as<AlignedSpan>()[pair] = grad_first;
    if (problem.grad_second) problem.grad_second.as<AlignedSpan>()[pair] = grad_second;
  }
}

}  // namespace vgkern::cuda
