"""Replaces attention that is written as two products around a softmax."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from vgkern.compiler import ops
from vgkern.compiler.effects import Effects, get_storage
from vgkern.compiler.nodes import (
    NoMatchError,
    erase_unused,
    get_data_users,
    get_input,
    get_op_name,
    get_softmax_axis,
    get_tensor,
    insert_call,
    is_inplace,
    replace_node,
)
from vgkern.compiler.runtime import run_attention
from vgkern.compiler.scores import ScoreMatcher, Scores
from vgkern.compiler.strides import cast_like, preserve_strides
from vgkern.compiler.weights import Output, Weights, match_head_reduction, match_outputs

# A node with the weights, and a user of it that is not part of the attention.
type WeightUse = tuple[Weights, Node]


def rewrite_softmax(softmax: Node, effects: Effects, constants: Mapping[Node, Tensor]) -> None:
    """Replace the attention around `softmax`. It raises NoMatchError before it changes the graph, if at all."""
    scores = ScoreMatcher(constants).match_softmax_input(get_input(softmax), get_softmax_axis(softmax))
    outputs = match_outputs(Weights(softmax, scores.layout))
    weights = {item.node: item for output in outputs for item in output.path}
    nodes = {*scores.nodes, *scores.row_max_nodes, *weights, *(output.node for output in outputs)}
    uses = [(item, user) for item in weights.values() for user in get_data_users(item.node) if user not in nodes]
    _check_weight_uses(outputs, uses)
    _check_effects(scores, outputs, nodes, effects)
    dtypes = [_get_compute_dtype(scores, output) for output in outputs]
    # The first call also returns the weights, so it precedes their first use.
    anchor = min([outputs[0].node, *(user for _, user in uses)])
    if not outputs[0].value.tensor < anchor:
        raise NoMatchError("the weights are used before the values are computed")

    dropout_nodes = [node for node in weights if get_op_name(node) == "dropout"]
    # Last to first, because the value of a later product may be the result of an earlier one.
    for output, dtype in reversed(list(zip(outputs[1:], dtypes[1:], strict=True))):
        _insert_attention(scores, output, dtype, [], output.node)
    _insert_attention(scores, outputs[0], dtypes[0], uses, anchor)
    for node in dropout_nodes:  # any remaining user reads only the shape
        node.replace_all_uses_with(get_input(node))
    erase_unused(nodes - {output.node for output in outputs})


def _check_weight_uses(outputs: Sequence[Output], uses: Sequence[WeightUse]) -> None:
    if len(outputs) > 1 and any(output.path[-1].dropout_p for output in outputs):
        raise NoMatchError("the weights have dropout and feed more than one product")
    if len({weights.dropout_p for weights, _ in uses}) > 1:
        raise NoMatchError("the weights are used both before and after dropout")
    if any(weights.key_offset is not None for weights, _ in uses):
        raise NoMatchError("a slice of the weights has a second consumer")


def _check_effects(scores: Scores, outputs: Sequence[Output], nodes: set[Node], effects: Effects) -> None:
    effects.check_same_mode(nodes)
    intermediates = nodes - {output.node for output in outputs}
    if any(writer not in intermediates for node in intermediates for writer in effects.get_writers(node)):
        raise NoMatchError("the scores or weights are modified in place by an op that is not a scale or a mask")
    # An in-place step is only removable if nothing else can observe its storage.
    written_storages = {get_storage(node) for node in intermediates if is_inplace(node)}
    for node in intermediates:
        if get_storage(node) not in written_storages:
            continue
        users = get_data_users(node)
        if len([user for user in users if user not in scores.row_max_nodes]) > 1 or not set(users) <= nodes:
            raise NoMatchError("the scores or weights are modified in place and have a second consumer")
    if any(is_inplace(node) and get_input(node) not in nodes for node in nodes):
        raise NoMatchError("the scores or the output are accumulated in place into another tensor")
    effects.check_not_written_after(scores.query.tensor, scores.nodes[0], "the query")
    effects.check_not_written_after(scores.key.tensor, scores.nodes[0], "the key")
    for step, reader in zip(scores.steps, scores.readers, strict=True):
        effects.check_not_written_after(step.tensor, reader, "a mask or scale")
    for output in outputs:
        effects.check_not_written_after(output.value.tensor, output.path[0].node, "the value")


def _get_compute_dtype(scores: Scores, output: Output) -> torch.dtype:
    products = [get_tensor(scores.nodes[0]), get_tensor(output.node)]
    highest_precision = max(products, key=lambda product: product.dtype.itemsize)
    if not all(product.is_floating_point() for product in products):
        raise NoMatchError(f"the scores must be floating point, got {products[0].dtype}")
    for node in *scores.nodes, *(weights.node for weights in output.path):
        dtype = get_tensor(node).dtype
        if dtype not in (torch.float32, torch.float64, *(product.dtype for product in products)):
            raise NoMatchError(
                f"the scores or weights are rounded to {dtype} between products in {highest_precision.dtype}"
            )
    head_dims = [get_tensor(tokens.tensor).shape[tokens.axes[-1] or 0] for tokens in (scores.key, output.value)]
    if reason := ops.get_unsupported_reason(highest_precision, torch.sym_max(*head_dims)):
        raise NoMatchError(reason)
    for name, node in ("score", scores.nodes[0]), ("key", scores.key.tensor), ("output", output.node):
        if get_tensor(node).numel() == 0:
            raise NoMatchError(f"the {name} tensor is empty, with shape {tuple(get_tensor(node).shape)}")
    return highest_precision.dtype


def _get_num_heads(scores: Scores) -> int | None:
    """Return the head count of a mask that is applied after the heads are unfolded from the batch axis."""
    shapes = [step.layout.leading_shape for step in scores.steps]
    return next((shape[1] for shape in shapes if shape and len(shape) == 2 and shape[1] != -1), None)


def _insert_attention(
    scores: Scores, output: Output, dtype: torch.dtype, uses: Sequence[WeightUse], anchor: Node
) -> None:
    reductions: list[Any] = [match_head_reduction(weights, user) for weights, user in uses]
    is_averaged = all(reductions) and len({reduction.num_heads for reduction in reductions}) == 1
    operand = output.path[-1]
    call = insert_call(
        anchor,
        run_attention,
        scores.query,
        scores.key,
        output.value,
        [step._replace(layout=tuple(step.layout)) for step in scores.steps],
        scale=scores.scale,
        dropout_p=operand.dropout_p,
        dtype=dtype,
        num_heads=reductions[0].num_heads if is_averaged else _get_num_heads(scores),
        output_shape=operand.layout.leading_shape,
        key_offset=operand.key_offset,
        weights="averaged" if is_averaged else "per head" if uses else "none",
        weights_before_dropout=bool(uses) and uses[0][0].dropout_p != operand.dropout_p,
        weight_layouts=() if is_averaged else tuple(weights.layout for weights, _ in uses),
    )
    results = [
        insert_call(anchor, operator.getitem, call, index) for index in range(2 if is_averaged else len(uses) + 1)
    ]
    if is_averaged:
        for (_, user), (reduction, num_heads) in zip(uses, reductions, strict=True):
            result = cast_like(results[1], reduction, reduction)
            factor = num_heads if get_op_name(reduction) == "sum" else 1
            views = _list_nodes_between(user, reduction)
            replace_node(reduction, insert_call(reduction, operator.mul, result, factor))
            erase_unused(views)
    else:
        for (weights, user), result in zip(uses, results[1:], strict=True):
            result = cast_like(result, weights.node, user)
            user.replace_input_with(weights.node, result)
            preserve_strides(result)
    result = cast_like(insert_call(output.node, torch.permute, results[0], output.axes), output.node, output.node)
    replace_node(output.node, result)
    preserve_strides(result)


def _list_nodes_between(first_node: Node, last_node: Node) -> list[Node]:
    """Return the chain of single-user nodes from `first_node` up to, and not including, `last_node`."""
    return (
        [] if first_node is last_node else [first_node, *_list_nodes_between(next(iter(first_node.users)), last_node)]
    )
