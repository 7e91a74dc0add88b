"""Argument validation. Each error names the parameter, the expected value and the actual one."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from vgkern.ops.symbolic_tensor import SymTensor


def check_tensor(name: str, tensor: Tensor, device: torch.device | None = None) -> None:
    if not isinstance(tensor, SymTensor):  # the cache key only admits dense tensors
        _check_dense_tensor(name, tensor)
    if device is not None and tensor.device != device:
        raise ValueError(f"{name} must be on {device} like the other arguments, got {tensor.device}")


def _check_dense_tensor(name: str, tensor: object) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if tensor.is_nested or tensor.layout != torch.strided:
        raise TypeError(
            f"{name} must be a dense tensor, got a {'nested' if tensor.is_nested else tensor.layout} tensor"
        )
    if is_causal_bias(tensor):
        raise TypeError(f"{name} must be an ordinary tensor, got a CausalBias, which only attn_mask can be")
    if tensor.is_quantized:
        raise TypeError(f"{name} must not be quantized, got {tensor.dtype}")


def is_causal_bias(mask: object) -> bool:
    """Return whether `mask` is from torch.nn.attention.bias. The memory of such a tensor is uninitialized."""
    if type(mask) is Tensor:
        return False
    bias_module = sys.modules.get("torch.nn.attention.bias")  # importing the module would import torch._dynamo
    return bias_module is not None and isinstance(mask, bias_module.CausalBias)


def validate_number(name: str, value: Any) -> float:
    if isinstance(value, Tensor) and (value.requires_grad or forward_ad.unpack_dual(value).tangent is not None):
        raise TypeError(
            f"{name} must be a number, got a tensor that requires a gradient and would not get one."
            f" To learn {name}, multiply an input or the result by it."
        )
    try:
        return float(value)
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}") from None


def validate_dropout_p(value: Any) -> float:
    dropout_p = validate_number("dropout_p", value)
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"dropout_p must be from 0 to 1, got {dropout_p}")
    return dropout_p


def check_floating(name: str, tensor: Tensor, device: torch.device | None = None) -> None:
    check_tensor(name, tensor, device)
    if not tensor.is_floating_point():
        raise TypeError(f"{name} must be floating point, got {tensor.dtype}")


def check_choice(name: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def check_broadcasts(name: str, tensor: Tensor, shape: Sequence[int], shape_description: str) -> None:
    sizes = tensor.shape
    if len(sizes) > len(shape) or any(
        size != expected_size and size != 1 for size, expected_size in zip(sizes[::-1], shape[::-1], strict=False)
    ):
        raise ValueError(f"{name} must broadcast to {shape_description} = {tuple(shape)}, got {tuple(sizes)}")
