// Arguments of the CPU and CUDA non-maximum suppression kernels.
#pragma once

#include "math/suppression.h"

namespace vgkern {

struct NmsProblem {
  int num_spans;
  int max_kept;       // at most num_spans
  TensorView spans;   // [num_spans, 2]
  TensorView scores;  // [num_spans]
  TensorView groups;  // optional [num_spans]
  Suppression<double> rule;
  TensorView indices, kept_scores;  // contiguous [max_kept]: by descending score, padded with -1 and 0
  TensorView kept_count;
  // CUDA workspaces: [6, num_spans] for the candidates and the kept spans, and one Range per block.
  TensorView workspace, block_ranges;

  template <class Scalar>
  VGKERN_INLINE Span<Scalar> load_span(int index) const {
    const Scalar* endpoints = spans.as<Scalar>() + index * spans.strides[0];
    return {endpoints[0], endpoints[spans.strides[1]]};
  }

  template <class Scalar>
  VGKERN_INLINE Scalar load_score(int index) const {
    return scores.as<Scalar>()[index * scores.strides[0]];
  }

  VGKERN_INLINE int64_t load_group(int index) const {
    return groups ? groups.as<int64_t>()[index * groups.strides[0]] : 0;
  }

  template <class Scalar>
  VGKERN_INLINE void store_kept(int output_index, int index, Scalar score) const {
    indices.as<int64_t>()[output_index] = index;
    kept_scores.as<Scalar>()[output_index] = score;
  }
};

}  // namespace vgkern
