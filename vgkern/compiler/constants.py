"""Creates constants on the device that uses them. A CPU op or a copy from the host would split a CUDA graph."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from vgkern.compiler.effects import Effects
from vgkern.compiler.nodes import (
    PURE_OPS,
    erase_unused,
    get_example,
    get_input,
    get_op_name,
    insert_call,
    is_inplace,
    is_tensor,
    replace_node,
)
from vgkern.compiler.private_api import TorchDispatchMode, is_erased, is_numpy_call, unset_fake_temporarily

_MAX_ELEMENTS = 4096
_FACTORIES = ("zeros", "ones", "full", "arange", "eye")
_TRANSFERS = ("to", "cuda", "type_as")
# These accept a 0-dimensional CPU tensor next to device tensors.
_SCALAR_CONSUMERS = ("add", "sub", "mul", "div", "pow", "where", "masked_fill", "maximum", "minimum")
_FOLDABLE_OPS = (PURE_OPS - {"dropout"}) | {
    *_FACTORIES,
    *("tensor", "as_tensor", "scalar_tensor", "linspace", "sqrt", "rsqrt", "exp", "log", "pow", "neg", "floordiv"),
    *("sin", "cos", "triu", "tril", "bool", "long", "int", "invert", "eq", "ne", "lt", "le", "gt", "ge"),
}


class _NotConstantError(Exception):
    pass


class _RejectRandomOps(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise _NotConstantError
        return func(*args, **kwargs or {})


def evaluate_constants(graph: Graph, effects: Effects) -> dict[Node, Tensor]:
    """Return the values of the small CPU tensors that depend on no input and are never modified."""
    constants: dict[Node, Tensor] = {}
    for node in graph.nodes:
        example = get_example(node)
        if (
            (get_op_name(node) in _FOLDABLE_OPS or is_numpy_call(node.target))
            and all(item in constants for item in node.all_input_nodes)
            and _is_small_cpu_tensor(example)
            and not effects.get_writers(node)
        ):
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), constants.__getitem__)
            try:
                with unset_fake_temporarily(), _RejectRandomOps():
                    function = getattr(Tensor, node.target) if isinstance(node.target, str) else node.target
                    value = function(*args, **kwargs)
            except _NotConstantError:
                continue
            if value.dtype == example.dtype:  # they differ inside an autocast region
                constants[node] = value
    return constants


def _is_small_cpu_tensor(example: Any) -> bool:
    if not isinstance(example, Tensor) or not example.is_cpu or example.requires_grad:
        return False
    return all(isinstance(size, int) for size in example.shape) and 0 < example.numel() <= _MAX_ELEMENTS


def move_constants_to_device(graph: Graph, constants: dict[Node, Tensor]) -> None:
    for node in list(graph.nodes):
        if not is_tensor(node) or get_example(node).is_cpu:
            continue
        name, example, source = get_op_name(node), get_example(node), get_input(node)
        if name in _SCALAR_CONSUMERS:
            for item in node.all_input_nodes:
                if item in constants and constants[item].dim() == 0:
                    node.replace_input_with(item, _insert_constant(node, constants[item], example.device))
        elif name in _TRANSFERS and source in constants and example.is_contiguous():
            with unset_fake_temporarily():
                value = constants[source].to(example.dtype)
            replace_node(node, _insert_constant(node, value, example.device))
        elif name in _TRANSFERS and _is_movable_factory(source):
            source.update_kwarg("device", example.device)
            source.meta["example_value"] = example.new_empty(example.shape, dtype=get_example(source).dtype)
    erase_unused(node for node in constants if not is_erased(node) and not is_inplace(node))


def _is_movable_factory(node: Node) -> bool:
    is_factory = get_op_name(node) in _FACTORIES and not {"out", "pin_memory"} & node.kwargs.keys()
    return is_factory and len(node.users) == 1 and get_example(node).is_cpu


def _insert_constant(anchor: Node, value: Tensor, device: torch.device) -> Node:
    with unset_fake_temporarily():
        elements, nested_list = value.flatten().tolist(), value.tolist()
    if len(set(map(repr, elements))) == 1:
        node = insert_call(anchor, torch.full, tuple(value.shape), elements[0], dtype=value.dtype, device=device)
    else:
        node = insert_call(anchor, torch.tensor, nested_list, dtype=value.dtype, device=device)
    node.meta["example_value"] = get_example(anchor).new_empty(value.shape, dtype=value.dtype)
    return node
