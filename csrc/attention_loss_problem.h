// Arguments of the CPU and CUDA attention-loss kernels. A row is one (batch_idx, query) pair.
#pragma once

#include "reduction.h"

namespace vgkern {

struct AttentionLossProblem {
  // Contents of `attention`. window_log_prob is the log of a head's total weight in a window and has no clip dimension.
  enum Source { weights, logits, window_log_prob };

  Source source;
  int64_t batch_size, num_heads, num_queries, num_clips;
  TensorView attention;       // [batch_size, num_heads, num_queries, num_clips]
  TensorView windows;         // int64 [batch_size, num_queries, 2]
  TensorView softmax_stats;   // logits only: contiguous [batch_size, num_queries, num_heads, 4], saved for backward
  TensorView grad_attention;  // backward only: contiguous, with the shape of `attention`
  bool positionwise;
  Reduction reduction;

  VGKERN_INLINE int64_t count_rows() const { return batch_size * num_queries; }
};

}  // namespace vgkern
