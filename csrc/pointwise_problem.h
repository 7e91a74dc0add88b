// Arguments of the CPU activation, dropout and LayerNorm kernels. Every tensor is contiguous.
#pragma once

#include "tensor_view.h"

namespace vgkern {

// See vgkern/ops/dropout/rng.py.
struct RowDropout {
  TensorView seed;  // int64 scalar; null without dropout
  int32_t dropout_threshold;
  float keep_scale;
  int64_t row_size;
};

struct ActivationProblem {
  enum Activation { none, relu, gelu };

  Activation activation;
  int64_t numel;
  TensorView values;
  TensorView grad_output;  // backward only; `output` then receives the gradient of `values`
  TensorView output;
  RowDropout dropout;
};

struct AddNormProblem {
  int64_t num_rows, hidden_size;
  TensorView x, residual;   // [num_rows, hidden_size]
  TensorView weight, bias;  // optional [hidden_size]
  TensorView output;        // [num_rows, hidden_size]; in backward, the gradient of the output
  float eps;
  RowDropout dropout;

  TensorView grad_x, grad_residual, grad_weight, grad_bias;
  TensorView partial_grads;  // float32 [max_partitions, 2, hidden_size]: partial sums of grad_weight and grad_bias
  int64_t max_partitions;
};

}  // namespace vgkern
