"""Tracks the query and key axes of the scores and weights through views and copies."""

from typing import Any

from torch.fx import Node

from vgkern.compiler.nodes import (
    COPIES,
    PERMUTES,
    RESHAPES,
    NoMatchError,
    get_input,
    get_op_name,
    get_permutation,
    get_tensor,
    is_inplace,
    is_same_shape,
)
from vgkern.compiler.runtime import Layout

VIEWS_AND_COPIES = RESHAPES | PERMUTES | COPIES


def get_leading_shape(node: Node, layout: Layout) -> list[Any]:
    return [size for axis, size in enumerate(get_tensor(node).shape) if axis not in layout[:2]]


def get_input_axis(node: Node, axis: int) -> int:
    """Return the input axis of a view or copy that becomes its output axis `axis`."""
    if get_op_name(node) in PERMUTES:
        return get_permutation(node)[axis]
    return axis + get_tensor(get_input(node)).dim() - get_tensor(node).dim()


def propagate_layout(node: Node, layout: Layout) -> Layout:
    """Return the layout of a view or copy, given that of its input."""
    name, source, result = get_op_name(node), get_tensor(get_input(node)), get_tensor(node)
    if is_inplace(node):
        raise NoMatchError(f"`{name}` changes the shape of the scores or weights in place")
    if not result.is_floating_point() or result.device != source.device:
        raise NoMatchError(f"`{name}` converts the scores or weights to {result.dtype} on {result.device}")
    if name in COPIES:
        return layout
    if name in PERMUTES:
        axes = get_permutation(node)
        leading_axes = [axis for axis in axes if axis not in layout[:2]]
        if leading_axes != sorted(leading_axes):
            raise NoMatchError(f"`{name}` reorders the batch and head axes of the scores or weights")
        return Layout(axes.index(layout.query_axis), axes.index(layout.key_axis), layout.leading_shape)
    keeps_matrices = min(layout[:2]) == source.dim() - 2 and is_same_shape(source.shape[-2:], result.shape[-2:])
    if not keeps_matrices or result.dtype != source.dtype:
        raise NoMatchError(f"`{name}` changes the query or key axis of the scores or weights")
    if is_same_shape(source.shape, result.shape):
        return layout
    leading_shape = tuple(size if isinstance(size, int) else -1 for size in map(_simplify_size, result.shape[:-2]))
    if leading_shape.count(-1) > 1:
        raise NoMatchError(f"`{name}` splits the batch into more than one axis of dynamic size")
    offset = result.dim() - source.dim()
    return Layout(layout.query_axis + offset, layout.key_axis + offset, leading_shape)


def _simplify_size(size: Any) -> Any:
    """Return `size` as an int if the guards have specialized it, and otherwise unchanged."""
    return size if isinstance(size, int) or not size.node.expr.is_number else int(size)
