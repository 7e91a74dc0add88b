"""dtype conversion and autocast helpers."""

import contextlib
from typing import Any

import torch
from torch import Tensor


def disable_autocast(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext() if device.type == "meta" else torch.autocast(device.type, enabled=False)


def get_autocast_dtype(tensor: Tensor) -> torch.dtype:
    """Return the dtype to which autocast would cast this floating-point tensor for a matrix product."""
    device_type = tensor.device.type
    if device_type == "meta" or tensor.dtype == torch.float64 or not torch.is_autocast_enabled(device_type):
        return tensor.dtype
    return torch.get_autocast_dtype(device_type)


def cast_to_autocast_dtype(tensor: Tensor | None) -> Any:
    return None if tensor is None else cast_to_dtype(tensor, get_autocast_dtype(tensor))


def cast_to_dtype(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Return tensor.to(dtype). The call is skipped if the dtype matches, since it would still take a microsecond."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def promote_to_float32(tensor: Tensor) -> Tensor:
    return cast_to_dtype(tensor, torch.promote_types(tensor.dtype, torch.float32))


def promote_to_compute_dtype(*tensors: Tensor) -> list[Tensor]:
    """Cast all tensors to float64 if any is, else to float32: bfloat16 would round a short span to length 0."""
    dtype = torch.float64 if torch.float64 in [tensor.dtype for tensor in tensors] else torch.float32
    return [cast_to_dtype(tensor, dtype) for tensor in tensors]


def get_autocast_state() -> tuple[torch.dtype | None, ...]:
    return tuple(
        torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None
        for device_type in ("cpu", "cuda")
    )
