// Arguments of the CPU attention kernels.
#pragma once

#include "tensor_view.h"

namespace vgkern {

// Softmax statistics that the forward pass saves per query: over all keys, then over the query's window.
enum SoftmaxStat { kRowMax, kInvRowSum, kWindowMax, kWindowInvSum };

struct AttentionProblem {
  int64_t batch_size, num_heads, seqlen_q, seqlen_k, head_dim, head_dim_v;
  TensorView query, key, value;  // [batch_size, num_heads, seqlen, head_dim or head_dim_v]
  TensorView key_padding_mask;   // optional [batch_size, seqlen_k]: true or -inf masks a key, other floats are added
  TensorView attn_mask;          // optional [batch_size, num_heads, seqlen_q, seqlen_k]: true attends, floats are added
  TensorView windows;            // optional int64 [batch_size, seqlen_q, 2]: the target key range of each query
  // Optional [batch_size, seqlen_q]: true or -inf zeroes the output row. Excludes `windows` and `is_local`.
  TensorView query_padding_mask;
  bool is_local;  // causal or sliding window: query i attends to keys i - window_size_left to i + window_size_right
  int64_t window_size_left, window_size_right;
  float scale;

  // See vgkern/ops/dropout/rng.py.
  TensorView seed;  // int64 scalar; null without dropout
  int direction;    // 0, or 1 for co-attention's second direction
  int32_t dropout_threshold;
  float keep_scale;

  TensorView output;           // [batch_size, num_heads, seqlen_q, head_dim_v]
  TensorView softmax_stats;    // contiguous float32 [batch_size, num_heads, 2 (4 with windows), seqlen_q]
  TensorView window_log_prob;  // with windows: float32 [batch_size, num_heads, seqlen_q]
};

// One problem, or two for co-attention.
struct AttentionProblems {
  const AttentionProblem* first;
  int64_t count;

  const AttentionProblem* begin() const { return first; }
  const AttentionProblem* end() const { return first + count; }
};

struct AttentionGradients {
  TensorView output, query, key, value;  // with the shapes of the AttentionProblem's tensors
  TensorView scores;  // for a learned mask: zeroed, contiguous float32 [batch_size, num_heads, seqlen_q, seqlen_k]
  TensorView window_log_prob;  // with windows: [batch_size, num_heads, seqlen_q]
};

struct AttentionWeights {
  TensorView result;            // contiguous [batch_size, num_heads / averaged_head_count, seqlen_q, seqlen_k]
  int64_t averaged_head_count;  // 1 or num_heads
};

}  // namespace vgkern
