// Fills the attention kernels' structs from the dicts passed to launch_extension.
#pragma once

#include "attention_problem.h"
#include "python/param_binding.h"

namespace vgkern::python {

inline void read_fields(const Fields& fields, AttentionProblem& target) {
  VGKERN_READ(batch_size), VGKERN_READ(num_heads), VGKERN_READ(seqlen_q), VGKERN_READ(seqlen_k), VGKERN_READ(query);
  VGKERN_READ(key), VGKERN_READ(value), VGKERN_READ(head_dim), VGKERN_READ(head_dim_v), VGKERN_READ(windows);
  fields.read("padding", target.key_padding_mask);
  fields.read("query_padding", target.query_padding_mask);
  fields.read("mask", target.attn_mask);
  VGKERN_READ(is_local), VGKERN_READ(window_size_left), VGKERN_READ(window_size_right), VGKERN_READ(scale);
  VGKERN_READ(seed), VGKERN_READ(direction), VGKERN_READ(dropout_threshold), VGKERN_READ(keep_scale);
  VGKERN_READ(output), VGKERN_READ(softmax_stats), VGKERN_READ(window_log_prob);
}

inline void read_fields(const Fields& fields, AttentionGradients& target) {
  VGKERN_READ(output), VGKERN_READ(window_log_prob), VGKERN_READ(query), VGKERN_READ(key), VGKERN_READ(value);
  VGKERN_READ(scores);
}

// One item, or two for co-attention.
template <class Item>
struct PerDirection {
  Item items[2];
  int64_t count;

  void read(const Fields& fields, const char* name) {
    const py::list list = fields[name];
    count = int64_t(list.size());
    if (count > 2)
      throw py::value_error(std::string(name) + " must have at most 2 items, got " + std::to_string(count));
    for (int64_t index = 0; index < count; ++index) read_fields(fields.nested(list[index]), items[index]);
  }
};

struct AttentionForwardParams {
  PerDirection<AttentionProblem> problems;
};

struct AttentionBackwardParams {
  PerDirection<AttentionProblem> problems;
  PerDirection<AttentionGradients> gradients;
};

struct AttentionWeightsParams {
  AttentionProblem problem;
  AttentionWeights weights;
};

inline void read_fields(const Fields& fields, AttentionForwardParams& target) {
  target.problems.read(fields, "problems");
}

inline void read_fields(const Fields& fields, AttentionBackwardParams& target) {
  target.problems.read(fields, "problems");
  target.gradients.read(fields, "gradients");
}

inline void read_fields(const Fields& fields, AttentionWeightsParams& target) {
  read_fields(fields.nested(fields["problem"]), target.problem);
  fields.read("weights", target.weights.result);
  fields.read("averaged_head_count", target.weights.averaged_head_count);
}

}  // namespace vgkern::python
