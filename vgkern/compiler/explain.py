"""vgkern.explain: what the backend fuses in one forward pass, and what would stall a GPU."""

import collections
import dataclasses
import sys
import traceback
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node
from torch.utils.weak import WeakIdKeyDictionary

from vgkern.compiler import ops
from vgkern.compiler.nodes import format_user_frame, get_op_name, get_source_line
from vgkern.compiler.private_api import TorchDispatchMode, record_graph_breaks, tree_leaves
from vgkern.compiler.rewrite import MAX_PRODUCT_DISTANCE, AttentionCall, rewrite_graph

_NOT_COMPILED = "Dynamo runs this code eagerly, after a graph break or because compilation is disabled for it"


class Event(NamedTuple):
    source: str  # path:line
    description: str


@dataclasses.dataclass(repr=False)
class Explanation:
    """The result of `explain`, whose repr is a report. Attention calls and host syncs have one entry per execution."""

    attention_calls: list[AttentionCall] = dataclasses.field(default_factory=list)
    host_syncs: list[Event] = dataclasses.field(default_factory=list)
    graph_breaks: list[Event] = dataclasses.field(default_factory=list)

    def __repr__(self) -> str:
        fused_count = sum(call.is_fused for call in self.attention_calls)
        calls = [
            Event(call.source, f"{call.implementation}: {'fused' if call.is_fused else f'not fused: {call.reason}'}")
            for call in self.attention_calls
        ]
        lines = [f"Attention calls: {fused_count} of {len(calls)} fused", *_format_events(calls)]
        lines += [f"Host syncs: {len(self.host_syncs)}", *_format_events(self.host_syncs)]
        lines += [f"Graph breaks: {len(self.graph_breaks)}", *_format_events(self.graph_breaks)]
        return "\n".join(lines)


def _format_events(events: Iterable[Event]) -> list[str]:
    counts = collections.Counter(events)
    return [f"  {count:3} x {event.source}  {event.description}" for event, count in counts.items()]


def explain(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Run model(*args, **kwargs) once through the backend's rewrite, without Inductor, and report on it.

    Like torch._dynamo.explain, it calls torch.compiler.reset(), so compiled models compile again at their next call.
    """
    if not callable(model):
        raise TypeError(f"model must be a module or a function, got {type(model).__name__}")
    tensors = tree_leaves((args, kwargs, list(model.parameters()) if isinstance(model, torch.nn.Module) else []))
    recorder = _EventRecorder(runs_on_cpu=all(x.is_cpu for x in tensors if isinstance(x, Tensor)))
    torch.compiler.reset()
    try:
        with record_graph_breaks() as graph_breaks, recorder:
            torch.compile(model, backend=recorder.compile_graph)(*args, **kwargs)
    finally:
        torch.compiler.reset()
    recorder.explanation.graph_breaks = list(map(Event._make, dict.fromkeys(graph_breaks)))
    return recorder.explanation


class _EventRecorder(TorchDispatchMode):
    """Records the attention calls and host syncs inside the compiled graphs and between them."""

    supports_higher_order_operators = True

    def __init__(self, runs_on_cpu: bool) -> None:
        super().__init__()
        self.explanation = Explanation()
        self.current_node: Node | None = None
        self.last_graph_source: str | None = None
        self.runs_on_cpu = runs_on_cpu
        # For each tensor derived from an eager softmax: the calls not yet reported, and its distance in ops.
        self._softmax_results = WeakIdKeyDictionary()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # otherwise Dynamo compiles nothing under this mode

    def compile_graph(self, graph_module: GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
        calls = rewrite_graph(graph_module)

        def run_graph(*args: Any) -> Any:
            self.explanation.attention_calls += calls
            self.last_graph_source = get_source_line(graph_module.graph.output_node().prev)
            return _RecordingInterpreter(graph_module, self).run(*args)

        return run_graph

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if hasattr(func, "overloadpacket"):
            inputs = [x for x in tree_leaves(args) if isinstance(x, Tensor)]
            if description := self._describe_sync(func, inputs, result, kwargs or {}):
                self.record_sync(description, self._get_source())
            if self.current_node is None:
                self._record_eager_attention(func, inputs, result)
        return result

    def record_sync(self, description: str, source: str) -> None:
        self.explanation.host_syncs.append(Event(source, description))

    def _get_source(self) -> str:
        if self.current_node is not None:
            return get_source_line(self.current_node)
        # The branch that Dynamo generates after a graph has the line of `def`. The graph computed its condition last.
        frames = list(traceback.walk_stack(sys._getframe()))[::-1]
        source = format_user_frame([(frame.f_code.co_filename, line) for frame, line in frames])
        is_generated = any(source == f"{f.f_code.co_filename}:{f.f_code.co_firstlineno}" for f, _ in frames)
        return self.last_graph_source if is_generated and self.last_graph_source else source

    def _describe_sync(self, func: Any, inputs: list[Tensor], result: Any, kwargs: dict[str, Any]) -> str | None:
        name = func.overloadpacket.__name__
        if name == "_to_copy" and inputs[0].is_cpu != result.is_cpu and not kwargs.get("non_blocking"):
            return f"a copy from {inputs[0].device} to {result.device}"
        if not self.runs_on_cpu and all(x.is_cpu for x in inputs):
            return None
        if torch.Tag.data_dependent_output in func.tags:
            return "a tensor's value is read, as by item(), `if` or `assert`"
        if name == "index":
            return "indexing with a bool mask" if any(x.dtype == torch.bool for x in inputs[1:]) else None
        return f"the shape of `{name}` depends on values" if torch.Tag.dynamic_output_shape in func.tags else None

    def _record_eager_attention(self, func: Any, inputs: list[Tensor], result: Any) -> None:
        name, calls = func.overloadpacket.__name__, self.explanation.attention_calls
        if func is ops.ATTENTION_OP:
            calls.append(AttentionCall(self._get_source(), "vgkern"))
        elif name.startswith("_scaled_dot_product") or name == "_native_multi_head_attention":
            calls.append(AttentionCall(self._get_source(), "scaled_dot_product_attention", _NOT_COMPILED))
        elif name in ("_softmax", "_safe_softmax"):
            self._softmax_results[result] = [AttentionCall(self._get_source(), "softmax", _NOT_COMPILED)], 0
        for pending_calls, distance in filter(None, map(self._softmax_results.get, inputs)):
            if name in ("mm", "bmm"):
                calls += pending_calls
                pending_calls.clear()
            elif distance < MAX_PRODUCT_DISTANCE and isinstance(result, Tensor):
                self._softmax_results[result] = pending_calls, distance + 1


class _RecordingInterpreter(Interpreter):
    def __init__(self, graph_module: GraphModule, recorder: _EventRecorder) -> None:
        super().__init__(graph_module)
        self._recorder = recorder

    def run_node(self, n: Node) -> Any:
        self._recorder.current_node = n
        try:
            if get_op_name(n) == "cpu" and self._recorder.runs_on_cpu:  # it dispatches no op there
                self._recorder.record_sync("cpu()", get_source_line(n))
            return super().run_node(n)
        finally:
            self._recorder.current_node = None
