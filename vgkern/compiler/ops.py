"""The compiler's only access to the internals of vgkern.ops."""

from typing import Any

import torch
from torch import Tensor

from vgkern.ops import backends
from vgkern.ops.attention.api import ATTENTION
from vgkern.ops.attention.checks import get_head_dim_unsupported_reason
from vgkern.ops.attention.params import Inputs, Options
from vgkern.ops.backends import KERNEL_DTYPES

__all__ = ["ATTENTION_OP", "KERNEL_DTYPES", "compute_attention", "get_requested_backend", "get_unsupported_reason"]

# What Dynamo records for a model that already calls vgkern.
ATTENTION_OP = torch.ops.vgkern.attention_forward.default


def compute_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    attn_mask: Tensor | None,
    key_padding_mask: Tensor | None,
    dropout_p: float,
    scale: float | None = None,
    is_causal: bool = False,
    weights: str = "none",
    weights_before_dropout: bool = False,
) -> tuple[Tensor, Tensor]:
    """Return (output, weights) of vgkern.attention. `weights` is "none", "averaged" or "per head"."""
    options = Options(
        dropout_p=dropout_p,
        causal=is_causal,
        scale=scale,
        weights=weights,
        weights_before_dropout=weights_before_dropout,
    )
    results = ATTENTION(options, Inputs(query, key, value, padding=key_padding_mask, mask=attn_mask))
    return results.output, results.weights


def get_unsupported_reason(example: Tensor, head_dim: Any) -> str | None:
    """Return why no kernel supports attention with the dtype and device of `example`, or None if one does."""
    if example.device.type not in ("cpu", "cuda", "meta"):
        return f"the kernels require a CPU or CUDA device, got {example.device}"
    return get_head_dim_unsupported_reason(example, head_dim)


def get_requested_backend() -> str:
    return backends.requested
