"""vgkern.span_loss, always in float32. A shape is the number of spans."""

from collections.abc import Iterator

import torch
from torch import Tensor

import vgkern
from benchmarks.case import VGKERN, BenchmarkConfig, Case, Shape
from benchmarks.formulas import compute_naive_giou
from vgkern.ops.spans.reference import compute_baseline_span_loss

PAPER_SHAPES: dict[str, Shape] = {"100 spans": (100,), "1,000,000 spans": (1_000_000,)}
SWEEP_SHAPES = [(1,), (3000,), (50_000,), (10_000_000,)]


def make_ordered_spans(config: BenchmarkConfig, *shape: int) -> Tensor:
    return torch.rand(*shape, 2, device=config.device).sort().values


def compute_naive_span_loss(pred: Tensor, target: Tensor) -> Tensor:
    return ((pred - target).abs().sum(-1) + 1 - compute_naive_giou(pred, target)).mean()


def make_case(config: BenchmarkConfig, label: str, span_count: int) -> Case:
    return Case(
        label,
        "forward + backward",
        lambda: [make_ordered_spans(config, span_count).requires_grad_(), make_ordered_spans(config, span_count)],
        {
            VGKERN: vgkern.span_loss,
            "eager, naive": compute_naive_span_loss,
            "eager, fewest ops": compute_baseline_span_loss,
            **config.compile_baseline("compiled, naive", compute_naive_span_loss),
            **config.compile_baseline("compiled, fewest ops", compute_baseline_span_loss),
        },
        backward=True,
        bytes=40 * span_count,
    )


def generate_cases(config: BenchmarkConfig) -> Iterator[Case]:
    for label, (span_count,) in config.select_shapes(PAPER_SHAPES, SWEEP_SHAPES).items():
        yield make_case(config, label, span_count)
