"""`set_loss`, with its validation, allocation and launch code."""

import torch
from torch import Tensor

from vgkern.ops.assignment.api import get_matching_unsupported_reason
from vgkern.ops.kernel import Kernel
from vgkern.ops.op import Op
from vgkern.ops.plans import Tensors, launch_extension
from vgkern.ops.precision import promote_to_compute_dtype
from vgkern.ops.seeds import Seed
from vgkern.ops.set_loss import reference
from vgkern.ops.set_loss.checks import COSTS, check_predictions, validate_options
from vgkern.ops.set_loss.params import Gradients, Inputs, Options, Results
from vgkern.ops.spans.checks import check_real_dtype, check_valid_mask


def set_loss(
    spans: Tensor,
    logits: Tensor,
    targets: Tensor,
    valid: Tensor,
    *,
    fmt: str = "center_width",
    cost_span: float = 10.0,
    cost_giou: float = 1.0,
    cost_class: float = 4.0,
    eos_coef: float = 0.1,
) -> tuple[Tensor, Tensor, Tensor]:
    """Compute Moment-DETR's matching and span, GIoU and label losses for all layers, with no host sync.

    Each layer has its own matching, which minimizes
    cost_span * L1 - cost_giou * GIoU - cost_class * foreground probability.

    Args:
        spans: (layers, batch, queries, 2).
        logits: (layers, batch, queries, 2): foreground, then background.
        targets: (batch, max_targets, 2).
        valid: (batch, max_targets) bool, False for padded targets, whose values are ignored.
        fmt: of spans and targets: "center_width", "start_end" or "offsets". L1 is over the two coordinates as given.
        cost_span: the weight of L1 in the matching.
        cost_giou: the weight of GIoU in the matching.
        cost_class: the weight of the foreground's probability in the matching.
        eos_coef: the weight of the label loss of a query with no target.

    Returns:
        Three losses, each (layers,). span: the mean absolute error over matched pairs and both coordinates.
        giou: the mean of 1 - GIoU over matched pairs. label: the weighted cross-entropy's mean over batch x queries.
    """
    options = Options(fmt=fmt, cost_span=cost_span, cost_giou=cost_giou, cost_class=cost_class, eos_coef=eos_coef)
    results = SET_LOSS(options, Inputs(spans, logits, targets, valid))
    return results.span, results.giou, results.label


def _validate_inputs(options: Options, inputs: Inputs) -> Options:
    spans, targets = inputs.spans, inputs.targets
    check_predictions(spans, inputs.logits, dim_names=("layers", "batch", "queries"))
    check_real_dtype("targets", targets, spans.device)
    if targets.dim() != 3 or targets.shape[0] != spans.shape[1] or targets.shape[2] != 2:
        raise ValueError(f"targets must be (batch = {spans.shape[1]}, max_targets, 2), got {tuple(targets.shape)}")
    check_valid_mask(inputs.valid, spans.device, targets.shape[:2], "(batch, max_targets)")
    return validate_options(options, float_fields=(*COSTS, "eos_coef"))


def _convert_inputs(options: Options, inputs: Inputs) -> Inputs:
    spans, logits, targets = promote_to_compute_dtype(inputs.spans, inputs.logits, inputs.targets)
    return Inputs(spans, logits, targets, inputs.valid)


def _allocate_results(options: Options, inputs: Inputs) -> Results:
    spans = inputs.spans
    num_layers, batch_size, num_queries, _ = spans.shape
    return Results(
        span=spans.new_empty(num_layers),
        giou=spans.new_empty(num_layers),
        label=spans.new_empty(num_layers),
        matches=spans.new_empty((num_layers, batch_size, num_queries), dtype=torch.int64),
        num_pairs=spans.new_empty(num_layers),
        loss_sums=spans.new_empty((num_layers, batch_size, 4), dtype=torch.float64),
    )


def _launch_forward(options: Options, seed: Seed, inputs: Inputs, results: Results) -> None:
    _launch_kernel("set_loss_forward", options, inputs, results, Gradients())


def _compute_input_grads(
    options: Options, seed: Seed, inputs: Inputs, results: Results, grad_outputs: Results, needs_input_grad: Inputs
) -> Tensors:
    if needs_input_grad.targets:
        options = options._replace(learns_targets=True)
    grad_spans, grad_logits, grad_targets = BACKWARD.run(options, seed, inputs, results, grad_outputs)
    return grad_spans, grad_logits, grad_targets, None  # autograd sums the targets' gradient over the layers


def _allocate_gradients(options: Options, inputs: Inputs, *_: Results) -> Gradients:
    spans = inputs.spans
    return Gradients(
        grad_spans=spans.new_empty(spans.shape),
        grad_logits=spans.new_empty(spans.shape),
        grad_targets=spans.new_empty((spans.shape[0], *inputs.targets.shape)) if options.learns_targets else None,
    )


def _launch_backward(
    options: Options, seed: Seed, inputs: Inputs, results: Results, grad_outputs: Results, grads: Gradients
) -> None:
    saved_and_grad_outputs = grad_outputs._replace(matches=results.matches, num_pairs=results.num_pairs)
    if grads.grad_targets is not None:
        grads.grad_targets.zero_()
    _launch_kernel("set_loss_backward", options, inputs, saved_and_grad_outputs, grads)


def _launch_kernel(kernel_name: str, options: Options, inputs: Inputs, results: Results, grads: Gradients) -> None:
    num_layers, batch_size, num_queries, _ = inputs.spans.shape
    max_targets = inputs.targets.shape[1]
    fields = {
        **inputs._replace(valid=inputs.valid.expand((batch_size, max_targets)))._asdict(),
        **results._asdict(),
        **grads._asdict(),
        **options._asdict(),
        "num_layers": num_layers,
        "batch_size": batch_size,
        "num_queries": num_queries,
        "max_targets": max_targets,
    }
    launch_extension(kernel_name, inputs.spans.device, fields)


SET_LOSS = Op(
    "set_loss_forward",
    display_name="set_loss",
    options_type=Options,
    inputs_type=Inputs,
    results_type=Results,
    outputs=("span", "giou", "label"),
    unsaved=("span", "giou", "label", "loss_sums"),
    optional_grads=("span", "giou", "label"),
    validate=_validate_inputs,
    convert=_convert_inputs,
    get_unsupported_reason=lambda options, inputs: get_matching_unsupported_reason(
        inputs.spans.device, num_queries=inputs.spans.shape[2], num_targets=inputs.targets.shape[1]
    ),
    allocate=_allocate_results,
    launch=_launch_forward,
    backward=_compute_input_grads,
    reference=reference.compute_reference,
)
BACKWARD = Kernel(
    "set_loss_backward",
    options_type=Options,
    input_types={"input": Inputs, "result": Results, "grad": Results},
    results_type=Gradients,
    validate=SET_LOSS.validate_backward_call,
    allocate=_allocate_gradients,
    launch=_launch_backward,
)
