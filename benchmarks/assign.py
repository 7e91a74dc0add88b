"""vgkern.assign against scipy, in float32. A shape is problems x queries x targets."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

import vgkern
from benchmarks.case import VGKERN, BenchmarkConfig, Case, Shape

PAPER_SHAPES: dict[str, Shape] = {"6 layers of Moment-DETR": (192, 10, 3), "100 queries": (96, 100, 15)}
SWEEP_SHAPES = [(1, 10, 3), (4096, 10, 3), (16, 900, 50), (4, 200, 200), (4, 10, 500)]


def assign_with_scipy(cost: Tensor, target_counts: list[int]) -> Tensor:
    """Assign the first target_counts[i] targets of each problem i, with one copy to the host and one back."""
    from scipy.optimize import linear_sum_assignment

    assignments = np.full(cost.shape[::2], -1)
    for assignment, matrix, target_count in zip(assignments, cost.cpu().numpy(), target_counts, strict=True):
        query_indices, target_indices = linear_sum_assignment(matrix[:, :target_count])
        assignment[target_indices] = query_indices
    return torch.from_numpy(assignments).to(cost.device)


def make_case(config: BenchmarkConfig, label: str, shape: Shape) -> Case:
    target_counts = [shape[2]] * shape[0]
    return Case(
        label,
        "forward",
        lambda: [torch.rand(shape, device=config.device)],
        {  # the runner compares floating-point results
            VGKERN: lambda cost: vgkern.assign(cost).float(),
            "scipy": lambda cost: assign_with_scipy(cost, target_counts).float(),
        },
        backward=False,
        uncapturable_providers=["scipy"],
    )


def generate_cases(config: BenchmarkConfig) -> Iterator[Case]:
    for label, shape in config.select_shapes(PAPER_SHAPES, SWEEP_SHAPES).items():
        yield make_case(config, label, shape)
