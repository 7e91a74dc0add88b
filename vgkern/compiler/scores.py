"""Matches the input of a softmax as scale * (query . key) plus masks."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from vgkern.compiler.layouts import VIEWS_AND_COPIES, get_input_axis, propagate_layout
from vgkern.compiler.nodes import (
    PRODUCTS,
    NoMatchError,
    bind_arguments,
    get_example,
    get_input,
    get_number,
    get_op_name,
    get_tensor,
    is_same_shape,
    is_tensor,
)
from vgkern.compiler.products import parse_product
from vgkern.compiler.runtime import Layout, Step, Tokens

# Bounds the search, which tries both operands of each sum.
_MAX_DEPTH = 16
# A finite fill value up to this one has weight 0 next to any unmasked score above -900.
_MAX_NEGLIGIBLE_FILL = -1000.0


class Scores(NamedTuple):
    query: Tokens
    key: Tokens
    layout: Layout
    nodes: tuple[Node, ...]  # from the product to the softmax's input
    scale: float = 1.0
    steps: tuple[Step, ...] = ()
    readers: tuple[Node, ...] = ()  # the node that reads each step's tensor
    row_max_nodes: tuple[Node, ...] = ()

    def append_step(self, reader: Node, op: str, tensor: Node, value: float = 1.0) -> "Scores":
        get_tensor(tensor)
        while get_op_name(tensor) in ("expand", "expand_as"):
            tensor = get_input(tensor)
        step = Step(op, tensor, value, self.layout)
        return self._replace(steps=(*self.steps, step), readers=(*self.readers, reader))

    def apply_scale(self, factor: float) -> "Scores":
        if not math.isfinite(factor) or (factor <= 0 and self.steps):
            raise NoMatchError(f"the masked scores are multiplied by {factor}, expected a finite positive factor")
        steps = tuple(step._replace(value=step.value * factor) for step in self.steps)
        return self._replace(scale=self.scale * factor, steps=steps)


class ScoreMatcher:
    """Matches scores. `constants` has the values of the nodes that do not depend on the graph's inputs."""

    def __init__(self, constants: Mapping[Node, Tensor]) -> None:
        self._constants = constants

    def match_softmax_input(self, node: Node, key_axis: int) -> Scores:
        scores = self._match_node(node, key_axis, _MAX_DEPTH)
        _check_finite_fills(scores)
        return scores

    def _match_node(self, node: Node, key_axis: int, depth: int) -> Scores:
        name = get_op_name(node)
        if name in PRODUCTS or (name == "linear" and _is_learned_query(node, key_axis)):
            return _match_product(node, key_axis)
        if depth == 0:
            raise NoMatchError(f"more than {_MAX_DEPTH} ops lie between the product and the softmax")

        def match_operand(operand: Any) -> Scores:
            if not is_same_shape(get_tensor(operand).shape, get_tensor(node).shape):
                raise NoMatchError(f"`{name}` broadcasts the scores")
            return self._match_node(operand, key_axis, depth - 1)

        if name in VIEWS_AND_COPIES:
            scores = self._match_node(get_input(node), get_input_axis(node, key_axis), depth - 1)
            scores = scores._replace(layout=propagate_layout(node, scores.layout))
        elif name in ("add", "sub"):
            scores = self._match_sum(node, key_axis, match_operand)
        elif name in ("mul", "div"):
            scores = self._match_scale(node, match_operand)
        elif name in ("masked_fill", "where"):
            scores = self._match_fill(node, match_operand)
        elif name == "linear":
            raise NoMatchError("the scores come from a linear layer, as in additive or deformable attention")
        elif node.op == "placeholder":
            raise NoMatchError("the scores are computed outside this graph")
        else:
            raise NoMatchError(f"`{name or node.target}` is applied to the scores")
        return scores._replace(nodes=(*scores.nodes, node))

    def _match_sum(self, node: Node, key_axis: int, match_operand: Callable[[Any], Scores]) -> Scores:
        left, right, alpha = bind_arguments(node, "input", "other", alpha=1)
        factor = get_number(alpha) * (1 if get_op_name(node) == "add" else -1)
        if factor == -1 and (row_max_nodes := _match_row_max(right, left, key_axis)):
            scores = match_operand(left)
            return scores._replace(row_max_nodes=(*scores.row_max_nodes, *row_max_nodes))
        if factor != 1:
            return match_operand(left).append_step(node, "add", right, factor)
        scores, bias = _match_either_operand(left, right, match_operand)
        return scores.append_step(node, "add", bias)

    def _match_scale(self, node: Node, match_operand: Callable[[Any], Scores]) -> Scores:
        left, right = bind_arguments(node, "input", "other")
        op = get_op_name(node)
        scores, factor = (
            _match_either_operand(left, right, match_operand) if op == "mul" else (match_operand(left), right)
        )
        if (number := self._get_scalar(factor)) is not None:
            return scores.apply_scale(number if op == "mul" else 1 / number if number else math.inf)
        if any(step.op not in ("mul", "div") for step in scores.steps):
            raise NoMatchError("the masked scores are scaled by a tensor")
        scores = scores.append_step(node, op, factor)
        if _varies_along_both_axes(scores.steps[-1], node):
            raise NoMatchError("the scores are scaled by a tensor that depends on both the query and the key")
        return scores

    def _match_fill(self, node: Node, match_operand: Callable[[Any], Scores]) -> Scores:
        op = "fill"
        if get_op_name(node) == "masked_fill":
            source, mask, fill_value = bind_arguments(node, "input", "mask", "value")
        else:
            if node.op == "call_method":
                fill_value, mask, source = bind_arguments(node, "input", "condition", "other")
            else:
                mask, fill_value, source = bind_arguments(node, "condition", "input", "other")
            if self._get_scalar(fill_value) is None:
                op, source, fill_value = "keep", fill_value, source
        value = self._get_scalar(fill_value)
        if value is None or not value < math.inf or get_tensor(mask).dtype != torch.bool:
            raise NoMatchError(
                "the scores must be masked with a bool mask and a constant below +inf,"
                f" got {getattr(get_example(mask), 'dtype', None)} and {'a tensor' if value is None else value}"
            )
        return match_operand(source).append_step(node, op, mask, value)

    def _get_scalar(self, node: Any) -> float | None:
        """Return the value of a number or of a constant with one element, or None for another tensor."""
        if not is_tensor(node):
            return float(get_number(node))
        constant = self._constants.get(node)
        return None if constant is None or constant.numel() != 1 else float(constant.item())


