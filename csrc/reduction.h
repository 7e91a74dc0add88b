// Reduction of per-row losses to the output.
#pragma once

#include "tensor_view.h"

namespace vgkern {

struct PartialSum {
  double sum, count;

  VGKERN_INLINE void add(const PartialSum& other) {
    sum += other.sum;
    count += other.count;
  }
};

struct Reduction {
  enum Mode { none, sum, mean };

  Mode mode;
  TensorView result;        // forward: contiguous [rows] or a scalar; backward: its gradient, with any strides
  TensorView divisor;       // optional: the number of valid rows, written by forward and read by backward
  TensorView block_totals;  // CUDA forward with a sum or mean: workspace for one PartialSum per block

  template <class Scalar>
  VGKERN_INLINE void store_result(PartialSum partial_sum) const {
    if (partial_sum.count < 1) partial_sum.count = 1;
    *result.as<Scalar>() = Scalar(mode == mean ? partial_sum.sum / partial_sum.count : partial_sum.sum);
    if (divisor) *divisor.as<Scalar>() = Scalar(partial_sum.count);
  }

  // Returns the derivative of the output with respect to one row's loss.
  template <class Scalar>
  VGKERN_INLINE Scalar get_grad_scale(int64_t num_rows) const {
    return mode != mean ? 1 : 1 / (divisor ? *divisor.as<Scalar>() : Scalar(num_rows));
  }
};

}  // namespace vgkern
