"""IoU, GIoU, DIoU, the GIoU loss and pairwise GIoU, in float32. A shape is N x M spans; only pairwise GIoU uses M."""

from collections.abc import Callable, Iterator

from torch import Tensor

import vgkern
from benchmarks.case import VGKERN, BenchmarkConfig, Case, Shape
from benchmarks.formulas import compute_diou, compute_giou
from benchmarks.span_loss import make_ordered_spans

PAPER_SHAPES: dict[str, Shape] = {"Moment-DETR's matcher": (320, 56)}
SWEEP_SHAPES = [(1, 1), (10, 3), (3000, 1000)]


OPS: dict[str, tuple[Callable[..., Tensor], Callable[..., Tensor]]] = {
    "iou_1d": (vgkern.iou_1d, lambda a, b: compute_giou(a, b).clamp(min=0)),
    "giou_1d": (vgkern.giou_1d, compute_giou),
    "diou_1d": (vgkern.diou_1d, compute_diou),
    "giou_loss_1d": (vgkern.giou_loss_1d, lambda a, b: 1 - compute_giou(a, b).mean()),
    "pairwise_giou_1d": (vgkern.pairwise_giou_1d, lambda a, b: compute_giou(a[:, None], b)),
}


def make_case(config: BenchmarkConfig, label: str, shape: Shape, op_name: str, backward: bool) -> Case:
    fused_op, baseline = OPS[op_name]
    span_counts = shape if op_name == "pairwise_giou_1d" else (shape[0], shape[0])
    return Case(
        f"{op_name}, {label}",
        "forward + backward" if backward else "forward",
        lambda: [
            make_ordered_spans(config, span_counts[0]).requires_grad_(backward),
            make_ordered_spans(config, span_counts[1]),
        ],
        {VGKERN: fused_op, "eager": baseline, **config.compile_baseline("compiled", baseline)},
        backward,
    )


def generate_cases(config: BenchmarkConfig) -> Iterator[Case]:
    for backward in True, False:
        for label, shape in config.select_shapes(PAPER_SHAPES, SWEEP_SHAPES).items():
            yield from (make_case(config, label, shape, op_name, backward) for op_name in OPS)
