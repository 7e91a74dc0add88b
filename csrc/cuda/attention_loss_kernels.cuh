// Attention losses on a GPU: one block per sentence, with the heads distributed over its warps.
#pragma once

#include "cuda/block.cuh"
#include "math/attention_loss.h"

namespace vgkern::cuda {

template <class Scalar>
struct BlockGroup {
  using Lanes = Scalar;

  struct Cursor {
    int64_t clip;

    VGKERN_DEVICE Scalar load(const Scalar* row, int64_t stride) const { return row[clip * stride]; }
    VGKERN_DEVICE void store(Scalar* row, Scalar value) const { row[clip] = value; }
  };

  // Within a range, a clip always maps to the same thread, so a thread can read back its own stores.
  template <class Body>
  static VGKERN_DEVICE void for_each_vector(Range range, const Body& body) {
    VGKERN_OVERLAP_LOADS
    for (int64_t clip = range.first + threadIdx.x % kWarpSize; clip < range.end; clip += kWarpSize) body(Cursor{clip});
  }

  template <class Term>
  static VGKERN_DEVICE Scalar reduce_sum(Range range, const Term& term) {
    Scalar local_sum = 0;
    for_each_vector(range, [&](Cursor cursor) { local_sum += term(cursor); });
    return warp_reduce_sum(local_sum);
  }

  template <class Term>
  static VGKERN_DEVICE Scalar reduce_group_sum(Range range, const Term& term) {
    Scalar local_sum = 0;
    for (int64_t clip = range.first + threadIdx.x; clip < range.end; clip += kBlockSize)
      local_sum += term(Cursor{clip});
    return block_reduce_sum(local_sum);
  }

  static VGKERN_DEVICE Range get_assigned_heads(int64_t num_heads) {
    const int64_t warp = threadIdx.x / kWarpSize;
    return {num_heads * warp / kWarpsPerBlock, num_heads * (warp + 1) / kWarpsPerBlock};
  }

  template <class Term>
  static VGKERN_DEVICE Scalar reduce_max(Range range, Scalar row_max, const Term& term) {
    for_each_vector(range, [&](Cursor cursor) { row_max = std::fmax(row_max, term(cursor)); });
    for (int lane_mask = kWarpSize / 2; lane_mask > 0; lane_mask /= 2)
      row_max = std::fmax(row_max, __shfl_xor_sync(kFullWarpMask, row_max, lane_mask));
    return row_max;
  }

  static VGKERN_DEVICE Scalar exp(Scalar x) { return std::exp(x); }
  static VGKERN_DEVICE Scalar log(Scalar x) { return std::log(x); }
  static VGKERN_DEVICE bool is_leader() { return threadIdx.x % kWarpSize == 0; }
  static VGKERN_DEVICE void synchronize() { __syncthreads(); }
};

template <class Scalar>
__global__ void attention_loss_forward_kernel(const AttentionLossProblem problem) {
  PartialSum partial_sum{};
  for (int64_t row = blockIdx.x; row < problem.count_rows(); row += gridDim.x) {
    const SentenceLoss<Scalar, BlockGroup<Scalar>> sentence(problem, row);
    const Scalar loss = sentence.forward();
    if (threadIdx.x != 0) continue;
    if (problem.reduction.mode == Reduction::none) problem.reduction.result.as<Scalar>()[row] = loss;
    partial_sum.add({loss, double(sentence.is_valid())});
  }
  if (threadIdx.x == 0 && problem.reduction.mode != Reduction::none)
    store_block_sum<Scalar>(problem.reduction, partial_sum);
}

template <class Scalar>
__global__ void attention_loss_backward_kernel(const AttentionLossProblem problem) {
  const Scalar grad_scale = problem.reduction.get_grad_scale<Scalar>(problem.count_rows());
  for (int64_t row = blockIdx.x; row < problem.count_rows(); row += gridDim.x) {
    SentenceLoss<Scalar, BlockGroup<Scalar>>(problem, row).backward(grad_scale);
  }
}

}  // namespace vgkern::cuda
