// Arguments of the CPU and CUDA span kernels.
#pragma once

#include "math/span.h"
#include "reduction.h"

namespace vgkern {

struct SpanProblem {
  int num_dims;              // of the broadcast shape, at least 1; the endpoints are an additional last dimension
  int64_t shape[kMaxDims];   // one element per pair of spans
  TensorView first, second;  // [*shape, 2]
  TensorView valid;          // optional [*shape]
  SpanFormula<double> formula;
  Reduction reduction;
  TensorView grad_first, grad_second;  // optional, contiguous [*shape, 2]

  VGKERN_INLINE int64_t count_pairs() const {
    int64_t count = 1;
    for (int dim = 0; dim < num_dims; ++dim) count *= shape[dim];
    return count;
  }

  struct Offsets {
    int64_t first, second, valid, result;
  };

  VGKERN_INLINE Offsets compute_offsets(int64_t pair) const {
    Offsets offsets{};
    for (int dim = num_dims - 1; dim >= 0; --dim) {
      int64_t index = pair;
      if (dim > 0) {
        pair /= shape[dim];
        index -= pair * shape[dim];
      }
      offsets.first += index * first.strides[dim];
      offsets.second += index * second.strides[dim];
      offsets.valid += index * valid.strides[dim];
      offsets.result += index * reduction.result.strides[dim];
    }
    return offsets;
  }

  // Merges adjacent dimensions whose strides allow it in every tensor, to maximize the innermost size.
  void coalesce_dims() {
    TensorView* views[] = {&first, &second, &valid, &reduction.result};
    int last_dim = 0;
    for (int dim = 1; dim < num_dims; ++dim) {
      if (shape[dim] == 1) continue;
      bool is_mergeable = true;
      for (TensorView* view : views) is_mergeable &= view->strides[last_dim] == view->strides[dim] * shape[dim];
      if (is_mergeable || shape[last_dim] == 1) {
        shape[last_dim] *= shape[dim];
      } else {
        shape[++last_dim] = shape[dim];
      }
      for (TensorView* view : views) view->strides[last_dim] = view->strides[dim];
    }
    for (TensorView* view : views) view->strides[last_dim + 1] = view->strides[num_dims];
    num_dims = last_dim + 1;
  }
};

}  // namespace vgkern
