"""Validation shared by the ops on spans, scores and costs."""

from collections.abc import Sequence

import torch

from vgkern.ops.checks import check_broadcasts, check_tensor


def check_real_dtype(name: str, tensor: torch.Tensor, device: torch.device | None = None) -> None:
    check_tensor(name, tensor, device)
    if tensor.dtype == torch.bool or tensor.is_complex():
        raise TypeError(f"{name} must have a floating-point or integer dtype, got {tensor.dtype}")


def check_valid_mask(valid: torch.Tensor, device: torch.device, shape: Sequence[int], shape_description: str) -> None:
    check_tensor("valid", valid, device)
    if valid.dtype != torch.bool:
        raise TypeError(f"valid must be bool, got {valid.dtype}")
    check_broadcasts("valid", valid, shape, shape_description)
