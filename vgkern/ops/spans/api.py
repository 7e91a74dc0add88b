"""The span ops, with their validation, allocation and launch code.

A span is the last dimension, of size 2: (start, end); (center, width) with fmt="center_width"; or with fmt="offsets"
the distances from a shared point back to the start and on to the end. Results are float64 if an input is, and
otherwise float32.
"""

from typing import Any

from torch import Tensor

from vgkern.ops.backends import get_extension_unsupported_reason
from vgkern.ops.checks import check_choice, validate_number
from vgkern.ops.extension import native
from vgkern.ops.kernel import Kernel
from vgkern.ops.op import Op
from vgkern.ops.plans import Tensors, launch_extension
from vgkern.ops.precision import promote_to_compute_dtype
from vgkern.ops.reduction import REDUCTIONS, allocate_block_totals
from vgkern.ops.seeds import Seed
from vgkern.ops.spans import reference
from vgkern.ops.spans.checks import check_real_dtype, check_valid_mask
from vgkern.ops.spans.params import (
    FORMATS,
    OVERLAPS,
    Gradients,
    Inputs,
    Options,
    Results,
    broadcast_inputs,
    get_broadcast_shape,
)


def iou_1d(a: Tensor, b: Tensor, *, fmt: str = "start_end") -> Tensor:
    """Return the IoU, max(GIoU, 0), of the broadcastable spans `a` and `b`, each (..., 2)."""
    return _run_op(Options(fmt=fmt, overlap="iou"), Inputs(a, b))


def giou_1d(a: Tensor, b: Tensor, *, fmt: str = "start_end") -> Tensor:
    """Return the GIoU of the broadcastable spans `a` and `b`, each (..., 2).

    GIoU = (min(ends) - max(starts)) / (largest - smallest endpoint), in [-1, 1].
    Four equal endpoints give 1, with zero gradient.
    """
    return _run_op(Options(fmt=fmt), Inputs(a, b))


def diou_1d(a: Tensor, b: Tensor, *, fmt: str = "start_end") -> Tensor:
    """Return IoU - (center distance / hull length)^2 of the broadcastable spans `a` and `b`, each (..., 2)."""
    return _run_op(Options(fmt=fmt, overlap="diou"), Inputs(a, b))


def pairwise_giou_1d(a: Tensor, b: Tensor, *, fmt: str = "start_end") -> Tensor:
    """Return the GIoU of each span of `a` (..., N, 2) with each span of `b` (..., M, 2), as (..., N, M)."""
    return _run_op(Options(fmt=fmt, pairwise=True), Inputs(a, b))


def giou_loss_1d(
    pred: Tensor, target: Tensor, *, fmt: str = "start_end", valid: Tensor | None = None, reduction: str = "mean"
) -> Tensor:
    """Return 1 - GIoU. `valid` and `reduction` are as in span_loss."""
    return span_loss(pred, target, fmt=fmt, l1_weight=0.0, valid=valid, reduction=reduction)


