"""activation_dropout, with its validation, allocation and launch code."""

from torch import Tensor

from vgkern.ops import backends
from vgkern.ops.checks import check_choice, check_floating, validate_dropout_p
from vgkern.ops.dropout import reference, rng
from vgkern.ops.dropout.params import ACTIVATIONS, ROW_SIZE, Inputs, Options, Results
from vgkern.ops.kernel import Kernel
from vgkern.ops.op import Op
from vgkern.ops.plans import launch_extension
from vgkern.ops.seeds import Seed


def activation_dropout(x: Tensor, dropout_p: float = 0.0, activation: str = "relu") -> Tensor:
    """Return dropout(activation(x)), computed in one pass without storing a mask. The result is contiguous.

    Args:
        x: any shape.
        dropout_p: the probability of dropping an element. It applies whenever it is above 0, so pass 0 in evaluation.
        activation: "relu", "gelu" (exact, with erf) or "none".
    """
    return DROPOUT(Options(dropout_p=dropout_p, activation=activation), Inputs(x)).output


def _validate_inputs(options: Options, inputs: Inputs) -> Options:
    check_floating("x", inputs.values)
    check_choice("activation", options.activation, ACTIVATIONS)
    return options._replace(dropout_p=validate_dropout_p(options.dropout_p))


def _get_saved_inputs(options: Options, inputs: Inputs, results: Results) -> Inputs:
    """Save x only for GELU. ReLU's output, which the next layer saves anyway, determines its gradient."""
    if options.activation == "none":
        return Inputs(inputs.values.new_empty_strided(inputs.values.shape, [0] * inputs.values.dim()))
    return Inputs(results.output) if options.activation == "relu" else inputs


def _compute_input_grads(
    options: Options, seed: Seed, inputs: Inputs, results: Results, grad_outputs: Results, needs_input_grad: Inputs
) -> Inputs:
    if options.activation == "none":  # backward applies the same mask to the gradient
        return Inputs(DROPOUT.run(options, seed, Inputs(grad_outputs.output)).output)
    return Inputs(BACKWARD.run(options, seed, inputs, grad_outputs).output)


def _allocate_results(options: Options, inputs: Inputs, *_: Results) -> Results:
    return Results(inputs.values.new_empty(inputs.values.shape))


def _launch_kernel(options: Options, seed: Seed, inputs: Inputs, grad_output: Tensor | None, results: Results) -> None:
    """Launch the forward pass if grad_output is None, and otherwise the backward pass."""
    if inputs.values.numel() == 0:
        return
    values, output = inputs.values.flatten(), results.output.flatten()
    grad_output = None if grad_output is None else grad_output.flatten()
    if options.backend != "cpu":
        from vgkern.ops.dropout.triton_kernel import launch_kernel  # Triton is imported on first use

        launch_kernel(options, seed, values, grad_output, output)
        return
    fields = {
        **rng.make_kernel_fields(options.dropout_p),
        "values": values,
        "grad_output": grad_output,
        "output": output,
        "activation": options.activation,
        "numel": values.numel(),
        "row_size": ROW_SIZE,
        "seed": seed,
    }
    launch_extension("activation_dropout", values.device, fields)


DROPOUT = Op(
    "dropout_forward",
    display_name="activation_dropout",
    options_type=Options,
    inputs_type=Inputs,
    results_type=Results,
    outputs=("output",),
    unsaved=("output",),
    validate=_validate_inputs,
    convert=lambda options, inputs: inputs,
    get_unsupported_reason=lambda options, inputs: backends.get_row_kernel_unsupported_reason(
        inputs, ROW_SIZE, max_triton_size=ROW_SIZE, size_name="the row size"
    ),
    allocate=_allocate_results,
    launch=lambda options, seed, inputs, results: _launch_kernel(options, seed, inputs, None, results),
    backward=_compute_input_grads,
    get_saved_inputs=_get_saved_inputs,
    reference=reference.compute_reference,
    fallback=reference.compute_fallback,
)
BACKWARD = Kernel(
    "dropout_backward",
    options_type=Options,
    input_types={"input": Inputs, "grad": Results},
    results_type=Results,
    validate=lambda options, inputs, grads: DROPOUT.validate_backward_call(options, inputs, None, grads),
    allocate=_allocate_results,
    launch=lambda options, seed, inputs, grads, results: _launch_kernel(options, seed, inputs, grads.output, results),
)
