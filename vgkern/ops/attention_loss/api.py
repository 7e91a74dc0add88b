"""The attention losses, with their validation, allocation and launch code."""

import torch
from torch import Tensor

from vgkern.ops.attention_loss import reference
from vgkern.ops.attention_loss.params import Gradients, Inputs, Options, Results, view_as_4d
from vgkern.ops.attention_loss.windows import check_windows
from vgkern.ops.backends import get_extension_unsupported_reason
from vgkern.ops.checks import check_choice, check_floating, check_tensor
from vgkern.ops.kernel import Kernel
from vgkern.ops.op import Op
from vgkern.ops.plans import Tensors, launch_extension
from vgkern.ops.precision import cast_to_dtype, promote_to_compute_dtype
from vgkern.ops.reduction import REDUCTIONS, allocate_block_totals
from vgkern.ops.seeds import Seed


def proposal_attention_loss(
    weights: Tensor, windows: Tensor, *, from_logits: bool = False, reduction: str = "mean"
) -> Tensor:
    """Return -ln of the attention weight in each sentence's window, averaged over heads first (PRVG eq. 8).

    Args:
        weights: (batch, queries, clips) or (batch, heads, queries, clips).
        windows: integer (batch, queries, 2), [first, last), clamped to the clips. An empty window marks a padded
            sentence, which has loss 0 and is excluded from the mean.
        from_logits: `weights` are scores before the softmax, and may hold -inf. The loss is then exact however little
            attention a window has; from weights, a window's sum is clamped to at least 1e-10.
        reduction: "mean", "sum" or "none", which gives (batch, queries).
    """
    options = Options(source="logits" if from_logits else "weights", reduction=reduction)
    return ATTENTION_LOSS(options, Inputs(weights, windows)).result


def positionwise_attention_loss(
    weights: Tensor, windows: Tensor, *, from_logits: bool = False, reduction: str = "mean"
) -> Tensor:
    """Return the mean of -ln(weight) over each window's clips (PRVG eq. 7). See proposal_attention_loss."""
    options = Options(source="logits" if from_logits else "weights", positionwise=True, reduction=reduction)
    return ATTENTION_LOSS(options, Inputs(weights, windows)).result


def compute_loss_from_log_prob(window_log_prob: Tensor, windows: Tensor, num_clips: int) -> Tensor:
    """Return each query's proposal loss from attention's window_log_prob [batch_size, num_heads, num_queries]."""
    if get_extension_unsupported_reason(window_log_prob.device) or window_log_prob.shape[1] == 0:
        # proposal_attention must not depend on the CUDA extension.
        return reference.compute_loss_from_log_prob(window_log_prob, windows, num_clips)
    return ATTENTION_LOSS(Options(source="log_mass", clips=num_clips), Inputs(window_log_prob, windows)).result


def _validate_inputs(options: Options, inputs: Inputs) -> Options:
    weights = inputs.attention
    check_tensor("weights", weights)
    if not (weights.dim() == 3 or (weights.dim() == 4 and weights.shape[1] > 0)):
        raise ValueError(
            f"weights must be (batch, queries, clips) or (batch, heads, queries, clips), got {tuple(weights.shape)}"
        )
    check_floating("weights", weights)
    check_choice("reduction", options.reduction, REDUCTIONS)
    batch_size, _, num_queries, _ = view_as_4d(options, weights).shape
    check_windows(inputs.windows, batch_size, num_queries, weights.device)
    return options


def _convert_inputs(options: Options, inputs: Inputs) -> Inputs:
    return Inputs(promote_to_compute_dtype(inputs.attention)[0], cast_to_dtype(inputs.windows, torch.int64))


def _allocate_results(options: Options, inputs: Inputs) -> Results:
    attention = view_as_4d(options, inputs.attention)
    batch_size, num_heads, num_queries, _ = attention.shape
    return Results(
        result=attention.new_empty((batch_size, num_queries) if options.reduction == "none" else ()),
        divisor=attention.new_empty(()) if options.reduction == "mean" else None,
        softmax_stats=attention.new_empty((batch_size, num_queries, num_heads, 4))
        if options.source == "logits"
        else None,
        block_totals=allocate_block_totals(options.reduction, like=attention),
    )


def _launch_forward(options: Options, seed: Seed, inputs: Inputs, results: Results) -> None:
    _launch_kernel("attention_loss_forward", options, inputs, results, grad_attention=None)


def _compute_input_grads(
    options: Options, seed: Seed, inputs: Inputs, results: Results, grad_outputs: Results, needs_input_grad: Inputs
) -> Tensors:
    return BACKWARD.run(options, seed, inputs, results, grad_outputs).grad_attention, None


def _launch_backward(
    options: Options, seed: Seed, inputs: Inputs, results: Results, grad_outputs: Results, grads: Gradients
) -> None:
    results, grad_attention = results._replace(result=grad_outputs.result), view_as_4d(options, grads.grad_attention)
    _launch_kernel("attention_loss_backward", options, inputs, results, grad_attention)


def _launch_kernel(
    kernel_name: str, options: Options, inputs: Inputs, results: Results, grad_attention: Tensor | None
) -> None:
    attention = view_as_4d(options, inputs.attention)
    batch_size, num_heads, num_queries, num_clips = attention.shape
    fields = {
        **options._asdict(),
        **inputs._asdict(),
        **results._asdict(),
        "batch_size": batch_size,
        "num_heads": num_heads,
        "num_queries": num_queries,
        "num_clips": options.clips if options.source == "log_mass" else num_clips,
        "attention": attention,
        "softmax_stats": None if results.softmax_stats is None else results.softmax_stats.contiguous(),
        "grad_attention": grad_attention,
    }
    launch_extension(kernel_name, attention.device, fields)


ATTENTION_LOSS = Op(
    "attention_loss_forward",
    display_name="the attention losses",
    options_type=Options,
    inputs_type=Inputs,
    results_type=Results,
    outputs=("result",),
    unsaved=("result", "block_totals"),
    validate=_validate_inputs,
    convert=_convert_inputs,
    get_unsupported_reason=lambda options, inputs: get_extension_unsupported_reason(inputs.attention.device),
    allocate=_allocate_results,
    launch=_launch_forward,
    backward=_compute_input_grads,
    reference=reference.compute_reference,
    size_option="clips",
)
BACKWARD = Kernel(
    "attention_loss_backward",
    options_type=Options,
    input_types={"input": Inputs, "result": Results, "grad": Results},
    results_type=Gradients,
    validate=ATTENTION_LOSS.validate_backward_call,
    allocate=lambda options, inputs, *_: Gradients(inputs.attention.new_empty(inputs.attention.shape)),
    launch=_launch_backward,
    size_option="clips",
)
