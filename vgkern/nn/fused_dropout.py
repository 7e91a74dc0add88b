"""Dropout, activation and LayerNorm on the fused ops, for inputs where those are faster than torch's."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vgkern.nn.module_checks import is_unmodified
from vgkern.nn.replacement import ReplacementModule, add_fallback
from vgkern.ops.add_norm.api import dropout_add_layer_norm
from vgkern.ops.backends import KERNEL_DTYPES
from vgkern.ops.dropout.api import activation_dropout
from vgkern.ops.private_api import may_be_transformed

# On a CPU, torch's dropout on this many elements takes as long as the Python overhead of the fused op.
MIN_NUMEL = 4096


class Dropout(ReplacementModule, nn.Dropout):
    """The class that `swap` installs for nn.Dropout. On a CPU it generates the mask faster and does not store it."""

    original_class = torch_class = nn.Dropout

    @add_fallback
    def forward(self, input: Tensor) -> Tensor:
        """Apply dropout to `input` in training mode."""
        # The fused op returns a contiguous tensor, whereas torch preserves the input's strides.
        if self.training and self.p > 0 and not self.inplace and should_fuse(input) and input.is_contiguous():
            return activation_dropout(input, self.p, "none")
        return F.dropout(input, self.p, self.training, self.inplace)


def should_fuse(x: Tensor) -> bool:
    """Return whether the fused ops are faster than torch's for `x`.

    On a GPU torch's dropout is a single launch, and under torch.compile Inductor fuses these ops.
    """
    return (
        not torch.compiler.is_compiling()
        and type(x) is Tensor
        and x.is_cpu
        and x.dtype in KERNEL_DTYPES
        and not (may_be_transformed() or x.is_nested or x.layout != torch.strided)
        and x.numel() >= MIN_NUMEL
    )


def _get_module_dropout_p(dropout: nn.Module) -> float | None:
    """Return the effective probability of `dropout`, or None if the module is modified and must be called."""
    if not (is_unmodified(dropout, Dropout) or is_unmodified(dropout, nn.Dropout)):
        return None
    return dropout.p if dropout.training else 0.0  # type: ignore[return-value]


def apply_dropout(x: Tensor, dropout_p: float) -> Tensor:
    """Return dropout(x). The result may be contiguous where `x` is not."""
    if dropout_p == 0:
        return x
    return activation_dropout(x, dropout_p, "none") if should_fuse(x) else F.dropout(x, dropout_p)


def apply_dropout_module(x: Tensor, dropout: nn.Module) -> Tensor:
    """Return dropout(x), calling the module only if it has been modified."""
    dropout_p = _get_module_dropout_p(dropout)
    return dropout(x) if dropout_p is None else apply_dropout(x, dropout_p)


def apply_dropout_add_norm(x: Tensor, residual: Tensor, dropout_p: float, norm: nn.LayerNorm) -> Tensor:
    """Return norm(residual + dropout(x))."""
    if should_fuse(x) and _can_fuse_norm(norm, x, residual):
        return dropout_add_layer_norm(x, residual, norm.weight, norm.bias, dropout_p, norm.eps)
    return norm(residual + apply_dropout(x, dropout_p))


def apply_add_norm(residual: Tensor, x: Tensor, dropout: nn.Module, norm: nn.LayerNorm) -> Tensor:
    """Return norm(residual + dropout(x)), calling the dropout module only if it has been modified."""
    dropout_p = _get_module_dropout_p(dropout)
    return norm(residual + dropout(x)) if dropout_p is None else apply_dropout_add_norm(x, residual, dropout_p, norm)


def apply_activation_dropout(x: Tensor, activation: Callable[[Tensor], Tensor], dropout_p: float) -> Tensor:
    """Return dropout(activation(x))."""
    if dropout_p == 0:
        return activation(x)
    if not should_fuse(x):
        return F.dropout(activation(x), dropout_p)
    name = _get_activation_name(activation)
    return activation_dropout(activation(x) if name == "none" else x, dropout_p, name)


def _can_fuse_norm(norm: nn.LayerNorm, x: Tensor, residual: Tensor) -> bool:
    """Return whether dropout_add_layer_norm can replace `norm` on these inputs."""
    is_residual_supported = x.shape == residual.shape and should_fuse(residual)
    return is_unmodified(norm, nn.LayerNorm) and norm.normalized_shape == x.shape[-1:] and is_residual_supported


def _get_activation_name(activation: Callable[[Tensor], Tensor]) -> str:
    """Return the name of `activation` in activation_dropout, or "none" if that op does not implement it."""
    if isinstance(activation, nn.Module):
        is_gelu = is_unmodified(activation, nn.GELU) and activation.approximate == "none"
        return "relu" if is_unmodified(activation, nn.ReLU) else "gelu" if is_gelu else "none"
    return "relu" if activation is F.relu else "gelu" if activation is F.gelu else "none"
