"""In-place writes and mode changes, which limit how far a rewrite may move a computation."""

from collections import defaultdict
from collections.abc import Collection

import torch
from torch.fx import Graph, Node

from vgkern.compiler.nodes import NoMatchError, get_example, get_input, get_op_name, is_inplace, is_tensor
from vgkern.compiler.private_api import FakeTensor, get_storage_id, is_erased, was_modified

_MODE_CHANGES = ("_set_grad_enabled", "_autocast", "_inference_mode", "set_autocast_enabled", "set_autocast_dtype")


def link_inplace_ops(graph: Graph) -> None:
    """After the statement `x.add_(y)`, make later users of x use the result of add_, which is the same tensor."""
    for node in graph.nodes:
        if is_inplace(node) and is_tensor(node) and get_example(node) is get_example(target := get_input(node)):
            for user in [user for user in target.users if user > node]:
                user.replace_input_with(target, node)


def get_storage(node: Node) -> int | None:
    """Return an identifier that `node` shares with its aliases, or None if it is not a dense tensor."""
    example = get_example(node)
    return get_storage_id(example) if type(example) is FakeTensor and example.layout == torch.strided else None


class Effects:
    """The nodes of a graph that write to each storage, and those that change the grad mode or autocast."""

    def __init__(self, graph: Graph) -> None:
        self._writers: dict[int | None, list[Node]] = defaultdict(list)
        self._mode_changes = []
        for node in graph.nodes:
            if getattr(node.target, "__name__", "").endswith(_MODE_CHANGES):
                self._mode_changes.append(node)
            for written_node in _get_written_nodes(node):
                self._writers[get_storage(written_node)].append(node)
        self._writers.pop(None, None)

    def get_writers(self, node: Node) -> list[Node]:
        """Return the nodes that write to `node` or to one of its aliases."""
        return [writer for writer in self._writers.get(get_storage(node), ()) if not is_erased(writer)]

    def check_not_written_after(self, node: Node, reader: Node, description: str) -> None:
        if any(writer > reader for writer in self.get_writers(node)):
            raise NoMatchError(f"{description} is modified in place after `{get_op_name(reader)}` reads it")

    def check_same_mode(self, nodes: Collection[Node]) -> None:
        first_node, last_node = min(nodes), max(nodes)
        if any(first_node < change < last_node for change in self._mode_changes):
            raise NoMatchError("the grad mode or autocast state changes inside the attention")


def _get_written_nodes(node: Node) -> list[Node]:
    if node.op in ("placeholder", "get_attr", "output"):
        return []
    if not get_op_name(node):  # a custom or higher-order op may write to any input
        return [item for item in node.all_input_nodes if is_tensor(item) and was_modified(get_example(item))]
    written_nodes: list[Node] = []
    torch.fx.map_arg((node.kwargs.get("out"), get_input(node) if is_inplace(node) else None), written_nodes.append)
    return written_nodes
