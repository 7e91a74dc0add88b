"""The functions that a rewritten graph calls. Inductor traces through them, so their views cost nothing."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vgkern.compiler.ops import compute_attention


class Layout(NamedTuple):
    """The axes of a tensor of scores or weights. The axes other than these two are the leading axes."""

    query_axis: int
    key_axis: int
    leading_shape: tuple[int, ...] | None  # after a reshape, with at most one -1; None means the first product's


class Tokens(NamedTuple):
    """A query, key or value."""

    tensor: Any
    axes: tuple[int | None, ...]  # the source axes of (*leading, length, feature), with None for a broadcast axis


class Step(NamedTuple):
    """An elementwise op on the scores."""

    # "add": add value * tensor. "fill", "keep": write value where tensor is True, or False. "mul", "div": by tensor.
    op: str
    tensor: Any
    value: float
    layout: Any  # a Layout, which is a plain tuple in the graph because FX cannot print nested named tuples

    @property
    def is_finite_fill(self) -> bool:
        return self.op in ("fill", "keep") and self.value != -math.inf


def run_attention(
    query: Tokens,
    key: Tokens,
    value: Tokens,
    steps: Sequence[Step],
    *,
    scale: float,
    dropout_p: float,
    dtype: torch.dtype,
    num_heads: int | None,
    output_shape: tuple[int, ...] | None,
    key_offset: int | None,
    weights: str,
    weights_before_dropout: bool,
    weight_layouts: Sequence[Layout],
) -> tuple[Tensor, ...]:
    """Compute a matched attention.

    Returns the output as (*leading, queries, features), where `output_shape` is a Layout.leading_shape, followed by
    the weights: the mean over heads if `weights` is "averaged", and otherwise one tensor for each of `weight_layouts`.
    """
    queries, keys, values = (_arrange_axes(tokens) for tokens in (query, key, value))
    product_shape = tuple(torch.broadcast_shapes(queries.shape[:-2], keys.shape[:-2]))
    batch_shape = _get_batch_shape(product_shape, num_heads, has_masks=bool(steps))
    value_shape = _resolve_shape(output_shape, product_shape)
    queries, keys = (_reshape_batch(x, product_shape, batch_shape) for x in (queries, keys))
    values = _reshape_batch(values, value_shape, batch_shape)
    if key_offset is not None:  # the keys outside the slice take part in the softmax, with values of 0
        start = key_offset if values.shape[2] > 0 else 0
        values = F.pad(values, (0, 0, start, keys.shape[2] - start - values.shape[2]))

    steps = [_normalize_step(step, product_shape, batch_shape, queries.device) for step in steps]
    for step in steps:
        if step.op in ("mul", "div"):
            apply_factor = getattr(torch, step.op)
            if step.tensor.shape[3] == 1:
                queries = apply_factor(queries, step.tensor)
            else:
                keys = apply_factor(keys, step.tensor.mT)
    masks = [step for step in steps if step.op in ("add", "fill")]
    if any(step.is_finite_fill for step in masks):
        queries, keys, bias = _apply_finite_fills(queries, keys, masks)
        masks = [masks[0]._replace(op="add", tensor=bias, value=1.0)]
    padding = _combine_masks([step for step in masks if _is_key_padding(step.tensor)])
    mask = _combine_masks([step for step in masks if not _is_key_padding(step.tensor)])

    output, probabilities = compute_attention(
        *(x.to(dtype).expand(*batch_shape, -1, -1) for x in (queries, keys, values)),
        attn_mask=~mask if mask is not None and mask.dtype == torch.bool else mask,
        key_padding_mask=None if padding is None else padding[:, 0, 0].expand(batch_shape[0], keys.shape[2]),
        dropout_p=dropout_p,
        scale=scale,
        weights=weights,
        weights_before_dropout=weights_before_dropout,
    )
    output = output.reshape(*value_shape, *output.shape[2:])
    if weights == "averaged":
        return output, probabilities
    return output, *(
        probabilities.reshape(*_resolve_shape(layout.leading_shape, product_shape), *probabilities.shape[2:]).movedim(
            (-2, -1), layout[:2]
        )
        for layout in weight_layouts
    )


def restore_strides(tensor: Tensor, dim_order: tuple[int, ...]) -> Tensor:
    """Make `tensor` dense, with `dim_order` as its axes by decreasing stride. It copies only if they differ."""
    return tensor.permute(dim_order).contiguous().movedim(tuple(range(tensor.dim())), dim_order)


def _arrange_axes(tokens: Tokens) -> Tensor:
    tensor = tokens.tensor.permute([axis for axis in tokens.axes if axis is not None])
    return tensor[tuple(None if axis is None else slice(None) for axis in tokens.axes)]


def _resolve_shape(shape: tuple[int, ...] | None, product_shape: tuple[int, ...]) -> tuple[int, ...]:
    if shape is None:
        return product_shape
    return tuple(math.prod(product_shape) // -math.prod(shape) if size == -1 else size for size in shape)


def _get_batch_shape(product_shape: tuple[int, ...], num_heads: int | None, has_masks: bool) -> tuple[int, int]:
    """Split the leading axes into (batch_size, num_heads)."""
    if num_heads is not None:
        return math.prod(product_shape) // num_heads, num_heads
    if len(product_shape) == 1 and has_masks:  # key_padding_mask cannot vary over heads
        return product_shape[0], 1
    return math.prod(product_shape[:-1]), math.prod(product_shape[-1:])


def _reshape_batch(tensor: Tensor, leading_shape: tuple[int, ...], batch_shape: tuple[int, int]) -> Tensor:
    """Reshape `tensor`, which broadcasts to (*leading_shape, m, n), so that it broadcasts to (*batch_shape, m, n)."""
    if all(size == 1 for size in tensor.shape[:-2]):
        return tensor.reshape(1, 1, *tensor.shape[-2:])
    if len(leading_shape) == 2 and leading_shape[1] == batch_shape[1]:
        return tensor
    return tensor.expand(*leading_shape, -1, -1).reshape(*batch_shape, *tensor.shape[-2:])


def _normalize_step(
    step: Step, product_shape: tuple[int, ...], batch_shape: tuple[int, int], device: torch.device
) -> Step:
    """Make step.tensor broadcast to (batch, heads, queries, keys), and turn "keep" into "fill"."""
    leading_shape = _resolve_shape(Layout(*step.layout).leading_shape, product_shape)
    tensor = step.tensor.to(device)[(None,) * (len(leading_shape) + 2 - step.tensor.dim())]
    tensor = _reshape_batch(tensor.movedim(step.layout[:2], (-2, -1)), leading_shape, batch_shape)
    return step._replace(op="fill", tensor=~tensor) if step.op == "keep" else step._replace(tensor=tensor)


def _is_key_padding(mask: Tensor) -> bool:
    return mask.shape[1] == 1 and mask.shape[2] == 1


def _combine_masks(steps: Sequence[Step]) -> Tensor | None:
    """Return a bool mask that is True at masked keys if all `steps` fill with -inf, and otherwise an additive bias."""
    if not steps:
        return None
    if all(step.op == "fill" and not step.is_finite_fill for step in steps):
        return functools.reduce(torch.logical_or, [step.tensor for step in steps])
    bias = None
    for step in steps:
        if step.op == "fill":
            bias = step.tensor.new_zeros((), dtype=torch.float32) if bias is None else bias
            bias = torch.where(step.tensor, step.value, bias)
        else:
            term = step.tensor.float() if step.value == 1 else step.tensor.float() * step.value
            bias = term if bias is None else bias + term
    return bias


def _apply_finite_fills(queries: Tensor, keys: Tensor, steps: Sequence[Step]) -> tuple[Tensor, Tensor, Any]:
    """Return (queries, keys, bias) that express the finite fills in `steps` as an additive bias.

    A fill replaces a score, whereas a bias is added to it, so the product is zeroed wherever a fill has weight.
    """
    bias: Any = _combine_masks(steps)
    masks = [step.tensor for step in steps if step.is_finite_fill]
    if any(mask.shape[2] != 1 and mask.shape[3] != 1 for mask in masks):
        fill_mask = functools.reduce(torch.logical_or, [step.tensor for step in steps])
        row_is_filled = fill_mask.all(-1, keepdim=True)
        return torch.where(row_is_filled, 0, queries), keys, torch.where(fill_mask & ~row_is_filled, -math.inf, bias)
    for mask in masks:
        if mask.shape[3] == 1:
            queries = torch.where(mask, 0, queries)
        else:
            keys = torch.where(mask.mT, 0, keys)
    return queries, keys, bias


def run_multi_head_attention(
    tokens: Sequence[Tensor],
    projections: Sequence[Tensor],
    in_proj_bias: Tensor | None,
    out_proj: tuple[Tensor, Tensor | None],
    *,
    num_heads: int,
    key_padding_mask: Tensor | None,
    attn_mask: Tensor | None,
    is_causal: bool,
    dropout_p: float,
    weights: str,
) -> tuple[Tensor, Tensor | None]:
    """Compute F.multi_head_attention_forward on (length, batch, features) or unbatched `tokens`: query, key, value.

    `projections` has in_proj_weight, or one weight for each of `tokens`.
    """
    projected_tokens = _project_tokens(tokens, projections, in_proj_bias)
    is_batched = tokens[0].dim() == 3
    if not is_batched:
        projected_tokens = [x.unsqueeze(1) for x in projected_tokens]
        key_padding_mask = None if key_padding_mask is None else key_padding_mask.unsqueeze(0)
    if attn_mask is not None:
        attn_mask = ~attn_mask if attn_mask.dtype == torch.bool else attn_mask
        attn_mask = attn_mask if attn_mask.dim() == 2 else attn_mask.unflatten(0, (-1, num_heads))
    output, probabilities = compute_attention(
        *(x.unflatten(2, (num_heads, -1)).permute(1, 2, 0, 3) for x in projected_tokens),
        attn_mask=attn_mask,
        key_padding_mask=key_padding_mask,
        dropout_p=dropout_p,
        is_causal=is_causal,
        weights=weights,
    )
    output = F.linear(output.permute(2, 0, 1, 3).flatten(2).contiguous(), *out_proj)
    if is_batched:
        return output, probabilities
    return output.squeeze(1), None if probabilities is None else probabilities.squeeze(0)


def _project_tokens(tokens: Sequence[Tensor], projections: Sequence[Tensor], bias: Tensor | None) -> list[Tensor]:
    """Apply the input projections to `tokens`. Consecutive items that are the same tensor share one product."""
    group_sizes = [1]
    for index in 1, 2:
        if len(projections) == 1 and tokens[index] is tokens[index - 1]:
            group_sizes[-1] += 1
        else:
            group_sizes.append(1)
    row_count = sum(weight.shape[0] for weight in projections) // 3
    sizes = [group_size * row_count for group_size in group_sizes]
    weights = projections[0].split(sizes) if len(projections) == 1 else projections
    biases = [None] * len(group_sizes) if bias is None else bias.split(sizes)
    projected_tokens: list[Tensor] = []
    for group_size, weight, chunk_bias in zip(group_sizes, weights, biases, strict=True):
        projected_tokens += F.linear(tokens[len(projected_tokens)], weight, chunk_bias).chunk(group_size, -1)
    return projected_tokens
