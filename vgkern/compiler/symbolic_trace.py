"""Checks that a forward is one fixed, smooth program for all sequence lengths, by tracing it with symbolic sizes.

Two such programs that agree on a random input agree everywhere. Without this check, a threshold on a length, a score or
a random number could change the result only for inputs that no sample covers.
"""

import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vgkern.compiler.private_api import SymbolicSizes, TorchDispatchMode, enable_python_dispatcher, tree_leaves

# ATen ops, without a trailing underscore. Views are allowed too. No op here compares values or generates positions.
_ALLOWED_OPS = frozenset(
    {"mm", "bmm", "addmm", "baddbmm", "convolution", "add", "sub", "rsub", "mul", "div", "neg", "sum", "mean"}
    | {"masked_fill", "where", "_softmax", "_safe_softmax", "_scaled_dot_product_flash_attention_for_cpu"}
    | {"clone", "copy", "_to_copy", "_unsafe_view", "cat", "stack", "repeat", "constant_pad_nd"}
    | {"empty", "empty_like", "zeros", "zeros_like", "new_zeros", "scalar_tensor", "lift_fresh"}
)
_ROW_MAX_OPS = ("max", "amax")
_DROPOUT_OPS = ("bernoulli", "native_dropout")


class TraceError(Exception):
    """The trace shows a dependence that samples could miss."""


def check_trace(make_call: Callable[..., Callable[[], Any]], sizes: dict[str, int], *, has_dropout: bool) -> None:
    """Trace `make_call(**sizes)()` on fake tensors, with each of `sizes` replaced by a symbol.

    Raises:
        TraceError: the call runs an op outside _ALLOWED_OPS, depends on a size, or uses a random number other than
            for dropout.
    """
    symbolic_sizes = SymbolicSizes(sizes)
    # The Python dispatcher replaces the C++ implementations that would specialize a symbolic size.
    with symbolic_sizes.fake_mode, enable_python_dispatcher():
        call = make_call(**symbolic_sizes.sizes)
        rng_state = _get_host_rng_state()
        with _OpChecker(symbolic_sizes, has_dropout):
            call()
    if _get_host_rng_state() != rng_state:
        raise TraceError("forward generates a random number with `random` or NumPy")
    if conditions := symbolic_sizes.get_conditions():
        raise TraceError(f"forward depends on the condition {conditions[0]}; expected the same ops for all sizes")


def _get_host_rng_state() -> object:
    _, keys, *counters = np.random.get_state()
    return random.getstate(), np.asarray(keys).tobytes(), counters


class _OpChecker(TorchDispatchMode):
    def __init__(self, symbolic_sizes: SymbolicSizes, has_dropout: bool) -> None:
        super().__init__()
        self._symbolic_sizes, self._has_dropout = symbolic_sizes, has_dropout

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensors = [x for x in tree_leaves(args) if isinstance(x, Tensor)]
        if func.namespace != "prim" and not self._is_allowed(func, tensors):
            raise TraceError(f"forward runs {func}, which is not part of softmax attention")
        result = func(*args, **kwargs or {})
        for value in tree_leaves((args, result)):
            self._symbolic_sizes.record_piecewise(value.shape if isinstance(value, Tensor) else [value])
        return result

    def _is_allowed(self, func: Any, tensors: list[Tensor]) -> bool:
        name = func.overloadpacket.__name__.removesuffix("_")
        if name in _DROPOUT_OPS:
            return self._has_dropout
        if name in _ROW_MAX_OPS:
            return len(tensors) == 1
        is_mask_logic = torch.Tag.pointwise in func.tags and not any(x.is_floating_point() for x in tensors)
        return name in _ALLOWED_OPS or func.is_view or is_mask_logic
