"""Patches to Triton's interpreter, active only while a vgkern kernel runs under TRITON_INTERPRET=1.

Unpatched, the interpreter multiplies bfloat16 bit patterns as integers and truncates where a GPU rounds, and the result
of its matrix product depends on the operands' layout. In Triton 3.6, a loop with a run-time bound fails with NumPy 2.4.
"""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton.language as tl

from vgkern.ops.private_api import InterpreterInternals, get_interpreter_internals


@contextlib.contextmanager
def patch_interpreter() -> Iterator[None]:
    internals = get_interpreter_internals()
    # A GPU does not warn about inf and NaN.
    with (
        _patch_arithmetic(internals),
        _patch_loop_bounds(internals),
        _patch_helper_calls(internals),
        np.errstate(all="ignore"),
    ):
        yield


def _patch_arithmetic(internals: InterpreterInternals) -> contextlib.AbstractContextManager[Any]:
    original_cast = internals.builder.cast_impl

    def upcast_bfloat16(tile: Any) -> Any:
        if tile.dtype.scalar != tl.bfloat16:
            return tile
        return internals.handle((tile.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def create_dot(self: Any, left: Any, right: Any, accumulator: Any, *_: Any) -> Any:
        float64_result = (
            np.matmul(upcast_bfloat16(left).data, upcast_bfloat16(right).data, dtype=np.float64) + accumulator.data
        )
        return internals.handle(float64_result.astype(accumulator.data.dtype), accumulator.dtype.scalar)

    def cast_impl(self: Any, source: Any, target_type: Any) -> Any:
        source = upcast_bfloat16(source)
        if target_type.scalar != tl.bfloat16:
            return original_cast(self, source, target_type)
        bfloat16_values = torch.from_numpy(np.array(source.data, np.float32)).bfloat16()
        return internals.handle(bfloat16_values.view(torch.uint16).numpy(), tl.bfloat16)

    return mock.patch.multiple(internals.builder, create_dot=create_dot, cast_impl=cast_impl)


def _patch_loop_bounds(internals: InterpreterInternals) -> contextlib.AbstractContextManager[Any]:
    patch_tensor = getattr(internals.module, internals.tensor_patcher)

    def patch_tensor_and_index(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    return mock.patch.object(internals.module, internals.tensor_patcher, patch_tensor_and_index)


@contextlib.contextmanager
def _patch_helper_calls(internals: InterpreterInternals) -> Iterator[None]:
    """Patch triton.language once per module. The interpreter repeats that per helper call, and never restores it."""
    scopes: dict[str, Any] = {}

    def call_helper(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.fn.__module__ not in scopes:
            scopes[self.fn.__module__] = internals.patch_language(self.fn)
        return self.rewrite()(*args, **kwargs)

    def launch_and_restore(self: Any, *args: Any, **kwargs: Any) -> Any:
        # Restoring a helper's scope reinstates the launch's patches, so the last scope restored must predate both.
        outer_scope = internals.patch_language(self.fn)
        try:
            return original_run(self, *args, **kwargs)
        finally:
            for scope in [*reversed(scopes.values()), outer_scope]:
                scope.restore()

    original_run = internals.function.run
    with mock.patch.multiple(internals.function, __call__=call_helper, run=launch_and_restore):
        yield
