// Fills the activation, dropout and LayerNorm kernels' structs from the dicts passed to launch_extension.
#pragma once

#include "pointwise_problem.h"
#include "python/param_binding.h"

namespace vgkern::python {

inline void read_fields(const Fields& fields, RowDropout& target) {
  VGKERN_READ(seed), VGKERN_READ(dropout_threshold), VGKERN_READ(keep_scale), VGKERN_READ(row_size);
}

inline void read_fields(const Fields& fields, ActivationProblem& target) {
  fields.read("activation", target.activation, {{"none", target.none}, {"relu", target.relu}, {"gelu", target.gelu}});
  VGKERN_READ(values), VGKERN_READ(grad_output), VGKERN_READ(output), VGKERN_READ(numel);
  read_fields(fields, target.dropout);
}

inline void read_fields(const Fields& fields, AddNormProblem& target) {
  VGKERN_READ(eps), VGKERN_READ(num_rows), VGKERN_READ(hidden_size), VGKERN_READ(x), VGKERN_READ(residual);
  VGKERN_READ(weight), VGKERN_READ(bias), VGKERN_READ(output), VGKERN_READ(grad_x), VGKERN_READ(grad_residual);
  VGKERN_READ(grad_weight), VGKERN_READ(grad_bias), VGKERN_READ(partial_grads), VGKERN_READ(max_partitions);
  read_fields(fields, target.dropout);
}

}  // namespace vgkern::python
