"""The replacement for nn.PReLU, the activation of QD-DETR and CG-DETR.

On a CPU, torch's backward is a scalar loop. Vectorized ops compute the same gradients faster.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vgkern.nn.fused_dropout import should_fuse
from vgkern.nn.replacement import ReplacementModule, add_fallback
from vgkern.ops.extension import native
from vgkern.ops.private_api import compute_relu_grad, is_any_autocast_enabled, is_tracing_or_in_dispatch_mode

# Below this element count, torch's backward is faster than the overhead of a Python autograd function.
MIN_NUMEL = 32768


class PReLU(ReplacementModule, nn.PReLU):
    """The class that `swap` installs for nn.PReLU."""

    original_class = torch_class = nn.PReLU

    @add_fallback
    def forward(self, input: Tensor) -> Tensor:
        """Apply PReLU to `input`."""
        slope = self.weight  # a parametrized weight is recomputed at each access
        return (
            _SingleSlopePReLU.apply(input, slope)
            if _should_use_custom_backward(input, slope)
            else F.prelu(input, slope)
        )


def _should_use_custom_backward(x: Tensor, slope: Tensor) -> bool:
    """Return whether _SingleSlopePReLU supports these inputs and is faster than torch."""
    return (
        should_fuse(x)
        and x.numel() >= MIN_NUMEL
        and slope.shape == (1,)
        and x.dtype == torch.float32  # in half precision, each op of the backward would round
        and torch.is_grad_enabled()
        and not is_any_autocast_enabled()
    )


class _SingleSlopePReLU(torch.autograd.Function):
    """PReLU with one slope for all channels, and a vectorized backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, slope: Tensor) -> Tensor:
        ctx.save_for_backward(x, slope)
        return F.prelu(x, slope)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor]:
        x, slope = ctx.saved_tensors
        if (
            native.get_signature(grad_output) and not is_tracing_or_in_dispatch_mode()
        ):  # a dense tensor with readable values
            # In place, since an allocation costs more than a pass over the tensor. Double backward still works.
            grad_slope = x.clamp(max=0).mul_(grad_output).sum().view(1)
            if grad_slope.isfinite():
                # ReLU's gradient is grad_output where x > 0. lerp keeps that, and is slope * grad_output elsewhere.
                return compute_relu_grad(grad_output, x).lerp_(grad_output, slope), grad_slope
        return grad_output.where(x > 0, slope * grad_output), (x * grad_output).masked_fill(x > 0, 0).sum().view(1)
