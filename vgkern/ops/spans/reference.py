"""The span ops in PyTorch ops: the reference implementation, which specifies the kernels."""

import torch
import torch.nn.functional as F
from torch import Tensor

from vgkern.ops.reduction import reduce_rows
from vgkern.ops.seeds import Seed
from vgkern.ops.spans.params import Inputs, Options, Results, broadcast_inputs


def compute_reference(options: Options, seed: Seed, inputs: Inputs) -> Results:
    pairs = broadcast_inputs(options, inputs)
    first_spans, second_spans, valid = pairs.first, pairs.second, pairs.valid
    if valid is not None:
        first_spans, second_spans = first_spans.where(valid[..., None], 0), second_spans.where(valid[..., None], 0)
    first_spans, second_spans = (
        convert_to_start_end(first_spans, options.fmt),
        convert_to_start_end(second_spans, options.fmt),
    )
    iou_metric = compute_giou(first_spans, second_spans)
    if options.overlap != "giou":
        iou_metric = iou_metric * ~(iou_metric < 0) + 0.0  # a product keeps NaN, and the sum turns -0 into 0
    if options.overlap == "diou":
        iou_metric = (
            iou_metric
            - _divide_by_hull_length(
                (first_spans - second_spans).mean(-1), first_spans, second_spans, value_if_degenerate=0
            ).square()
        )
    if not options.is_loss:
        return Results(result=iou_metric)
    losses = options.overlap_weight - options.overlap_weight * iou_metric
    if options.l1_weight != 0:
        losses = losses + options.l1_weight * F.smooth_l1_loss(
            first_spans, second_spans, reduction="none", beta=options.beta
        ).sum(-1)
    return Results(result=reduce_rows(losses, valid, options.reduction))


def compute_giou(first_spans: Tensor, second_spans: Tensor) -> Tensor:
    intersection = torch.minimum(first_spans[..., 1], second_spans[..., 1]) - torch.maximum(
        first_spans[..., 0], second_spans[..., 0]
    )
    return _divide_by_hull_length(intersection, first_spans, second_spans, value_if_degenerate=1)


def _divide_by_hull_length(
    length: Tensor, first_spans: Tensor, second_spans: Tensor, value_if_degenerate: int
) -> Tensor:
    endpoints = torch.cat([first_spans, second_spans], -1)
    hull_length = endpoints.amax(-1) - endpoints.amin(-1)
    return torch.where(hull_length == 0, value_if_degenerate, length / hull_length.masked_fill(hull_length == 0, 1))


def convert_to_start_end(spans: Tensor, fmt: str = "center_width") -> Tensor:
    if fmt == "start_end":
        return spans
    if fmt == "offsets":
        return torch.stack([-spans[..., 0], spans[..., 1]], -1)
    center, width = spans.unbind(-1)
    return torch.stack([center - width / 2, center + width / 2], -1)


def compute_baseline_span_loss(pred: Tensor, target: Tensor) -> Tensor:
    """Compute span_loss with its defaults in the fewest PyTorch ops, as a benchmark baseline. Spans must be ordered."""
    min_endpoints, max_endpoints = torch.minimum(pred, target), torch.maximum(pred, target)
    (first_start, first_end), (last_start, last_end) = min_endpoints.unbind(-1), max_endpoints.unbind(-1)
    return ((max_endpoints - min_endpoints).sum(-1) + 1 - (first_end - last_start) / (last_end - first_start)).mean()
