"""PyTorch reference and fallback of activation_dropout."""

import torch
import torch.nn.functional as F
from torch import Tensor

from vgkern.ops.dropout import rng
from vgkern.ops.dropout.params import ROW_SIZE, Inputs, Options, Results
from vgkern.ops.precision import promote_to_float32
from vgkern.ops.seeds import Seed


def compute_reference(options: Options, seed: Seed, inputs: Inputs) -> Results:
    """Compute the output with the kernels' dropout mask. This is their specification."""
    activations = _apply_activation(promote_to_float32(inputs.values), options)
    return Results(rng.apply_row_dropout(activations, seed, options.dropout_p, ROW_SIZE).to(inputs.values.dtype))


def compute_fallback(options: Options, seed: Seed, inputs: Inputs) -> Results:
    return Results(F.dropout(_apply_activation(inputs.values, options), options.dropout_p))


def _apply_activation(values: Tensor, options: Options) -> Tensor:
    return {"none": torch.clone, "relu": F.relu, "gelu": F.gelu}[options.activation](values)  # type: ignore[operator]
