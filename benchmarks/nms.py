"""Hard and soft NMS against scalar C on the host, in float32. A shape is spans x groups.

Each provider returns the kept spans' scores.
"""

import ctypes
import functools
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

import vgkern
from benchmarks.c_helpers import build_shared_library
from benchmarks.case import VGKERN, BenchmarkConfig, Case, Shape

PAPER_SHAPES: dict[str, Shape] = {
    "ActionFormer, one class": (2000, 1),
    "ActionFormer, 20 classes": (2000, 20),
}
SWEEP_SHAPES = [(50, 1), (10_000, 1), (32_000, 64)]
IOU_THRESHOLD, SIGMA, MIN_SCORE, MAX_SPANS = 0.5, 0.5, 0.001, 200


@functools.cache
def build_baseline() -> Callable[..., int]:
    with build_shared_library("nms_baseline.c", "-O3", "-lm") as path:
        suppress_spans = ctypes.CDLL(path).suppress_spans
    suppress_spans.argtypes = [ctypes.c_void_p, ctypes.c_int64, *[ctypes.c_float] * 3, ctypes.c_int64]
    suppress_spans.restype = ctypes.c_int64
    return suppress_spans


def run_baseline(spans: Tensor, scores: Tensor, groups: Tensor | None, *, sigma: float, max_spans: int) -> Tensor:
    rows = np.column_stack([spans.cpu().numpy(), scores.cpu().numpy()])
    group_rows = [rows]
    if groups is not None:
        group_ids = groups.cpu().numpy()
        group_rows = np.split(rows[group_ids.argsort()], np.bincount(group_ids).cumsum()[:-1])
    kept_scores = []
    for group in group_rows:
        kept_count = build_baseline()(group.ctypes.data, len(group), IOU_THRESHOLD, sigma, MIN_SCORE, max_spans)
        kept_scores.append(group[:kept_count, 2])
    return torch.from_numpy(-np.sort(-np.concatenate(kept_scores))[:max_spans]).to(spans.device)


def run_hard_nms(spans: Tensor, scores: Tensor, groups: Tensor | None) -> Tensor:
    return scores[vgkern.nms_1d(spans, scores, IOU_THRESHOLD, groups=groups)]


def run_soft_nms(spans: Tensor, scores: Tensor, groups: Tensor | None, *, max_spans: int) -> Tensor:
    return vgkern.soft_nms_1d(spans, scores, sigma=SIGMA, min_score=MIN_SCORE, max_spans=max_spans, groups=groups)[1]


def make_proposals(config: BenchmarkConfig, span_count: int, group_count: int) -> list[Tensor | None]:
    """Return spans of a few seconds in a five-minute video, their scores, which are mostly low, and their groups."""
    starts, lengths = 300 * torch.rand(span_count), 1 + torch.empty(span_count).log_normal_(1.5, 0.7)
    spans, scores = torch.stack([starts, starts + lengths], -1), MIN_SCORE + torch.rand(span_count) ** 4
    group_ids = torch.randint(group_count, (span_count,), device=config.device) if group_count > 1 else None
    return [spans.to(config.device), scores.to(config.device), group_ids]


def generate_cases(config: BenchmarkConfig) -> Iterator[Case]:
    for label, (span_count, group_count) in config.select_shapes(PAPER_SHAPES, SWEEP_SHAPES).items():
        modes: dict[str, tuple[Callable[..., Tensor], Callable[..., Tensor]]] = {
            "hard": (run_hard_nms, functools.partial(run_baseline, sigma=0, max_spans=span_count))
        }
        for mode, max_spans in ("soft", span_count), (f"soft, top {MAX_SPANS}", MAX_SPANS):
            modes[mode] = (
                functools.partial(run_soft_nms, max_spans=max_spans),
                functools.partial(run_baseline, sigma=SIGMA, max_spans=max_spans),
            )
        for mode, (fused_op, baseline) in modes.items():
            make_inputs = functools.partial(make_proposals, config, span_count, group_count)
            providers = {VGKERN: fused_op, "scalar C": baseline}
            yield Case(label, mode, make_inputs, providers, backward=False, uncapturable_providers=list(providers))
