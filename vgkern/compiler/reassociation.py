"""Rewrites (A @ B) @ C as A @ (B @ C) where B is a softmax over its last axis, which makes B @ C an attention.

Context-query attention, as in QANet and VSLNet, has this form.
"""

import contextlib

import torch
from torch.fx import Graph, Node

from vgkern.compiler.effects import Effects
from vgkern.compiler.layouts import get_input_axis
from vgkern.compiler.nodes import (
    PERMUTES,
    NoMatchError,
    erase_unused,
    get_input,
    get_op_name,
    get_softmax_axis,
    get_tensor,
    insert_call,
    is_inplace,
    is_same_shape,
    replace_node,
)


def reassociate_products(graph: Graph, effects: Effects) -> None:
    for node in list(graph.nodes):
        if _is_matmul(node) and _is_matmul(inner_product := get_input(node)) and len(inner_product.users) == 1:
            with contextlib.suppress(NoMatchError):
                _reassociate_product(inner_product, node, effects)


def _is_matmul(node: Node) -> bool:
    return get_op_name(node) in ("matmul", "bmm") and len(node.args) == 2 and not node.kwargs and not is_inplace(node)


def _reassociate_product(inner_product: Node, outer_product: Node, effects: Effects) -> None:
    operands: list[Node] = [*inner_product.args, outer_product.args[1]]  # type: ignore[list-item]
    left, weights, value = operands
    source, axis = weights, get_tensor(weights).dim() - 1
    while get_op_name(source) in PERMUTES:
        source, axis = get_input(source), get_input_axis(source, axis)
    if get_op_name(source) != "softmax" or get_softmax_axis(source) != axis:
        return
    example = get_tensor(outer_product)
    if not all(
        get_tensor(operand).dim() == example.dim() and is_same_shape(get_tensor(operand).shape[:-2], example.shape[:-2])
        for operand in operands
    ):
        return
    effects.check_same_mode([inner_product, outer_product])
    for operand, description in (left, "the left operand"), (weights, "the weight matrix"):
        effects.check_not_written_after(operand, inner_product, description)
    attention_output = insert_call(outer_product, torch.matmul, weights, value)
    attention_output.meta["example_value"] = example.new_empty((*get_tensor(weights).shape[:-1], example.shape[-1]))
    replace_node(outer_product, insert_call(outer_product, torch.matmul, left, attention_output))
    erase_unused([inner_product])
