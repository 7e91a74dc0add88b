"""Conversion of integer costs to float64, the type in which every backend solves an assignment."""

import torch
from torch import Tensor


def convert_integer_costs(cost: Tensor, valid: Tensor | None) -> Tensor:
    """Return float64 costs [batch, queries, targets] with the same optimal assignments as the integer `cost`.

    Every element of the smaller side is matched, so subtracting its minimum cost changes no optimum. The subtraction is
    exact, which keeps costs above 2^53 distinct.
    """
    if cost.dtype != torch.int64 or cost.numel() == 0:
        return cost.double()
    batch_size, num_queries, num_targets = cost.shape
    valid = cost.new_ones((), dtype=torch.bool) if valid is None else valid
    valid = valid.expand(batch_size, num_targets)[:, None, :]
    min_per_query = cost.where(valid, torch.iinfo(torch.int64).max).amin(2, keepdim=True)
    min_cost = min_per_query.where(valid.sum(2, keepdim=True) > num_queries, cost.amin(1, keepdim=True))
    # cost - min_cost can overflow int64, so the 32-bit halves are subtracted separately.
    high_difference, low_difference = (cost >> 32) - (min_cost >> 32), (cost & 0xFFFFFFFF) - (min_cost & 0xFFFFFFFF)
    return high_difference.double() * 2**32 + low_difference.double()
