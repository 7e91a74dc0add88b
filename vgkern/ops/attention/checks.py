"""Validation of the attention ops' arguments, and their conversion to the backends' dtypes."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from vgkern.ops import backends
from vgkern.ops.attention.params import NO_LIMIT, QKV_FIELDS, Inputs, Options, split_problems
from vgkern.ops.attention_loss.windows import check_windows
from vgkern.ops.backends import KERNEL_DTYPES
from vgkern.ops.checks import (
    check_broadcasts,
    check_floating,
    check_tensor,
    is_causal_bias,
    validate_dropout_p,
    validate_number,
)
from vgkern.ops.precision import cast_to_autocast_dtype, cast_to_dtype, get_autocast_dtype
from vgkern.ops.private_api import overrides_torch_functions

MAX_TRITON_HEAD_DIM = 128

_NAMES = ("query", "key", "value")
_X_NAMES, _Y_NAMES = (tuple(f"{side}'s {name}" for name in _NAMES) for side in ("x_qkv", "y_qkv"))


def validate_inputs(options: Options, inputs: Inputs) -> Options:
    qkv_tensors = [inputs.query, inputs.key, inputs.value]
    if options.co_attention:
        qkv_tensors += [inputs.y_query, inputs.y_key, inputs.y_value]
    _check_qkv(options, qkv_tensors, _X_NAMES + _Y_NAMES if options.co_attention else _NAMES)
    x_to_y, *y_to_x = split_problems(options, None, inputs)
    if not y_to_x:
        _check_shapes_match(x_to_y.tensors, _NAMES)
    else:
        _check_shapes_match(x_to_y.tensors, (_X_NAMES[0], *_Y_NAMES[1:]))
        _check_shapes_match(y_to_x[0].tensors, (_Y_NAMES[0], *_X_NAMES[1:]))
        for names, problem, opposite_problem in (_X_NAMES, x_to_y, y_to_x[0]), (_Y_NAMES, y_to_x[0], x_to_y):
            query, key = problem.tensors.query, opposite_problem.tensors.key
            if query.shape[:3] != key.shape[:3]:
                raise ValueError(
                    f"{names[0]} and key must share batch, heads and length, got {tuple(query.shape)}"
                    f" and {tuple(key.shape)}"
                )
    check_masks(options, inputs, x_to_y.scores_shape)
    return validate_options(options)


def validate_options(options: Options) -> Options:
    dropout_p = validate_dropout_p(options.dropout_p)
    scale = None if options.scale is None else validate_number("scale", options.scale)
    return options._replace(dropout_p=dropout_p, causal=bool(options.causal), scale=scale)


def set_window_size(options: Options, window_size: Any) -> Options:
    try:
        left, right = (NO_LIMIT if side is None else operator.index(side) for side in window_size)
    except (TypeError, ValueError):
        raise TypeError(
            f"window_size must be a (left, right) pair of integers, such as (9, 9) for 19 keys, got {window_size!r}"
        ) from None
    if left < NO_LIMIT or right < NO_LIMIT:
        raise ValueError(f"each side of window_size must be 0 or more, or None or -1 for no limit, got {window_size!r}")
    return options._replace(keys_before=left, keys_after=right)


def check_masks(options: Options, inputs: Inputs, scores_shape: tuple[int, int, int, int]) -> None:
    batch_size, _, seqlen_q, seqlen_k = scores_shape
    device = inputs.query.device
    for name, padding, length in (
        ("x_padding_mask", inputs.query_padding, seqlen_q),
        ("y_padding_mask" if options.co_attention else "key_padding_mask", inputs.padding, seqlen_k),
    ):
        if padding is not None:
            _check_mask(name, padding, device)
            if padding.shape != (batch_size, length):
                raise ValueError(f"{name} must be (batch, length) = {batch_size, length}, got {tuple(padding.shape)}")
    if inputs.mask is not None:
        _check_mask("attn_mask", inputs.mask, device)
        check_broadcasts("attn_mask", inputs.mask, scores_shape, "(batch, heads, queries, keys)")
    if inputs.windows is not None:
        check_windows(inputs.windows, batch_size, seqlen_q, device)


def _check_same_dtype(tensors: dict[str, Tensor]) -> None:
    """Check that all tensors are floating point, with the same dtype after autocast."""
    for name, tensor in tensors.items():
        check_floating(name, tensor)
    (first_name, first_tensor), *other_tensors = tensors.items()
    for name, tensor in other_tensors:
        if get_autocast_dtype(tensor) != get_autocast_dtype(first_tensor):
            raise TypeError(
                f"{first_name} and {name} must have the same dtype, got {first_tensor.dtype} and {tensor.dtype}"
            )


def convert_inputs(options: Options, inputs: Inputs) -> Inputs:
    if inputs.padding is None and inputs.mask is not None and not options.heads and inputs.mask.shape[1:-1] == (1, 1):
        # SDPA callers pass a padding mask as [batch_size, 1, 1, seqlen_k], and key_padding_mask is the faster path.
        padding = (~inputs.mask if inputs.mask.dtype == torch.bool else inputs.mask)[:, 0, 0]
        inputs = inputs._replace(padding=padding.expand(inputs.key.shape[0], inputs.key.shape[2]), mask=None)
    qkv_tensors = {name: cast_to_autocast_dtype(getattr(inputs, name)) for name in QKV_FIELDS}
    return inputs._replace(**qkv_tensors, **convert_masks(inputs, qkv_tensors["query"].dtype))


def convert_masks(inputs: Any, dtype: torch.dtype) -> dict[str, Any]:
    """Return casts of the masks and windows whose dtypes the kernels do not support. `dtype` is the query's."""
    converted_masks = {} if inputs.windows is None else {"windows": cast_to_dtype(inputs.windows, torch.int64)}
    for name in "padding", "query_padding", "mask":
        mask = getattr(inputs, name, None)
        if mask is not None and mask.dtype != torch.bool and mask.dtype not in KERNEL_DTYPES:
            converted_masks[name] = cast_to_dtype(mask, torch.promote_types(dtype, torch.float32))
    return converted_masks


