"""The dropout rate that an attention implementation applies. Some round it to a multiple of 1/16 or 1/256."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

MAX_RATE_ERROR = 0.005  # accepts rounding to a multiple of 1/256
_MAX_STANDARD_DEVIATIONS = 5


def check_dropout_rate(
    key_padding_mask: Tensor | None, dropout_p: float, attention_fn: Callable[..., Tensor], inputs: Sequence[Tensor]
) -> tuple[float, bool]:
    """Return the measured rate of `attention_fn(query, key, value)`, and whether it matches `dropout_p`.

    With zero scores and an identity matrix for value, output element [i, j] is zero only if weight [i, j] was dropped.
    """
    query, key, value = (torch.zeros_like(tensor) for tensor in inputs)
    value.diagonal(dim1=2, dim2=3).fill_(1)
    column_count = min(value.shape[2:])
    output = attention_fn(*(tensor.requires_grad_() for tensor in (query, key, value)))
    is_dropped = (output[..., :column_count] == 0).transpose(1, 3)  # [batch, columns, queries, heads]
    if key_padding_mask is not None:
        is_dropped = is_dropped[~key_padding_mask[:, :column_count]]
    rate = is_dropped.float().mean().item()
    standard_deviation = (dropout_p * (1 - dropout_p) / is_dropped.numel()) ** 0.5
    return rate, abs(rate - dropout_p) <= MAX_RATE_ERROR + _MAX_STANDARD_DEVIATIONS * standard_deviation
