// Fills non-maximum suppression's struct from the dict passed to launch_extension.
#pragma once

#include "nms_problem.h"
#include "python/param_binding.h"

namespace vgkern::python {

inline void read_fields(const Fields& fields, Suppression<double>& target) {
  VGKERN_READ(soft), VGKERN_READ(iou_threshold), VGKERN_READ(sigma), VGKERN_READ(min_score);
}

inline void read_fields(const Fields& fields, NmsProblem& target) {
  VGKERN_READ(spans), VGKERN_READ(scores), VGKERN_READ(groups), VGKERN_READ(num_spans), VGKERN_READ(max_kept);
  VGKERN_READ(indices), VGKERN_READ(kept_scores), VGKERN_READ(kept_count), VGKERN_READ(workspace);
  VGKERN_READ(block_ranges);
  read_fields(fields, target.rule);
}

}  // namespace vgkern::python
