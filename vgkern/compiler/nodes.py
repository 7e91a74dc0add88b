"""Queries and edits on the nodes of Dynamo's graph, independent of how an op is spelled."""

import operator
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from vgkern.compiler.private_api import FakeTensor, guard_scalar, statically_known_true

RESHAPES = frozenset({"view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze"})
PERMUTES = frozenset({"permute", "transpose", "t", "mT", "T"})
# These keep every value, up to rounding.
COPIES = frozenset({"contiguous", "clone", "to", "type", "type_as", "float", "double", "half", "bfloat16"})
PRODUCTS = frozenset({"matmul", "bmm", "mm", "baddbmm", "einsum", "tensordot"})
# Unless in place, these have no side effect.
PURE_OPS = (
    RESHAPES
    | PERMUTES
    | COPIES
    | PRODUCTS
    | {"add", "sub", "mul", "div", "sum", "mean", "max", "amax", "values", "detach", "getitem", "stack", "cat"}
    | {"size", "shape", "expand", "expand_as", "repeat", "masked_fill", "where", "softmax", "dropout", "relu", "gelu"}
)

_TORCH_MODULES = ("torch", "torch.functional", "torch.nn.functional", "torch.special", "torch._C._nn", "_operator")
_INPLACE_OPERATORS = {
    getattr(operator, f"i{name}"): name
    for name in "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split()  # noqa: SIM905
}
_SYNONYMS = {
    "truediv": "div",
    "true_divide": "div",
    "divide": "div",
    "multiply": "mul",
    "subtract": "sub",
    "swapaxes": "transpose",
    "swapdims": "transpose",
}
_LIBRARY_DIRECTORIES = (Path(torch.__file__).parent, Path(__file__).parents[1])


class NoMatchError(Exception):
    """A rewrite does not apply. The message is the reason that vgkern.explain reports."""


def get_op_name(node: Any) -> str:
    """Return one name for an op's function, method, operator and in-place forms, or "" if it is not a torch op."""
    name = _get_spelled_name(node)
    name = _INPLACE_OPERATORS.get(node.target, name.strip("_")) if name else ""
    return _SYNONYMS.get(name, name)


def _get_spelled_name(node: Any) -> str:
    if not isinstance(node, Node) or node.op not in ("call_method", "call_function"):
        return ""
    if isinstance(node.target, str):
        return node.target
    if node.target in (torch.ops.aten.mT, torch.ops.aten.mT.default):
        return "mT"
    if node.target is getattr:
        return str(node.args[1])
    return getattr(node.target, "__name__", "") if getattr(node.target, "__module__", None) in _TORCH_MODULES else ""


def is_inplace(node: Node) -> bool:
    """Return whether `node` is a torch op that writes to its first argument."""
    name = _get_spelled_name(node)
    if not name:
        return False
    if node.target in _INPLACE_OPERATORS or name in ("setitem", "__setitem__") or re.fullmatch(r"__i\w+__", name):
        return name not in ("__invert__", "__int__", "__index__")
    if name.endswith("_"):
        return not name.endswith("__") and node.target not in (operator.and_, operator.or_, operator.not_)
    code = getattr(node.target, "__code__", None)
    positional_arguments = dict(zip(code.co_varnames, node.args, strict=False)) if code else {}
    return bool((positional_arguments | dict(node.kwargs)).get("inplace"))


def get_example(node: Any) -> Any:
    """Return the fake tensor or symbolic number that Dynamo traced for `node`. A literal is returned unchanged."""
    return node.meta.get("example_value") if isinstance(node, Node) else node


def is_tensor(node: Any) -> bool:
    return isinstance(get_example(node), Tensor)


def get_tensor(node: Any) -> Tensor:
    """Return the example value of a node that must be a dense tensor of the base class."""
    example = get_example(node)
    if type(example) is not FakeTensor or example.layout != torch.strided or example.is_nested:
        raise NoMatchError(f"expected a dense tensor, got {type(example).__name__}")
    return example


def get_number(node: Any) -> Any:
    """Return the value of a scalar argument. A symbolic one is specialized, which adds a guard."""
    example = get_example(node)
    if isinstance(example, bool | int | float):
        return example
    if isinstance(example, torch.SymInt | torch.SymFloat | torch.SymBool) and example.node.has_hint():
        return guard_scalar(example)
    raise NoMatchError(f"expected a number that is known at compile time, got {type(example).__name__}")


def bind_arguments(node: Node, *required_names: str, **defaults: Any) -> list[Any]:
    """Return the arguments of `node` in the order of `required_names` and `defaults`. Any other raises NoMatchError."""
    names = [*required_names, *defaults]
    bound_arguments = defaults | dict(zip(names, node.args, strict=False)) | dict(node.kwargs)
    if len(node.args) > len(names) or bound_arguments.keys() != set(names):
        raise NoMatchError(f"`{get_op_name(node)}` has arguments other than {', '.join(names)}")
    return [bound_arguments[name] for name in names]


