"""PyTorch reference and fallback of dropout_add_layer_norm."""

import torch
import torch.nn.functional as F
from torch import Tensor

from vgkern.ops.add_norm.params import Inputs, Options, Results
from vgkern.ops.dropout import rng
from vgkern.ops.precision import promote_to_float32
from vgkern.ops.seeds import Seed


def compute_reference(options: Options, seed: Seed, inputs: Inputs) -> Results:
    """Compute the output with the kernels' dropout mask. This is their specification."""
    dropout_output = rng.apply_row_dropout(promote_to_float32(inputs.x), seed, options.dropout_p, inputs.x.shape[-1])
    return _add_and_normalize(dropout_output, options, inputs)


def compute_fallback(options: Options, seed: Seed, inputs: Inputs) -> Results:
    return _add_and_normalize(F.dropout(promote_to_float32(inputs.x), options.dropout_p), options, inputs)


def get_output_dtype(inputs: Inputs) -> torch.dtype:
    return torch.promote_types(inputs.x.dtype, inputs.residual.dtype)


def _add_and_normalize(dropout_output: Tensor, options: Options, inputs: Inputs) -> Results:
    pre_norm = inputs.residual + dropout_output
    # LayerNorm is shift-invariant, and F.layer_norm loses precision on a row whose mean is far above its deviation.
    pre_norm = pre_norm - (pre_norm.detach() / pre_norm.shape[-1]).sum(-1, keepdim=True)
    pre_norm = pre_norm - pre_norm.detach().mean(-1, keepdim=True)  # removes the rounding error of the first mean
    weight, bias = (
        None if parameter is None else parameter.to(pre_norm.dtype) for parameter in (inputs.weight, inputs.bias)
    )
    return Results(F.layer_norm(pre_norm, pre_norm.shape[-1:], weight, bias, options.eps).to(get_output_dtype(inputs)))
