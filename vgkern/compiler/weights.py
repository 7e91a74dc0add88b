"""Matches the path from a softmax to its product with the values."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.fx import Node

from vgkern.compiler.layouts import VIEWS_AND_COPIES, get_leading_shape, propagate_layout
from vgkern.compiler.nodes import (
    PRODUCTS,
    RESHAPES,
    NoMatchError,
    bind_arguments,
    get_data_users,
    get_dropout_p,
    get_input,
    get_op_name,
    get_tensor,
    is_same_shape,
)
from vgkern.compiler.products import parse_product
from vgkern.compiler.runtime import Layout, Tokens


class Weights(NamedTuple):
    """A node that holds the attention weights."""

    node: Node
    layout: Layout
    dropout_p: float = 0.0
    key_offset: int | None = None  # the first key, after a slice of the key axis


class Output(NamedTuple):
    node: Node
    axes: tuple[int, ...]  # permutes (*leading, query, feature) into the product's axes
    value: Tokens
    path: tuple[Weights, ...]  # from the softmax to the product's operand


class HeadReduction(NamedTuple):
    """A sum or mean of the weights over heads."""

    node: Node
    num_heads: int


def match_outputs(softmax: Weights) -> list[Output]:
    """Return every product of `softmax` with values, in graph order. Raise NoMatchError if there is none."""
    errors: list[NoMatchError] = []
    outputs = sorted(_search_products((softmax,), errors), key=lambda output: output.node)
    if not outputs:
        raise errors[0] if errors else NoMatchError("the weights are not multiplied by values in this graph")
    return outputs


def _search_products(path: tuple[Weights, ...], errors: list[NoMatchError]) -> Iterator[Output]:
    for user in get_data_users(path[-1].node):
        try:
            if get_op_name(user) in PRODUCTS:
                yield _match_product(user, path)
            elif user.op != "output":
                yield from _search_products((*path, _propagate_weights(path[-1], user)), errors)
        except NoMatchError as error:
            errors.append(error)


def _propagate_weights(weights: Weights, user: Node) -> Weights:
    name = get_op_name(user)
    if get_input(user) is weights.node:
        if name in VIEWS_AND_COPIES:
            return weights._replace(node=user, layout=propagate_layout(user, weights.layout))
        if name == "dropout" and not (weights.dropout_p and get_dropout_p(user)):
            return weights._replace(node=user, dropout_p=weights.dropout_p or get_dropout_p(user))
        if name == "getitem":
            return weights._replace(node=user, key_offset=(weights.key_offset or 0) + _get_key_offset(user, weights))
    raise NoMatchError(f"`{name or user.target}` is applied to the weights")


def _get_key_offset(node: Node, weights: Weights) -> int:
    index: Any = node.args[1]
    items = list(index) if isinstance(index, tuple) else [index]
    rank = get_tensor(weights.node).dim()
    ellipsis_index = items.index(...) if ... in items else len(items)
    items[ellipsis_index : ellipsis_index + 1] = [slice(None)] * (rank - len(items) + (... in items))
    if len(items) == rank and all(isinstance(item, slice) for item in items):
        key_slice = items.pop(weights.layout.key_axis)
        start = key_slice.start or 0
        if (
            all(item == slice(None) for item in items)
            and key_slice.step in (None, 1)
            and type(start) is int
            and start >= 0
        ):
            return start
    raise NoMatchError(f"the weights are indexed by something other than a range of keys: {index}")


def _match_product(node: Node, path: tuple[Weights, ...]) -> Output:
    product, (weights_node, layout, *_) = parse_product(node), path[-1]
    weights, value = (product.left, product.right)[:: 1 if product.left.node is weights_node else -1]
    if product.bias is not None or product.alpha != 1 or weights.node is not weights_node or value.node is weights_node:
        raise NoMatchError(
            f"the product of weights and values has a bias or a factor: bias={product.bias}, alpha={product.alpha}"
        )
    query_label, key_label = weights.labels[layout.query_axis], weights.labels[layout.key_axis]
    if key_label != product.contracted or query_label in value.labels:
        raise NoMatchError("the softmax is not over the axis that the product with the values sums over")
    leading_labels = [label for label in weights.labels if label not in (query_label, key_label)]
    feature_labels = [label for label in value.labels if label not in weights.labels]
    leading_shape = [product.output.get_size(label) for label in leading_labels]
    if len(feature_labels) != 1 or not is_same_shape(leading_shape, get_leading_shape(weights_node, layout)):
        raise NoMatchError("the product with the values broadcasts the weights")
    labels = [*leading_labels, query_label, *feature_labels]
    return Output(
        node=node,
        axes=tuple(labels.index(label) for label in product.output.labels),
        value=Tokens(value.node, value.get_axes([*leading_labels, key_label, *feature_labels])),
        path=path,
    )


def match_head_reduction(weights: Weights, user: Node) -> HeadReduction | None:
    """Match `user` as a reduction of (batch, heads, queries, keys) over heads, or as a reshape that leads to one."""
    try:
        while get_op_name(user) in RESHAPES and len(user.users) == 1:
            weights, user = _propagate_weights(weights, user), next(iter(user.users))
        if get_op_name(user) not in ("sum", "mean"):
            return None
        _, dim = bind_arguments(user, "input", "dim")
    except NoMatchError:
        return None
    shape = get_tensor(weights.node).shape
    is_head_axis = len(shape) == 4 and weights.layout[:2] == (2, 3) and dim in (1, -3)
    return HeadReduction(user, int(shape[1])) if is_head_axis else None