def get_unsupported_reason(options: Options, inputs: Inputs) -> str | None:
    head_dims = [
        tensor.shape[3]
        for problem in split_problems(options, None, inputs)
        for tensor in (problem.tensors.key, problem.tensors.value)
    ]
    return get_head_dim_unsupported_reason(inputs.query, max(head_dims))


def get_head_dim_unsupported_reason(query: Tensor, head_dim: int) -> str | None:
    return backends.get_row_kernel_unsupported_reason(
        [query], head_dim, max_triton_size=MAX_TRITON_HEAD_DIM, size_name="head_dim"
    )


def resolve_attn_mask(mask: Any, is_causal: bool, query: Tensor) -> tuple[Any, bool]:
    """Return (attn_mask, is_causal), with a dense mask or None, equivalent to what SDPA does with `mask`."""
    if is_causal_bias(mask):
        seqlen_q, seqlen_k = mask.seq_len_q, mask.seq_len_kv
        if seqlen_q == seqlen_k or mask.variant.name == "UPPER_LEFT":
            return None, True
        check_tensor("query", query)
        full_mask = torch.ones(seqlen_q, seqlen_k, dtype=torch.bool, device=query.device)
        return full_mask.tril(seqlen_k - seqlen_q), is_causal
    if isinstance(mask, Tensor) and overrides_torch_functions(mask):
        raise TypeError(
            f"attn_mask must be an ordinary tensor or one of torch's causal biases, got a {type(mask).__name__},"
            " a tensor subclass whose memory may not hold its values"
        )
    return mask, is_causal


def _check_qkv(options: Options, tensors: Sequence[Any], names: Sequence[str]) -> None:
    check_tensor(names[0], tensors[0])
    tensors_by_name = {
        name: tensor for name, tensor in zip(names, tensors, strict=True) if tensor is not None or not options.heads
    }
    for name, tensor in tensors_by_name.items():
        check_tensor(name, tensor, tensors[0].device)
        if not options.heads and (tensor.dim() != 4 or tensor.shape[3] == 0):
            raise ValueError(f"{name} must be (batch, heads, length, dim) with dim > 0, got {tuple(tensor.shape)}")
    _check_same_dtype(tensors_by_name)


def _check_shapes_match(tensors: Inputs, names: Sequence[str]) -> None:
    key, value = tensors.key, tensors.value
    batch_size, num_heads, _, head_dim = tensors.query.shape
    seqlen_k = key.shape[2]
    if key.shape != (batch_size, num_heads, seqlen_k, head_dim):
        raise ValueError(
            f"{names[1]} must be ({batch_size}, {num_heads}, keys, {head_dim}) to match {names[0]},"
            f" got {tuple(key.shape)}"
        )
    if value.shape[:3] != (batch_size, num_heads, seqlen_k):
        raise ValueError(
            f"{names[2]} must be ({batch_size}, {num_heads}, {seqlen_k}, dim) to match {names[1]},"
            f" got {tuple(value.shape)}"
        )


def _check_mask(name: str, mask: Tensor, device: torch.device) -> None:
    check_tensor(name, mask, device)
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise TypeError(f"{name} must be bool or floating point, got {mask.dtype}")
