"""`assign` in PyTorch ops: the reference implementation, which specifies the kernels, including their tie-breaking.

No loop bound depends on a value, so it needs no host sync and runs under vmap, in about num_targets^2 / 2 iterations.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from vgkern.ops.assignment.params import Inputs, Options, Results
from vgkern.ops.seeds import Seed

INFINITE_COST = 1e280  # a cost of at least this magnitude is treated as infinite


def compute_reference(options: Options, seed: Seed, inputs: Inputs) -> Results:
    return Results(
        query_indices=invert_matching(match_queries_to_targets(inputs.cost, inputs.valid), inputs.cost.shape[-1])
    )


def match_queries_to_targets(cost: Tensor, valid: Tensor | None) -> Tensor:
    """Return each query's target or -1, as [..., num_queries], for `cost` [..., num_queries, num_targets]."""
    *batch_shape, num_queries, num_targets = cost.shape
    if cost.numel() == 0:
        return torch.full((*batch_shape, num_queries), -1, device=cost.device)
    valid_mask = torch.ones((*batch_shape, num_targets), dtype=torch.bool, device=cost.device)
    valid_mask = valid_mask if valid is None else valid_mask & valid
    valid_count = valid_mask.sum(-1, keepdim=True)
    cost = _replace_non_finite(
        cost.double().where(valid_mask[..., None, :], 0), pair_count=valid_count.clamp(max=num_queries)
    )
    # The smaller of the two sets is used as the rows.
    has_excess_targets = valid_count > num_queries
    query_mask = torch.ones_like(cost[..., 0], dtype=torch.bool)
    target_indices = _solve_assignment(cost.mT, valid_mask & ~has_excess_targets, query_mask)
    if num_targets <= num_queries:
        return target_indices
    return invert_matching(_solve_assignment(cost, query_mask & has_excess_targets, valid_mask), num_queries).where(
        has_excess_targets, target_indices
    )


def invert_matching(matched_indices: Tensor, size: int) -> Tensor:
    """Return the inverse of the matching `matched_indices`, of length `size`. -1 means unmatched."""
    indices = torch.arange(matched_indices.shape[-1], device=matched_indices.device).expand_as(matched_indices)
    return (
        matched_indices.new_full((*matched_indices.shape[:-1], size + 1), -1)
        .scatter(-1, matched_indices + 1, indices)[..., 1:]
        .contiguous()
    )


def _replace_non_finite(cost: Tensor, pair_count: Tensor) -> Tensor:
    """Replace non-finite costs with a magnitude that exceeds any sum of finite ones. NaN is treated as -inf."""
    is_finite = cost.abs() < INFINITE_COST
    max_abs_cost = cost.abs().where(is_finite, 0).amax((-2, -1), keepdim=True)
    penalty = 4 * pair_count[..., None] * max_abs_cost.where(max_abs_cost > 0, 1)
    return cost.where(is_finite, penalty.where(cost > 0, -penalty))


def _solve_assignment(cost: Tensor, valid_rows: Tensor, valid_columns: Tensor) -> Tensor:
    """Return each column's row or -1, by shortest augmenting paths. `cost` is [..., row_count, column_count]."""
    row_count, column_count = cost.shape[-2:]
    column_indices = torch.arange(column_count, device=cost.device)
    potential = torch.zeros_like(cost[..., 0, :])
    row_indices = torch.full_like(potential, -1, dtype=torch.int64)
    for new_row in range(row_count):
        max_path_length = min(new_row + 1, column_count)
        is_searching = valid_rows[..., new_row, None]
        distance, predecessors = torch.full_like(potential, math.inf), torch.full_like(row_indices, -1)
        is_unvisited, column, min_distance = valid_columns, predecessors[..., :1], torch.zeros_like(potential[..., :1])
        candidate_distance = cost[..., new_row, :] - potential
        for _ in range(max_path_length):
            is_closer = is_searching & is_unvisited & (candidate_distance < distance)
            distance, predecessors = (
                candidate_distance.where(is_closer, distance),
                column.where(is_closer, predecessors),
            )
            min_distance = (
                distance.where(is_unvisited, math.inf).amin(-1, keepdim=True).where(is_searching, min_distance)
            )
            # Among the columns at min_distance, select the first unassigned one, or else the first.
            ranks = (column_indices + column_count * (row_indices >= 0)).where(
                is_unvisited & (distance == min_distance), 2 * column_count
            )
            column = ranks.argmin(-1, keepdim=True).where(is_searching, column)
            row = row_indices.gather(-1, column.clamp(min=0))
            is_searching = is_searching & (row >= 0)
            reduced_cost = cost.take_along_dim(row.clamp(min=0)[..., None], -2)[..., 0, :] - potential
            candidate_distance = reduced_cost + (min_distance - reduced_cost.gather(-1, column.clamp(min=0)))
            is_unvisited = is_unvisited & ~(is_searching & (column_indices == column))
        potential = ((potential + distance) - min_distance).where(valid_columns & ~is_unvisited, potential)
        # Augment: each column on the path is assigned its predecessor's row.
        for _ in range(max_path_length):
            previous_column = predecessors.gather(-1, column.clamp(min=0)).where(column >= 0, -1)
            row_indices = (
                F.pad(row_indices, (1, 0), value=new_row)
                .gather(-1, previous_column + 1)
                .where(column_indices == column, row_indices)
            )
            column = previous_column
    return row_indices
