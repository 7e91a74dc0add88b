"""dropout_add_layer_norm, with its validation, allocation and launch code.

Backward recomputes the dropout mask, the sum and its statistics, so forward saves only its inputs.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from vgkern.ops import backends
from vgkern.ops.add_norm import reference
from vgkern.ops.add_norm.params import Gradients, Inputs, Options, Results, count_partitions
from vgkern.ops.checks import check_floating, validate_dropout_p, validate_number
from vgkern.ops.dropout import rng
from vgkern.ops.kernel import Kernel
from vgkern.ops.op import Op
from vgkern.ops.plans import launch_extension
from vgkern.ops.precision import promote_to_float32
from vgkern.ops.seeds import Seed

MAX_TRITON_HIDDEN_SIZE = 8192


def dropout_add_layer_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None, bias: Tensor | None, dropout_p: float = 0.0, eps: float = 1e-5
) -> Tensor:
    """Return LayerNorm(residual + dropout(x)) over the last dimension, in one pass and without storing a mask.

    Args:
        x: (..., width), such as an attention's output.
        residual: the same shape. The result has the wider of the two dtypes, or float32 under CUDA autocast.
        weight: LayerNorm's (width,) weight, or None.
        bias: its bias, or None.
        dropout_p: the probability of dropping an element of x. Pass 0 in evaluation.
        eps: added to the variance.
    """
    return ADD_NORM(Options(dropout_p=dropout_p, eps=eps), Inputs(x, residual, weight=weight, bias=bias)).output


def _validate_inputs(options: Options, inputs: Inputs) -> Options:
    x = inputs.x
    check_floating("x", x)
    check_floating("residual", inputs.residual, x.device)
    if x.dim() == 0 or x.shape[-1] == 0:
        raise ValueError(f"x must be (..., width) with width > 0, got {tuple(x.shape)}")
    if inputs.residual.shape != x.shape:
        raise ValueError(f"residual must have x's shape {tuple(x.shape)}, got {tuple(inputs.residual.shape)}")
    for name, parameter in ("weight", inputs.weight), ("bias", inputs.bias):
        if parameter is not None:
            check_floating(name, parameter, x.device)
            if parameter.shape != x.shape[-1:]:
                raise ValueError(f"{name} must be (width,) = {tuple(x.shape[-1:])}, got {tuple(parameter.shape)}")
    return options._replace(dropout_p=validate_dropout_p(options.dropout_p), eps=validate_number("eps", options.eps))


def _convert_inputs(options: Options, inputs: Inputs) -> Inputs:
    """Follow autocast, under which LayerNorm returns float32 on CUDA and keeps the input's dtype on a CPU."""
    if inputs.x.is_cuda and torch.is_autocast_enabled("cuda"):
        return inputs._replace(residual=promote_to_float32(inputs.residual))
    return inputs


def _get_unsupported_reason(options: Options, inputs: Inputs) -> str | None:
    tensors = [tensor for tensor in inputs if tensor is not None]
    return backends.get_row_kernel_unsupported_reason(
        tensors, inputs.x.shape[-1], max_triton_size=MAX_TRITON_HIDDEN_SIZE, size_name="x.shape[-1]"
    )


def _allocate_results(options: Options, inputs: Inputs) -> Results:
    return Results(inputs.x.new_empty(inputs.x.shape, dtype=reference.get_output_dtype(inputs)))


def _launch_forward(options: Options, seed: Seed, inputs: Inputs, results: Results) -> None:
    if inputs.x.numel() == 0:
        return
    inputs = _make_contiguous(inputs)
    if options.backend == "cpu":
        launch_extension("add_norm_forward", inputs.x.device, _make_fields(options, seed, inputs, results, Gradients()))
    else:
        from vgkern.ops.add_norm import triton_kernels  # Triton is imported on first use

        triton_kernels.launch_forward(options, seed, inputs, results)


def _compute_input_grads(
    options: Options, seed: Seed, inputs: Inputs, results: Results, grad_outputs: Results, needs_input_grad: Inputs
) -> Inputs:
    grads = BACKWARD.run(options, seed, inputs, grad_outputs)
    return Inputs(grads.grad_x, grads.grad_residual, weight=grads.grad_weight, bias=grads.grad_bias)


def _allocate_gradients(options: Options, inputs: Inputs, grad_outputs: Results) -> Gradients:
    grads = {
        f"grad_{name}": tensor.new_empty(tensor.shape)
        for name, tensor in inputs._asdict().items()
        if tensor is not None
    }
    partial_grads = inputs.x.new_empty(
        (count_partitions(options.backend, inputs.x.numel()), 2, inputs.x.shape[-1]), dtype=torch.float32
    )
    return Gradients(**grads, partial_grads=partial_grads)


def _launch_backward(options: Options, seed: Seed, inputs: Inputs, grad_outputs: Results, grads: Gradients) -> None:
    if inputs.x.numel() == 0:
        for grad in grads.grad_weight, grads.grad_bias:
            if grad is not None:
                grad.zero_()
        return
    inputs, grad_outputs = _make_contiguous(inputs), _make_contiguous(grad_outputs)
    if options.backend == "cpu":
        launch_extension("add_norm_backward", inputs.x.device, _make_fields(options, seed, inputs, grad_outputs, grads))
    else:
        from vgkern.ops.add_norm import triton_kernels

        triton_kernels.launch_backward(options, seed, inputs, grad_outputs, grads)


def _make_contiguous[TensorsT: NamedTuple](tensors: TensorsT) -> TensorsT:
    return tensors._make(None if tensor is None else tensor.contiguous() for tensor in tensors)


def _make_fields(options: Options, seed: Seed, inputs: Inputs, results: Results, grads: Gradients) -> dict[str, object]:
    tensors, hidden_size = {**inputs._asdict(), **results._asdict(), **grads._asdict()}, inputs.x.shape[-1]
    return {
        **{name: None if tensor is None else tensor.flatten() for name, tensor in tensors.items()},
        **rng.make_kernel_fields(options.dropout_p),
        "num_rows": inputs.x.numel() // hidden_size,
        "hidden_size": hidden_size,
        "row_size": hidden_size,
        "max_partitions": count_partitions("cpu", inputs.x.numel()),
        "eps": options.eps,
        "seed": seed,
    }


ADD_NORM = Op(
    "add_norm_forward",
    display_name="dropout_add_layer_norm",
    options_type=Options,
    inputs_type=Inputs,
    results_type=Results,
    outputs=("output",),
    unsaved=("output",),
    validate=_validate_inputs,
    convert=_convert_inputs,
    get_unsupported_reason=_get_unsupported_reason,
    allocate=_allocate_results,
    launch=_launch_forward,
    backward=_compute_input_grads,
    reference=reference.compute_reference,
    fallback=reference.compute_fallback,
)
BACKWARD = Kernel(
    "add_norm_backward",
    options_type=Options,
    input_types={"input": Inputs, "grad": Results},
    results_type=Gradients,
    validate=lambda options, inputs, grads: ADD_NORM.validate_backward_call(options, inputs, None, grads),
    allocate=_allocate_gradients,
    launch=_launch_backward,
)
