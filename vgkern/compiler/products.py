"""Parses every form of a matrix product as an einsum."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch.fx import Node

from vgkern.compiler.nodes import NoMatchError, bind_arguments, get_number, get_op_name, get_tensor, is_same_shape

# A letter of the equation, or the negative index of an axis that the ellipsis covers.
type Label = str | int


class Operand(NamedTuple):
    node: Node
    labels: list[Label]

    def get_axes(self, labels: Sequence[Label]) -> tuple[int | None, ...]:
        """Return the axis of each label, or None where this operand broadcasts."""
        return tuple(self.labels.index(label) if label in self.labels else None for label in labels)

    def get_size(self, label: Label) -> Any:
        return get_tensor(self.node).shape[self.labels.index(label)]


class Product(NamedTuple):
    """output = alpha * (left x right, summed over `contracted`) + beta * bias."""

    left: Operand
    right: Operand
    output: Operand
    contracted: Label
    bias: Node | None
    alpha: float
    beta: float


def parse_product(node: Node) -> Product:
    name, equation, bias, alpha, beta = get_op_name(node), "...ij,...jk->...ik", None, 1, 0
    if name == "einsum":
        equation, *operands = node.args  # type: ignore[assignment]
        operands = list(operands[0]) if operands and isinstance(operands[0], Sequence) else operands
        if not isinstance(equation, str) or len(operands) != 2 or "->" not in equation:
            raise NoMatchError(f"`einsum` must have two operands and an explicit output, got {equation!r}")
    elif name == "baddbmm":
        bias, *operands, beta, alpha = bind_arguments(node, "input", "batch1", "batch2", beta=1, alpha=1)
    elif name == "linear":
        *operands, linear_bias = bind_arguments(node, "input", "weight", bias=None)
        equation = "...ij,kj->...ik"
        if linear_bias is not None:
            raise NoMatchError("the scores come from a linear layer with a bias")
    elif name == "tensordot":
        *operands, dims = bind_arguments(node, "a", "b", dims=2)
        if dims != 1 or get_tensor(operands[1]).dim() != 2:
            raise NoMatchError(
                f"`tensordot` must have dims=1 and a matrix as its second operand, got dims={dims}"
                f" and {get_tensor(operands[1]).dim()} axes"
            )
    else:
        operands = bind_arguments(node, "input", "other" if name == "matmul" else "mat2")
    subscripts = equation.replace(" ", "").replace("->", ",").split(",")
    left, right, output = map(_label_axes, [*operands, node], subscripts)
    contracted_labels = {*left.labels, *right.labels} - {*output.labels}
    if len(contracted_labels) != 1 or not contracted_labels <= {*left.labels} & {*right.labels}:
        raise NoMatchError(f"`{name}` must sum over exactly one axis that both operands share, got {equation!r}")
    (label,) = contracted_labels
    if not is_same_shape([left.get_size(label)], [right.get_size(label)]):
        raise NoMatchError(f"`{name}` broadcasts the axis that it sums over")
    beta = get_number(beta)
    return Product(left, right, output, label, bias if beta else None, get_number(alpha), beta)


def _label_axes(node: Any, subscript: str) -> Operand:
    leading_letters, _, trailing_letters = subscript.partition("...")
    rank = get_tensor(node).dim()
    labels: list[Label] = [
        *leading_letters,
        *range(len(leading_letters + trailing_letters) - rank, 0),
        *trailing_letters,
    ]
    if len(set(labels)) != rank or len(labels) != rank:
        raise NoMatchError(
            f"a product has a vector or a diagonal as an operand: subscript {subscript!r} for {rank} axes"
        )
    return Operand(node, labels)
