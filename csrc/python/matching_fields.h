// Fills the matching ops' structs from the dicts passed to launch_extension.
#pragma once

#include "matching_problem.h"
#include "python/loss_fields.h"

namespace vgkern::python {

inline void read_fields(const Fields& fields, MatchingSizes& target) {
  VGKERN_READ(num_layers), VGKERN_READ(batch_size), VGKERN_READ(num_queries), VGKERN_READ(max_targets);
}

inline void read_fields(const Fields& fields, AssignProblem& target) {
  read_fields(fields, target.sizes);
  VGKERN_READ(cost), VGKERN_READ(valid), VGKERN_READ(query_indices);
}

inline void read_fields(const Fields& fields, SpanMatching& target) {
  read_fields(fields, target.sizes);
  read_fields(fields, target.format);
  VGKERN_READ(spans), VGKERN_READ(logits), VGKERN_READ(targets), VGKERN_READ(cost_span), VGKERN_READ(cost_giou);
  VGKERN_READ(cost_class);
}

inline void read_fields(const Fields& fields, PairingProblem& target) {
  read_fields(fields, static_cast<SpanMatching&>(target));
  VGKERN_READ(paired_queries), VGKERN_READ(paired_targets), VGKERN_READ(total_targets), VGKERN_READ(target_ranges);
}

inline void read_fields(const Fields& fields, SetLossProblem& target) {
  read_fields(fields, static_cast<SpanMatching&>(target));
  VGKERN_READ(valid), VGKERN_READ(eos_coef), VGKERN_READ(span), VGKERN_READ(giou), VGKERN_READ(label);
  VGKERN_READ(matches), VGKERN_READ(num_pairs), VGKERN_READ(loss_sums), VGKERN_READ(grad_spans);
  VGKERN_READ(grad_logits), VGKERN_READ(grad_targets);
}

}  // namespace vgkern::python
