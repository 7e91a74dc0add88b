"""GIoU and DIoU in torch ops, for the baselines. Spans are [..., 2]: start and end."""

import torch
from torch import Tensor


def compute_naive_giou(a: Tensor, b: Tensor) -> Tensor:
    """Compute GIoU from the intersection, the union and the hull, as DETR-style scripts do."""
    (a_start, a_end), (b_start, b_end) = a.unbind(-1), b.unbind(-1)
    intersection = (torch.minimum(a_end, b_end) - torch.maximum(a_start, b_start)).clamp(min=0)
    union = (a_end - a_start) + (b_end - b_start) - intersection
    hull = torch.maximum(a_end, b_end) - torch.minimum(a_start, b_start)
    return intersection / union - (hull - union) / hull


def compute_giou(a: Tensor, b: Tensor, *, may_be_inverted: bool = False) -> Tensor:
    """Compute GIoU in the fewest ops. With may_be_inverted (end < start), the hull uses all four endpoints."""
    (a_start, a_end), (b_start, b_end) = a.unbind(-1), b.unbind(-1)
    signed_intersection = torch.minimum(a_end, b_end) - torch.maximum(a_start, b_start)
    if may_be_inverted:
        endpoints = torch.cat([a, b], -1)
        return signed_intersection / (endpoints.amax(-1) - endpoints.amin(-1))
    return signed_intersection / (torch.maximum(a_end, b_end) - torch.minimum(a_start, b_start))


def compute_diou(a: Tensor, b: Tensor) -> Tensor:
    (min_start, min_end), (max_start, max_end) = torch.minimum(a, b).unbind(-1), torch.maximum(a, b).unbind(-1)
    hull = max_end - min_start
    return (min_end - max_start).clamp(min=0) / hull - ((a - b).mean(-1) / hull).square()