def _match_product(node: Node, key_axis: int) -> Scores:
    product = parse_product(node)
    output_labels = product.output.labels
    key_label = output_labels[key_axis]
    query, key = (product.left, product.right) if key_label in product.right.labels else (product.right, product.left)
    query_labels = [label for label in output_labels if label not in key.labels]
    if key_label in query.labels or not query_labels or isinstance(key_label, int):
        raise NoMatchError("the softmax is over a batch axis of the scores")
    query_label = query_labels[-1]
    leading_labels = [label for label in output_labels if label not in (query_label, key_label)]
    scores = Scores(
        query=Tokens(query.node, query.get_axes([*leading_labels, query_label, product.contracted])),
        key=Tokens(key.node, key.get_axes([*leading_labels, key_label, product.contracted])),
        layout=Layout(output_labels.index(query_label), key_axis, None),
        nodes=(node,),
    ).apply_scale(product.alpha)
    return scores if product.bias is None else scores.append_step(node, "add", product.bias, product.beta)


def _is_learned_query(linear: Node, key_axis: int) -> bool:
    """Return whether the rows of the weight are queries, as in attention pooling. Additive attention has a tanh."""
    return key_axis == get_tensor(linear).dim() - 2 and get_op_name(get_input(linear)) != "tanh"


def _match_either_operand(left: Any, right: Any, match_operand: Callable[[Any], Scores]) -> tuple[Scores, Any]:
    """Return the operand of a commutative op that matches as scores, and the other operand."""
    try:
        return match_operand(left), right
    except NoMatchError as left_error:
        try:
            return match_operand(right), left
        except NoMatchError:
            if is_tensor(left):
                raise left_error from None
            raise


def _match_row_max(node: Any, source: Node, key_axis: int) -> list[Node]:
    """Return the nodes that compute `node` as the maximum of `source` over keys, which does not change the softmax."""
    nodes = []
    while (name := get_op_name(node)) in ("detach", "values") or (name == "getitem" and _is_first_item(node)):
        nodes.append(node)
        node = get_input(node)
    if name not in ("max", "amax") or "other" in node.kwargs:
        return []
    argument, dim, keepdim = bind_arguments(node, "input", dim=None, keepdim=False)
    while get_op_name(argument) == "detach":
        nodes.append(argument)
        argument = get_input(argument)
    is_key_axis = dim in (key_axis, key_axis - get_tensor(source).dim())
    return [*nodes, node] if argument is source and is_key_axis and keepdim is True else []


def _is_first_item(node: Node) -> bool:
    return bool(node.args[1] == 0) and not is_tensor(node.args[0])


def _varies_along_both_axes(step: Step, reader: Node) -> bool:
    operand = get_tensor(step.tensor)
    shape = [1] * (get_tensor(reader).dim() - operand.dim()) + list(operand.shape)
    return not any(is_same_shape([shape[axis]], [1]) for axis in step.layout[:2])


def _check_finite_fills(scores: Scores) -> None:
    """Raise NoMatchError if a finite fill cannot be expressed as a bias.

    A fill that depends on both axes equals a bias only if its weight is 0 or it covers the whole row.
    """
    fills = [(step, reader) for step, reader in zip(scores.steps, scores.readers, strict=True) if step.is_finite_fill]
    if not any(_varies_along_both_axes(*fill) for fill in fills):
        return
    if any(step.op == "add" for step in scores.steps):
        raise NoMatchError("the scores have both an added bias and a finite fill that depends on query and key")
    if (value := max(step.value for step, _ in fills)) > _MAX_NEGLIGIBLE_FILL:
        raise NoMatchError(f"the scores are filled with {value:g}, expected at most {_MAX_NEGLIGIBLE_FILL:g}")
