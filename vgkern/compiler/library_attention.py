"""Replaces calls of torch's attention functions, and drops unused weights from calls of vgkern's."""

import inspect
import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from vgkern.compiler import ops
from vgkern.compiler.nodes import (
    NoMatchError,
    bind_arguments,
    get_example,
    get_number,
    get_tensor,
    insert_call,
    replace_node,
)
from vgkern.compiler.private_api import get_schema
from vgkern.compiler.runtime import run_multi_head_attention
from vgkern.compiler.strides import cast_like, preserve_strides
from vgkern.sdpa import scaled_dot_product_attention


def rewrite_sdpa(node: Node) -> None:
    *tensors, dropout_p, is_causal, scale, enable_gqa = bind_arguments(
        node, "query", "key", "value", attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False
    )
    query, _, value, *_ = (get_tensor(tensor) for tensor in tensors if tensor is not None)
    _check_kernel_support(node, torch.sym_max(query.shape[-1], value.shape[-1]))
    call = insert_call(
        node,
        scaled_dot_product_attention,
        *tensors,
        get_number(dropout_p),
        get_number(is_causal),
        scale=None if scale is None else get_number(scale),
        enable_gqa=get_number(enable_gqa),
    )
    replace_node(node, call)
    preserve_strides(call)


def rewrite_multi_head_attention(node: Node) -> None:
    bound_arguments = inspect.signature(F.multi_head_attention_forward).bind(*node.args, **node.kwargs)
    bound_arguments.apply_defaults()
    arguments: dict[str, Any] = bound_arguments.arguments
    for name in "bias_k", "bias_v", "add_zero_attn", "static_k", "static_v":
        if arguments[name]:
            raise NoMatchError(f"multi_head_attention_forward is called with {name}")
    for argument in node.all_input_nodes:
        if isinstance(get_example(argument), torch.Tensor):
            get_tensor(argument)
    num_heads = get_number(arguments["num_heads"])
    _check_kernel_support(get_example(node)[0], get_tensor(arguments["query"]).shape[-1] // num_heads)
    need_weights, is_averaged = get_number(arguments["need_weights"]), get_number(arguments["average_attn_weights"])
    weight_users = _get_item_users(node, 1) if need_weights else []
    # torch ignores attn_mask in favor of the is_causal hint in this case only.
    is_causal = bool(get_number(arguments["is_causal"])) and arguments["key_padding_mask"] is None and not need_weights
    prefixes = "qkv" if arguments["use_separate_proj_weight"] else ["in"]
    call = insert_call(
        node,
        run_multi_head_attention,
        [arguments[name] for name in ("query", "key", "value")],
        [arguments[f"{prefix}_proj_weight"] for prefix in prefixes],
        arguments["in_proj_bias"],
        (arguments["out_proj_weight"], arguments["out_proj_bias"]),
        num_heads=num_heads,
        key_padding_mask=arguments["key_padding_mask"],
        attn_mask=None if is_causal else arguments["attn_mask"],
        is_causal=is_causal,
        dropout_p=get_number(arguments["dropout_p"]) if get_number(arguments["training"]) else 0.0,
        weights="none" if not weight_users else "averaged" if is_averaged else "per head",
    )
    replace_node(node, call)
    for user in weight_users:  # under CUDA autocast, torch returns the weights in float32
        if user.target is operator.getitem:
            replace_node(user, cast_like(insert_call(user, operator.getitem, call, 1), user, user))


def drop_unused_weights(node: Node) -> None:
    """Set weights="none" in a call of vgkern's attention op whose weights have no user."""
    argument_names = [argument.name for argument in get_schema(ops.ATTENTION_OP).arguments]
    result_names = [result.name for result in get_schema(ops.ATTENTION_OP).returns]
    if not _get_item_users(node, result_names.index("weights")):
        node.update_arg(argument_names.index("weights"), "none")


def _get_item_users(node: Node, index: int) -> list[Node]:
    """Return the users that may read item `index` of the tuple `node`."""
    return [user for user in node.users if user.target is not operator.getitem or user.args[1] == index]


def _check_kernel_support(output: Any, head_dim: Any) -> None:
    if reason := ops.get_unsupported_reason(get_tensor(output), head_dim):
        raise NoMatchError(reason)