def get_input(node: Node) -> Any:
    return node.args[0] if node.args else node.kwargs.get("input")


def get_permutation(node: Node) -> list[int]:
    """Return the input axis of each output axis, for an op in PERMUTES."""
    name, rank = get_op_name(node), get_tensor(node).dim()
    axes = list(range(rank))
    if name == "permute":
        dims: Any = node.kwargs.get("dims", node.args[1:])
        return [get_number(dim) % rank for dim in (dims[0] if isinstance(dims[0], Sequence) else dims)]
    if name in ("t", "T"):
        return axes[::-1]
    first_axis, second_axis = (
        (-2, -1) if name == "mT" else map(get_number, bind_arguments(node, "input", "dim0", "dim1")[1:])
    )
    axes[first_axis], axes[second_axis] = axes[second_axis], axes[first_axis]
    return axes


def get_softmax_axis(softmax: Node) -> int:
    if softmax.target is torch.nn.functional.softmax:
        dim = bind_arguments(softmax, "input", dim=None, _stacklevel=3, dtype=None)[1]
    else:
        dim = bind_arguments(softmax, "input", "dim", dtype=None)[1]
    rank = get_tensor(softmax).dim()
    if dim is None or rank < 2:
        raise NoMatchError(f"the softmax must have an explicit dim and at least 2 axes, got dim={dim} and {rank} axes")
    return get_number(dim) % rank


def get_dropout_p(node: Node) -> float:
    """Return the probability that a dropout node applies: 0 in evaluation."""
    if node.target is torch.nn.functional.dropout:
        _, probability, training, _ = bind_arguments(node, "input", p=0.5, training=True, inplace=False)
    else:
        _, probability, training = bind_arguments(node, "input", "p", "train")
    return float(get_number(probability)) if get_number(training) else 0.0


def get_dim_order(tensor: Tensor) -> tuple[int, ...]:
    """Return the axes by decreasing stride, computed without adding a guard."""
    order: list[int] = []
    for axis, stride in enumerate(tensor.stride()):
        hints = [_get_hint(tensor.stride(other_axis)) for other_axis in order]
        order.insert(sum(hint >= _get_hint(stride) for hint in hints), axis)
    return tuple(order)


def _get_hint(size: Any) -> float:
    if isinstance(size, int):
        return size
    return size.node.hint if size.node.has_hint() else float("inf")


def is_same_shape(first_shape: Sequence[Any], second_shape: Sequence[Any]) -> bool:
    """Return whether the shapes are equal for every input that passes the graph's guards."""
    return len(first_shape) == len(second_shape) and all(
        statically_known_true(a == b) for a, b in zip(first_shape, second_shape, strict=True)
    )


def get_data_users(node: Node) -> list[Node]:
    """Return the users that read the values of `node`, and not only its shape, dtype or device."""

    def reads_values(user: Node) -> bool:
        name = get_op_name(user)
        if name in ("type_as", "view_as", "reshape_as", "expand_as", "to"):
            return get_input(user) is node
        return name not in ("size", "shape", "dim", "numel")

    return sorted(filter(reads_values, node.users))


def get_source_line(node: Node) -> str:
    """Return `path:line` of the innermost frame outside torch and vgkern that created `node`."""
    frames = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    return format_user_frame(frames)


def format_user_frame(frames: Sequence[tuple[str, Any]]) -> str:
    """Return `path:line` of the last (path, line) pair outside torch and vgkern, or else of the last pair."""
    user_frames = [frame for frame in frames if not any(map(Path(frame[0]).is_relative_to, _LIBRARY_DIRECTORIES))]
    return "{}:{}".format(*(user_frames or frames)[-1]) if frames else "unknown source"


def insert_call(anchor: Node, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
    """Insert a call before `anchor`, attributed to the source line of `anchor`."""
    with anchor.graph.inserting_before(anchor):
        node = anchor.graph.call_function(function, args, kwargs)
    node.meta = {
        name: value for name, value in anchor.meta.items() if name not in ("example_value", "unbacked_bindings")
    }
    return node


def replace_node(old_node: Node, new_node: Node) -> None:
    new_node.meta["example_value"] = get_example(old_node)
    old_node.replace_all_uses_with(new_node)
    old_node.graph.erase_node(old_node)


def erase_unused(nodes: Iterable[Node]) -> None:
    for node in sorted(set(nodes), reverse=True):
        if not node.users:
            node.graph.erase_node(node)


def eliminate_dead_code(graph: Graph) -> None:
    """Erase unused pure ops. FX's own pass would also erase in-place methods whose result is unused."""
    for node in reversed(graph.nodes):
        if not node.users and get_op_name(node) in PURE_OPS and not is_inplace(node) and "out" not in node.kwargs:
            graph.erase_node(node)