def span_loss(
    pred: Tensor,
    target: Tensor,
    *,
    fmt: str = "start_end",
    l1_weight: float = 1.0,
    beta: float = 0.0,
    overlap_weight: float = 1.0,
    overlap: str = "giou",
    valid: Tensor | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Return l1_weight * L1 + overlap_weight * (1 - overlap), the regression loss of ViGT and of PRVG.

    Args:
        pred: (..., 2) spans.
        target: (..., 2) spans; the two broadcast.
        fmt: "start_end", "center_width" or "offsets". L1 is summed over start and end in each.
        l1_weight: multiplies the L1 term.
        beta: L1 is smooth within this distance, as in torch's smooth_l1_loss.
        overlap_weight: multiplies the overlap term.
        overlap: "giou", "iou" or "diou".
        valid: (...) bool. A False row has loss and gradient 0, even if it holds NaN, and is excluded from the mean.
        reduction: "mean", "sum" or "none". The mean of no rows is 0.
    """
    options = Options(
        fmt=fmt,
        overlap=overlap,
        is_loss=True,
        l1_weight=l1_weight,
        beta=beta,
        overlap_weight=overlap_weight,
        reduction=reduction,
    )
    return _run_op(options, Inputs(pred, target, valid=valid))


def _run_op(options: Options, inputs: Inputs) -> Tensor:
    max_dims = native.MAX_DIMS - options.pairwise
    if getattr(inputs.first, "ndim", 0) <= max_dims and getattr(inputs.second, "ndim", 0) <= max_dims:
        return SPANS(options, inputs).result
    # The kernels support at most MAX_DIMS dimensions, so the pairs are flattened.
    pairs = broadcast_inputs(_validate_inputs(options, inputs), inputs)
    valid = None if pairs.valid is None else pairs.valid.flatten()
    flat_inputs = Inputs(pairs.first.reshape(-1, 2), pairs.second.reshape(-1, 2), valid=valid)
    result = SPANS(options._replace(pairwise=False), flat_inputs).result
    return result.view(pairs.first.shape[:-1]) if options.reduction == "none" else result


def _validate_inputs(options: Options, inputs: Inputs) -> Options:
    first_spans, second_spans, valid = inputs.first, inputs.second, inputs.valid
    names = ("pred", "target") if options.is_loss else ("a", "b")
    check_real_dtype(names[0], first_spans)
    check_real_dtype(names[1], second_spans, first_spans.device)
    for name, spans in (names[0], first_spans), (names[1], second_spans):
        if spans.dim() < 1 + options.pairwise or spans.shape[-1] != 2:
            raise ValueError(f"{name} must be (..., {'spans, ' * options.pairwise}2), got {tuple(spans.shape)}")
    if (broadcast_shape := get_broadcast_shape(options, inputs)) is None:
        raise ValueError(
            f"{names[0]} and {names[1]} must broadcast, got {tuple(first_spans.shape)} and {tuple(second_spans.shape)}"
        )
    if valid is not None:
        check_valid_mask(valid, first_spans.device, broadcast_shape, "the spans' shape without its last dimension")
    check_choice("fmt", options.fmt, FORMATS)
    check_choice("overlap", options.overlap, OVERLAPS)
    check_choice("reduction", options.reduction, REDUCTIONS)
    float_options = {
        name: validate_number(name, getattr(options, name)) for name in ("l1_weight", "beta", "overlap_weight")
    }
    if not float_options["beta"] >= 0:
        raise ValueError(f"beta must be 0 or more, got {options.beta}")
    return options._replace(**float_options)  # type: ignore[arg-type]


def _convert_inputs(options: Options, inputs: Inputs) -> Inputs:
    first_spans, second_spans = promote_to_compute_dtype(inputs.first, inputs.second)
    return Inputs(first_spans, second_spans, valid=inputs.valid)


def _allocate_results(options: Options, inputs: Inputs) -> Results:
    first_spans = inputs.first
    return Results(
        result=first_spans.new_empty(get_broadcast_shape(options, inputs) if options.reduction == "none" else ()),
        divisor=first_spans.new_empty(()) if options.reduction == "mean" and inputs.valid is not None else None,
        block_totals=allocate_block_totals(options.reduction, like=first_spans),
    )


def _launch_forward(options: Options, seed: Seed, inputs: Inputs, results: Results) -> None:
    _launch_kernel("span_forward", options, inputs, results, Gradients())


def _compute_input_grads(
    options: Options, seed: Seed, inputs: Inputs, results: Results, grad_outputs: Results, needs_input_grad: Inputs
) -> Tensors:
    if needs_input_grad.second:
        options = options._replace(learns_first=bool(needs_input_grad.first), learns_second=True)
    grad_first, grad_second = BACKWARD.run(options, seed, inputs, results, grad_outputs)
    if options.pairwise:
        grad_first, grad_second = (
            None if grad_first is None else grad_first.sum(-2),
            None if grad_second is None else grad_second.sum(-3),
        )
    return grad_first, grad_second, None  # autograd sums over the broadcast dimensions


def _allocate_gradients(options: Options, inputs: Inputs, *_: Results) -> Gradients:
    shape = *get_broadcast_shape(options, inputs), 2
    return Gradients(
        grad_first=inputs.first.new_empty(shape) if options.learns_first else None,
        grad_second=inputs.first.new_empty(shape) if options.learns_second else None,
    )


def _launch_backward(
    options: Options, seed: Seed, inputs: Inputs, results: Results, grad_outputs: Results, grads: Gradients
) -> None:
    _launch_kernel("span_backward", options, inputs, results._replace(result=grad_outputs.result), grads)


def _launch_kernel(kernel_name: str, options: Options, inputs: Inputs, results: Results, grads: Gradients) -> None:
    pairs = broadcast_inputs(options, inputs)
    if pairs.first.dim() == 1:  # the kernel requires at least one leading dimension
        pairs = Inputs._make(None if tensor is None else tensor.unsqueeze(0) for tensor in pairs)
    fields: dict[str, Any] = {
        **pairs._asdict(),
        **results._asdict(),
        **grads._asdict(),
        **options._asdict(),
        "shape": pairs.first.shape[:-1],
        # The kernel computes l1_weight * L1 + offset + overlap_weight * overlap.
        "offset": options.overlap_weight if options.is_loss else 0.0,
        "overlap_weight": -options.overlap_weight if options.is_loss else 1.0,
    }
    launch_extension(kernel_name, inputs.first.device, fields)


SPANS = Op(
    "span_forward",
    display_name="the span ops",
    options_type=Options,
    inputs_type=Inputs,
    results_type=Results,
    outputs=("result",),
    unsaved=("result", "block_totals"),
    validate=_validate_inputs,
    convert=_convert_inputs,
    get_unsupported_reason=lambda options, inputs: get_extension_unsupported_reason(inputs.first.device),
    allocate=_allocate_results,
    launch=_launch_forward,
    backward=_compute_input_grads,
    reference=reference.compute_reference,
)
BACKWARD = Kernel(
    "span_backward",
    options_type=Options,
    input_types={"input": Inputs, "result": Results, "grad": Results},
    results_type=Gradients,
    validate=SPANS.validate_backward_call,
    allocate=_allocate_gradients,
    launch=_launch_backward,
)
