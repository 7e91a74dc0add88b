"""Replaces dropout on a CPU, where torch and Inductor generate the mask one element at a time.

On a GPU, Inductor fuses dropout into the neighboring kernels, so it is not replaced there.
"""

import contextlib
from collections.abc import Sequence

from torch import Tensor
from torch.fx import Graph, Node

import vgkern
from vgkern.compiler import ops
from vgkern.compiler.effects import Effects
from vgkern.compiler.nodes import (
    NoMatchError,
    bind_arguments,
    erase_unused,
    get_dim_order,
    get_dropout_p,
    get_input,
    get_number,
    get_op_name,
    get_tensor,
    insert_call,
    is_inplace,
    is_same_shape,
    replace_node,
)
from vgkern.compiler.strides import cast_like


def rewrite_dropout(graph: Graph, effects: Effects) -> None:
    for node in list(graph.nodes):
        if get_op_name(node) != "dropout" or is_inplace(node):
            continue
        with contextlib.suppress(NoMatchError):
            example = get_tensor(node)
            if example.is_cpu and example.dtype in ops.KERNEL_DTYPES and example.dim() > 0 and get_dropout_p(node) > 0:
                try:
                    _fuse_with_layer_norm(node, effects)
                except NoMatchError:
                    _fuse_with_activation(node, effects)


def run_dropout(x: Tensor, dropout_p: float, activation: str, dim_order: tuple[int, ...]) -> Tensor:
    """Return activation_dropout(x), as a tensor whose axes by decreasing stride are `dim_order`."""
    output = vgkern.activation_dropout(x.permute(dim_order), dropout_p, activation)
    return output.movedim(tuple(range(x.dim())), dim_order)


def _get_only_user(node: Node, name: str) -> Node:
    user = next(iter(node.users), None)
    if user is None or len(node.users) > 1 or get_op_name(user) != name or is_inplace(user):
        raise NoMatchError(f"expected an out-of-place `{name}` as the only user, got {list(node.users)}")
    return user


def _fuse_with_layer_norm(dropout: Node, effects: Effects) -> None:
    add = _get_only_user(dropout, "add")
    norm = _get_only_user(add, "layer_norm")
    left, right = bind_arguments(add, "input", "other")
    x, residual = get_input(dropout), right if left is dropout else left
    source, shape, weight, bias, eps = bind_arguments(
        norm, "input", "normalized_shape", weight=None, bias=None, eps=1e-5
    )
    examples = [get_tensor(node) for node in (x, residual, weight, bias) if node is not None]
    if (
        source is not add
        or residual is dropout
        or not isinstance(shape, Sequence)
        or len(shape) != 1
        or not is_same_shape(examples[0].shape, examples[1].shape)
        or any(example.dtype not in ops.KERNEL_DTYPES for example in examples)
    ):
        raise NoMatchError("expected LayerNorm(residual + dropout(x)) over the last axis")
    effects.check_same_mode([dropout, norm])
    effects.check_not_written_after(x, dropout, "x")
    effects.check_not_written_after(residual, add, "residual")
    arguments = x, residual, weight, bias, get_dropout_p(dropout), get_number(eps)
    replace_node(norm, cast_like(insert_call(norm, vgkern.dropout_add_layer_norm, *arguments), norm, norm))
    erase_unused([dropout, add])


def _fuse_with_activation(dropout: Node, effects: Effects) -> None:
    x, activation = get_input(dropout), "none"
    name = get_op_name(x)
    if name == "relu" or (name == "gelu" and x.kwargs.get("approximate", "none") == "none"):
        with contextlib.suppress(NoMatchError):
            _get_only_user(x, "dropout")
            effects.check_same_mode([x, dropout])
            if not is_inplace(x) and not effects.get_writers(get_input(x)):
                activation = name
    source = x if activation == "none" else get_input(x)
    dim_order = get_dim_order(get_tensor(dropout))
    replace_node(dropout, insert_call(dropout, run_dropout, source, get_dropout_p(dropout), activation, dim_order))
    if activation != "none":
        erase_unused([x])
