"""A drop-in replacement for torch.nn.functional.scaled_dot_product_attention."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

import vgkern


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Compute vgkern.attention, with the signature of torch's function.

    Args:
        query: (..., queries, head_dim). The leading axes of query, key and value broadcast.
        key: (..., keys, head_dim).
        value: (..., keys, head_dim_v).
        attn_mask: broadcasts to (..., queries, keys). True attends; a float is added to the score.
        dropout_p: the dropout probability of the weights. It applies whenever it is above 0.
        is_causal: query i attends to keys 0 to i.
        scale: multiplies the scores; by default head_dim ** -0.5.
        enable_gqa: each head of key and value (axis -3) serves a group of consecutive query heads.

    Returns:
        (..., queries, head_dim_v). A query with no key gives zeros.
    """
    min_rank = 3 if enable_gqa else 2
    for name, tensor in ("query", query), ("key", key), ("value", value):
        if not isinstance(tensor, Tensor) or tensor.is_nested:
            actual_type = "a nested tensor" if isinstance(tensor, Tensor) else type(tensor).__name__
            raise TypeError(f"{name} must be a dense tensor, got {actual_type}")
        if tensor.dim() < min_rank:
            raise ValueError(f"{name} must have at least {min_rank} axes, got shape {tuple(tensor.shape)}")
    if enable_gqa:
        key, value = _repeat_heads("key", key, query.shape[-3]), _repeat_heads("value", value, query.shape[-3])
    leading_shape = query.shape[:-2]
    if query.dim() == key.dim() == value.dim() == 4 and leading_shape == key.shape[:2] == value.shape[:2]:
        return vgkern.attention(query, key, value, attn_mask, dropout_p, is_causal, scale)

    try:
        leading_shape = torch.broadcast_shapes(leading_shape, key.shape[:-2], value.shape[:-2])
    except RuntimeError:
        raise ValueError(
            "the leading axes of query, key and value must broadcast (for grouped heads, pass enable_gqa=True),"
            f" got shapes {tuple(query.shape)}, {tuple(key.shape)} and {tuple(value.shape)}"
        ) from None
    if isinstance(attn_mask, Tensor) and len(leading_shape) > 2 and attn_mask.dim() > 3:
        attn_mask = _flatten_mask(attn_mask, leading_shape)
    batch_shape = math.prod(leading_shape[:-1]), math.prod(leading_shape[-1:])
    query, key, value = (
        tensor.expand(*leading_shape, -1, -1).reshape(*batch_shape, *tensor.shape[-2:])
        for tensor in (query, key, value)
    )
    output = vgkern.attention(query, key, value, attn_mask, dropout_p, is_causal, scale)
    return output.reshape(*leading_shape, *output.shape[2:])


def _repeat_heads(name: str, tensor: Tensor, num_heads: int) -> Tensor:
    head_count = tensor.shape[-3]
    if head_count in (1, num_heads):
        return tensor
    if head_count == 0 or num_heads % head_count:
        raise ValueError(f"with enable_gqa, the head count of {name} must divide {num_heads}, got {head_count}")
    return tensor.repeat_interleave(num_heads // head_count, -3)


def _flatten_mask(mask: Tensor, leading_shape: Sequence[int]) -> Tensor:
    """Merge the mask's axes before the head axis into one batch axis."""
    try:
        return mask.expand(*leading_shape[:-1], *mask.shape[-3:]).flatten(0, -4)
    except RuntimeError:
        raise ValueError(
            f"attn_mask must broadcast to {tuple(leading_shape)} + (queries, keys), got shape {tuple(mask.shape)}"
        ) from None
