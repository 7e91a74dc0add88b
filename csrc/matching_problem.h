// Arguments of the CPU and CUDA matching kernels.
#pragma once

#include "math/span.h"

namespace vgkern {

struct MatchingSizes {
  int64_t num_layers, batch_size;    // one assignment problem per layer and sample
  int64_t num_queries, max_targets;  // max_targets is the padded number of targets per sample

  VGKERN_INLINE int64_t count_problems() const { return num_layers * batch_size; }
};

struct AssignProblem {
  MatchingSizes sizes;       // num_layers is 1
  TensorView cost;           // [batch_size, num_queries, max_targets]
  TensorView valid;          // optional [batch_size, max_targets]
  TensorView query_indices;  // contiguous [batch_size, max_targets]: the query of each target, or -1

  Dtype get_dtype() const { return cost.dtype; }
};

// Inputs of Moment-DETR's matching cost.
struct SpanMatching {
  MatchingSizes sizes;
  TensorView spans, logits;  // [num_layers, batch_size, num_queries, 2]
  TensorView targets;        // [batch_size, max_targets, 2]
  SpanFormat format;
  double cost_span, cost_giou, cost_class;

  Dtype get_dtype() const { return spans.dtype; }
};

// One layer with concatenated targets: `targets` is [batch_size, total_targets, 2] with a batch stride of 0.
struct PairingProblem : SpanMatching {
  int64_t total_targets;
  TensorView target_ranges;  // [batch_size, 1, 2]: the range of each sample's targets
  // Contiguous [total_targets]. A sample's range holds its pairs sorted by query, padded with -1.
  TensorView paired_queries, paired_targets;
};

struct SetLossSums {
  double l1, giou, label, num_pairs;
};

struct SetLossProblem : SpanMatching {
  TensorView valid;  // [batch_size, max_targets]
  double eos_coef;
  TensorView span, giou, label;        // [num_layers]: the losses in forward, their optional gradients in backward
  TensorView matches;                  // [num_layers, batch_size, num_queries]: the target of each query, or -1
  TensorView num_pairs;                // [num_layers]: the divisor of the means, at least 1
  TensorView loss_sums;                // forward only: workspace for one SetLossSums per problem
  TensorView grad_spans, grad_logits;  // contiguous [num_layers, batch_size, num_queries, 2]
  TensorView grad_targets;             // optional, zeroed, contiguous [num_layers, batch_size, max_targets, 2]
};

}  // namespace vgkern
