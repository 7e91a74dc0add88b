"""The private and experimental torch names that the compiler uses. `import vgkern` never loads this module."""

import contextlib
import logging
import logging.handlers
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, guard_scalar, statically_known_true
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

__all__ = [
    "FakeTensor",
    "SymbolicSizes",
    "TorchDispatchMode",
    "compile_with_inductor",
    "enable_python_dispatcher",
    "get_schema",
    "get_storage_id",
    "guard_scalar",
    "is_erased",
    "is_numpy_call",
    "record_graph_breaks",
    "reset_cuda_graphs",
    "statically_known_true",
    "tree_leaves",
    "unset_fake_temporarily",
    "was_modified",
]


def compile_with_inductor(
    graph_module: torch.fx.GraphModule,
    example_inputs: list[Any],
    mode: str | None,
    options: dict[str, Any] | None,
    cacheable_functions: Iterable[Callable[..., Any]],
    cache_key: str,
) -> Any:
    """Compile as torch.compile(backend="inductor") does. `cache_key` identifies what `cacheable_functions` trace to."""
    from torch._inductor import config

    option_name = "unsafe_marked_cacheable_functions"
    cache_keys = {f"{function.__module__}.{function.__name__}": cache_key for function in cacheable_functions}
    options = options or {}
    options = options | {option_name: options.get(option_name, getattr(config, option_name)) | cache_keys}
    return torch._TorchCompileInductorWrapper(mode, options, None)(graph_module, example_inputs)


def reset_cuda_graphs() -> None:
    if trees := sys.modules.get("torch._inductor.cudagraph_trees"):
        trees.reset_cudagraph_trees()


@contextlib.contextmanager
def record_graph_breaks() -> Iterator[list[tuple[str, str]]]:
    """Yield a list that has, after the block, the `path:line` and reason of each graph break that Dynamo logged."""
    from torch._dynamo.symbolic_convert import graph_break_log as logger

    graph_breaks: list[tuple[str, str]] = []
    handler = logging.handlers.BufferingHandler(sys.maxsize)
    previous_level, previous_state = logger.level, (logger.handlers, logger.propagate)
    logger.setLevel(logging.DEBUG)
    logger.handlers, logger.propagate = [handler], False
    try:
        yield graph_breaks
    finally:
        logger.setLevel(previous_level)
        logger.handlers, logger.propagate = previous_state
    for record in handler.buffer:
        if match := re.search(r"in user code at (.*)\nGraph Break Reason: (.*)", message := record.getMessage()):
            summary = re.search(r"(.*)\n\s+Explanation:", message[match.start(2) :])
            graph_breaks.append((match[1], summary[1].strip() if summary else match[2]))


def get_schema(op: Any) -> torch.FunctionSchema:
    return op._schema


def is_erased(node: torch.fx.Node) -> bool:
    return node._erased


class _CpuFakeTensorMode(FakeTensorMode):
    @property
    def avoid_device_init(self) -> bool:
        # If True, as on a machine with no GPU, entering the mode registers a thread-local CUDA device guard for the
        # whole process. On torch 2.11 the next use after that thread has ended is a segmentation fault.
        return False


class SymbolicSizes:
    """A symbol for each of `hints`, for tensors created under `fake_mode`. Each represents every size >= 2."""

    def __init__(self, hints: dict[str, int]) -> None:
        from torch._dynamo.source import ConstantSource

        self._shape_env = ShapeEnv()
        self._piecewise_expressions: list[Any] = []
        self.fake_mode = _CpuFakeTensorMode(shape_env=self._shape_env, allow_non_fake_inputs=True, static_shapes=True)
        self._symbols = {
            name: self._shape_env.create_symbol(hint, ConstantSource(name), DimDynamic.DYNAMIC)
            for name, hint in hints.items()
        }
        self.sizes = {name: self._shape_env.create_symintnode(self._symbols[name], hint=hints[name]) for name in hints}

    def record_piecewise(self, values: Iterable[Any]) -> None:
        """Record the symbolic values that are not polynomials of the sizes, such as min(length, 512)."""
        expressions = [value.node.expr for value in values if isinstance(value, torch.SymInt | torch.SymFloat)]
        self._piecewise_expressions += [expr for expr in expressions if not expr.is_polynomial()]

    def get_conditions(self) -> list[str]:
        """Return the guards on the sizes so far, and the recorded piecewise values."""
        names = {str(symbol): name for name, symbol in self._symbols.items()}
        expressions = [guard.expr for guard in self._shape_env.guards] + self._piecewise_expressions
        return [re.sub(r"\w+", lambda word: names.get(word[0], word[0]), str(expr)) for expr in expressions]


def get_storage_id(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def was_modified(tensor: torch.Tensor) -> bool:
    """Return whether an in-place op may have written to `tensor` or to one of its views."""
    return tensor.is_inference() or tensor._version > 0


def is_numpy_call(target: object) -> bool:
    """Return whether `target` is a wrapper with which Dynamo records NumPy functions, methods and operators."""
    return type(target).__module__ == "torch._dynamo.utils" and "numpy" in type(target).__name__.lower()
