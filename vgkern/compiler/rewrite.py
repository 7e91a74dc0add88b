"""Runs the passes over a graph and its subgraphs, and records the outcome for each attention."""

from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor
from torch.fx import GraphModule, Node

from vgkern.compiler import ops
from vgkern.compiler.constants import evaluate_constants, move_constants_to_device
from vgkern.compiler.dropout import rewrite_dropout
from vgkern.compiler.effects import Effects, link_inplace_ops
from vgkern.compiler.inline_attention import rewrite_softmax
from vgkern.compiler.library_attention import drop_unused_weights, rewrite_multi_head_attention, rewrite_sdpa
from vgkern.compiler.nodes import (
    PRODUCTS,
    NoMatchError,
    eliminate_dead_code,
    get_data_users,
    get_op_name,
    get_source_line,
)
from vgkern.compiler.reassociation import reassociate_products

_INFERENCE_FAST_PATHS = ("native_multi_head_attention", "transformer_encoder_layer_fwd")
_FUNCTIONS = ("scaled_dot_product_attention", "multi_head_attention_forward", *_INFERENCE_FAST_PATHS)
# How many ops may lie between a softmax and a weighted sum for the softmax to count as attention.
MAX_PRODUCT_DISTANCE = 10


class AttentionCall(NamedTuple):
    source: str  # path:line
    implementation: str  # "softmax", the name of a torch function, or "vgkern"
    reason: str | None = None  # why it is not fused

    @property
    def is_fused(self) -> bool:
        return self.reason is None


def rewrite_graph(graph_module: GraphModule) -> list[AttentionCall]:
    """Rewrite a graph from Dynamo in place."""
    calls = []
    for module in graph_module.modules():
        if isinstance(module, GraphModule):  # such as the body of an activation checkpoint
            calls += _rewrite_module(module)
    return calls


def _rewrite_module(module: GraphModule) -> list[AttentionCall]:
    graph = module.graph
    link_inplace_ops(graph)
    eliminate_dead_code(graph)
    effects = Effects(graph)
    constants = evaluate_constants(graph, effects)
    reassociate_products(graph, effects)
    calls = [_rewrite_attention(node, effects, constants) for node in list(filter(_is_attention, graph.nodes))]
    rewrite_dropout(graph, effects)
    move_constants_to_device(graph, constants)
    eliminate_dead_code(graph)
    graph.lint()
    module.recompile()
    return calls


def _is_attention(node: Node) -> bool:
    if (name := get_op_name(node)) == "softmax":
        return _has_weighted_sum_user(node)
    return name in _FUNCTIONS or node.target is ops.ATTENTION_OP


def _rewrite_attention(node: Node, effects: Effects, constants: Mapping[Node, Tensor]) -> AttentionCall:
    if node.target is ops.ATTENTION_OP:
        drop_unused_weights(node)
        return AttentionCall(get_source_line(node), "vgkern")
    name = get_op_name(node)
    call = AttentionCall(get_source_line(node), name)
    try:
        if name == "softmax":
            rewrite_softmax(node, effects, constants)
        elif name == "scaled_dot_product_attention":
            rewrite_sdpa(node)
        elif name == "multi_head_attention_forward":
            rewrite_multi_head_attention(node)
        else:
            raise NoMatchError("torch's own fused kernel for inference computes it")
    except NoMatchError as error:
        return call._replace(reason=str(error))
    return call


def _has_weighted_sum_user(softmax: Node) -> bool:
    """Return whether `softmax` computes attention weights, as opposed to class probabilities, for example."""
    nodes = {softmax}
    for _ in range(MAX_PRODUCT_DISTANCE):
        edges = [(get_op_name(node), user) for node in nodes for user in get_data_users(node)]
        if any(get_op_name(user) in PRODUCTS or (name, get_op_name(user)) == ("mul", "sum") for name, user in edges):
            return True
        nodes = {user for _, user in edges if get_op_name(user) != "linear"}
    return False
