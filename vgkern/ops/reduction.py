"""Reduction of per-row losses."""

import torch
from torch import Tensor

from vgkern.ops.extension import native

REDUCTIONS = ("none", "sum", "mean")


def allocate_block_totals(reduction: str, like: Tensor) -> Tensor | None:
    """Allocate the workspace for each CUDA block's partial sum and count, which a second kernel reduces."""
    if reduction == "none" or not uses_cuda_blocks(like):
        return None
    return like.new_empty((native.CUDA_MAX_BLOCKS, 2), dtype=torch.float64)


def uses_cuda_blocks(like: Tensor) -> bool:
    return like.is_cuda


def reduce_rows(values: Tensor, valid: Tensor | None, reduction: str) -> Tensor:
    """Reduce `values` with PyTorch ops, excluding rows where `valid` is False. The mean of no rows is 0."""
    if valid is not None:
        values = values.where(valid, 0)
    if reduction == "none":
        return values
    if reduction == "sum":
        return values.sum()
    return values.sum() / (max(values.numel(), 1) if valid is None else valid.sum().clamp(min=1))
