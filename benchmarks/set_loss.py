"""vgkern.set_loss and the matcher, in float32. A shape is layers x batch x queries x maximum targets per sample.

The baseline is batched over layers and samples and syncs once, so it is much faster than Moment-DETR's code.
"""

import functools
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

import vgkern
from benchmarks.assign import assign_with_scipy
from benchmarks.case import VGKERN, BenchmarkConfig, Case, Shape, format_shape
from benchmarks.formulas import compute_giou
from vgkern.ops.spans.reference import convert_to_start_end

PAPER_SHAPES: dict[str, Shape] = {
    "Moment-DETR, 2 layers": (2, 32, 10, 5),
    "Moment-DETR, 6 layers": (6, 32, 10, 5),
}
SWEEP_SHAPES = [(1, 1, 10, 1), (6, 256, 10, 25), (6, 16, 300, 30)]
COST_SPAN, COST_GIOU, COST_CLASS, EOS_COEF = 10.0, 1.0, 4.0, 0.1


def compute_costs(spans: Tensor, logits: Tensor, targets: Tensor) -> Tensor:
    spans, targets = spans[..., None, :], targets[:, None]
    giou = compute_giou(convert_to_start_end(spans), convert_to_start_end(targets))
    return COST_SPAN * (spans - targets).abs().sum(-1) - COST_GIOU * giou - COST_CLASS * logits.softmax(-1)[..., :1]


def compute_losses(spans: Tensor, logits: Tensor, targets: Tensor, assignments: Tensor) -> Sequence[Tensor]:
    valid_mask = assignments >= 0
    matched_spans, pair_count = spans.take_along_dim(assignments.clamp(min=0)[..., None], 2), valid_mask.sum((1, 2))
    foreground_mask = F.pad(
        torch.zeros_like(logits[..., 0], dtype=torch.bool), (1, 0)
    )  # column 0 receives the -1 entries
    foreground_mask = foreground_mask.scatter(2, assignments + 1, True)[..., 1:]
    foreground_log_prob, background_log_prob = logits.log_softmax(-1).unbind(-1)
    return (
        ((matched_spans - targets).abs().mean(-1) * valid_mask).sum((1, 2)) / pair_count,
        ((1 - compute_giou(convert_to_start_end(matched_spans), convert_to_start_end(targets))) * valid_mask).sum(
            (1, 2)
        )
        / pair_count,
        -foreground_log_prob.where(foreground_mask, EOS_COEF * background_log_prob).mean((1, 2)),
    )


def compute_baseline_set_loss(
    costs_fn: Callable[..., Tensor],
    losses_fn: Callable[..., Sequence[Tensor]],
    target_counts: list[int],
    *inputs: Tensor,
) -> Sequence[Tensor]:
    spans, logits, targets = inputs
    cost = costs_fn(spans.detach(), logits.detach(), targets)
    assignments = assign_with_scipy(cost.flatten(0, 1), target_counts * len(spans))
    return losses_fn(spans, logits, targets, assignments.unflatten(0, cost.shape[:2]))


def make_random_inputs(config: BenchmarkConfig, shape: Shape) -> list[Tensor]:
    num_layers, batch_size, num_queries, max_targets = shape
    spans, logits = torch.rand(2, num_layers, batch_size, num_queries, 2, device=config.device)
    return [
        spans.requires_grad_(),
        logits.requires_grad_(),
        torch.rand(batch_size, max_targets, 2, device=config.device),
    ]


def make_loss_case(config: BenchmarkConfig, label: str, shape: Shape, target_counts: list[int]) -> Case:
    valid_mask = (torch.arange(shape[3]) < torch.tensor(target_counts)[:, None]).to(config.device)
    baselines = {
        "scipy, eager": functools.partial(compute_baseline_set_loss, compute_costs, compute_losses, target_counts)
    }
    if config.compile_baselines:
        compiled_functions = torch.compile(compute_costs, dynamic=False), torch.compile(compute_losses, dynamic=False)
        baselines["scipy, compiled"] = functools.partial(compute_baseline_set_loss, *compiled_functions, target_counts)
    return Case(
        label,
        "set_loss, forward + backward",
        lambda: make_random_inputs(config, shape),
        {VGKERN: functools.partial(vgkern.set_loss, valid=valid_mask), **baselines},
        backward=True,
        uncapturable_providers=list(baselines),
    )


def make_matcher_case(config: BenchmarkConfig, label: str, shape: Shape, target_counts: list[int]) -> Case:
    """Return a case whose providers return one layer's concatenated query indices, as floats for comparison."""
    matcher = vgkern.nn.HungarianMatcher(cost_class=COST_CLASS, cost_span=COST_SPAN, cost_giou=COST_GIOU)

    def make_inputs() -> list[object]:
        spans, logits, targets = make_random_inputs(config, (1, *shape[1:]))
        labels = [{"spans": sample[:count]} for sample, count in zip(targets, target_counts, strict=True)]
        return [spans[0], logits[0], labels]

    def run_fused_matcher(spans: Tensor, logits: Tensor, labels: list[dict[str, Tensor]]) -> Tensor:
        matches = matcher({"pred_spans": spans, "pred_logits": logits}, {"span_labels": labels})
        return torch.cat([query_indices for query_indices, _ in matches]).float()

    def run_scipy_matcher(spans: Tensor, logits: Tensor, labels: list[dict[str, Tensor]]) -> Tensor:
        from scipy.optimize import linear_sum_assignment

        targets = torch.nn.utils.rnn.pad_sequence([label["spans"] for label in labels], batch_first=True)
        matrices = zip(compute_costs(spans, logits, targets).cpu().numpy(), target_counts, strict=True)
        matches = [
            [*map(torch.from_numpy, linear_sum_assignment(matrix[:, :target_count]))]
            for matrix, target_count in matrices
        ]
        return torch.cat([query_indices for query_indices, _ in matches]).to(spans)

    # vgkern's matcher does not sync, but a CUDA graph cannot capture its list processing on the host.
    return Case(
        label,
        "matcher",
        make_inputs,
        {VGKERN: run_fused_matcher, "scipy": run_scipy_matcher},
        backward=False,
        uncapturable_providers=[VGKERN, "scipy"],
    )


def generate_cases(config: BenchmarkConfig) -> Iterator[Case]:
    matcher_shapes = set()
    for label, shape in config.select_shapes(PAPER_SHAPES, SWEEP_SHAPES).items():
        # Most samples have few targets: with a maximum of 5, the mean is 2.
        target_counts = torch.empty(shape[1]).geometric_(2.5 / (shape[3] + 2)).long().clamp(max=shape[3]).tolist()
        yield make_loss_case(config, label, shape, target_counts)
        if shape[1:] not in matcher_shapes:
            matcher_shapes.add(shape[1:])
            yield make_matcher_case(config, format_shape(shape[1:]), shape, target_counts)
