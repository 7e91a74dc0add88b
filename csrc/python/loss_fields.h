// Fills the losses' structs from the dicts passed to launch_extension.
#pragma once

#include "attention_loss_problem.h"
#include "python/param_binding.h"
#include "span_problem.h"

namespace vgkern::python {

inline void read_fields(const Fields& fields, Reduction& target) {
  fields.read("reduction", target.mode,
              {{"none", Reduction::none}, {"sum", Reduction::sum}, {"mean", Reduction::mean}});
  VGKERN_READ(result), VGKERN_READ(divisor), VGKERN_READ(block_totals);
}

inline void read_fields(const Fields& fields, SpanFormat& target) {
  fields.read("fmt", target,
              {{"start_end", SpanFormat::start_end},
               {"center_width", SpanFormat::center_width},
               {"offsets", SpanFormat::offsets}});
}

inline void read_fields(const Fields& fields, SpanFormula<double>& target) {
  read_fields(fields, target.format);
  fields.read("overlap", target.overlap, {{"giou", Overlap::giou}, {"iou", Overlap::iou}, {"diou", Overlap::diou}});
  VGKERN_READ(l1_weight), VGKERN_READ(beta), VGKERN_READ(offset), VGKERN_READ(overlap_weight);
}

inline void read_fields(const Fields& fields, SpanProblem& target) {
  target.num_dims = int(py::len(fields["shape"]));
  if (target.num_dims < 1 || target.num_dims >= kMaxDims) {
    throw py::value_error("shape must have 1 to " + std::to_string(kMaxDims - 1) + " dimensions, got " +
                          std::to_string(target.num_dims));
  }
  VGKERN_READ(shape), VGKERN_READ(first), VGKERN_READ(second), VGKERN_READ(valid), VGKERN_READ(grad_first);
  VGKERN_READ(grad_second);
  read_fields(fields, target.formula);
  read_fields(fields, target.reduction);
}

template <>
inline void finalize_problem(SpanProblem& problem) {
  problem.coalesce_dims();
}

inline void read_fields(const Fields& fields, AttentionLossProblem& target) {
  VGKERN_READ(batch_size), VGKERN_READ(num_heads), VGKERN_READ(num_queries), VGKERN_READ(num_clips);
  VGKERN_READ(attention), VGKERN_READ(windows), VGKERN_READ(positionwise), VGKERN_READ(softmax_stats);
  VGKERN_READ(grad_attention);
  fields.read("source", target.source,
              {{"weights", target.weights}, {"logits", target.logits}, {"log_mass", target.window_log_prob}});
  read_fields(fields, target.reduction);
}

}  // namespace vgkern::python
