"""Launches a Triton kernel from a host function: once through Triton, then directly through the CUDA driver.

Triton inspects every argument at every launch to select a compiled kernel. Everything that it specializes on is in
the plan's key or guards, so the first launch's kernel is valid for the rest. Triton's launch hooks see only the first.
"""

import contextlib
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
import triton
from torch import Tensor

from vgkern.ops import triton_interpreter
from vgkern.ops.extension import native
from vgkern.ops.plans import active_trace
from vgkern.ops.private_api import get_loaded_kernel
from vgkern.ops.symbolic import SymInt
from vgkern.ops.symbolic_tensor import SymTensor, Trace, evaluate_integer

# The versions on which `python -m tools.launch_check --all` has passed. Others always launch through Triton.
DIRECT_LAUNCH_TRITON_VERSIONS = ("3.6", "3.7", "3.8", "3.9")

type JitFunction = Any  # the result of @triton.jit; Triton has no type annotations
type KernelParam = bytes | SymTensor | tuple[SymInt, int]

_SCALAR_FORMATS = {"u1": "<?", "i1": "<?", "i32": "<i", "i64": "<q", "fp32": "<f"}
_NULL_POINTER = bytes(8)
# Triton appends these to every kernel; get_loaded_kernel checks that they are unused.
_SCRATCH_POINTERS = [_NULL_POINTER] * 2


def get_triton_version() -> str:
    return ".".join(triton.__version__.split(".")[:2])


def make_null_tensor(dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return a null pointer for a tensor that the kernel never reads. Triton 3.6 cannot pass on None in a tuple."""
    return torch.empty(0, dtype=dtype, device=device)


def launch_triton(kernel: JitFunction, grid: tuple[int, ...], *args: object, **kwargs: object) -> None:
    """Launch kernel[grid](*args, **kwargs). In a traced host function, record the launch in the plan.

    The grid and the arguments, inside tuples too, may be symbolic. A symbolic constexpr is guarded on its value.
    """
    arguments = {"enable_fp_fusion": True} | dict(zip(kernel.arg_names, args, strict=False)) | kwargs
    if (trace := active_trace.get(None)) is None:
        _launch_through_triton(kernel, grid, arguments)
    else:
        trace.launches.append(_TritonLaunch(trace, kernel, grid, arguments).run)


def _launch_through_triton(kernel: JitFunction, grid: tuple[int, ...], arguments: Mapping[str, object]) -> object:
    with triton_interpreter.patch_interpreter() if triton.knobs.runtime.interpret else contextlib.nullcontext():
        return kernel[grid](**arguments)


class _TritonLaunch:
    def __init__(self, trace: Trace, kernel: JitFunction, grid: tuple[int, ...], arguments: dict[str, object]) -> None:
        self._kernel, self._arguments = kernel, arguments
        self._grid_registers = [trace.program.get_register(size) for size in (*grid, 1, 1)[:3]]
        tensors = [leaf for leaf in _iterate_leaves(arguments.values()) if isinstance(leaf, SymTensor)]
        for tensor in tensors:
            tensor.locate_data()
        self._device = tensors[0].device
        self._direct_launch: native.DirectLaunch | None = None
        self._allows_direct_launch = (
            not triton.knobs.runtime.interpret and get_triton_version() in DIRECT_LAUNCH_TRITON_VERSIONS
        )
        if self._allows_direct_launch:
            self._guard_specialization()

    def _guard_specialization(self) -> None:
        """Evaluate each condition on which Triton selects a compiled kernel, which records it as a guard."""
        params = {param.name: param for param in self._kernel.params}
        for name, value in self._arguments.items():
            param = params.get(name)  # None for a launch option, such as num_warps
            for leaf in _iterate_leaves([value]):
                if isinstance(leaf, SymTensor):
                    leaf.is_aligned()
                elif not isinstance(leaf, SymInt):
                    continue
                elif param is None or param.is_constexpr:
                    int(leaf)
                else:
                    _ = -(2**31) <= leaf < 2**31
                    if leaf is not value or not param.do_not_specialize:  # Triton 3.6 ignores it inside a tuple
                        _ = leaf == 1 or leaf % 16 == 0

    def run(self, call: native.Call) -> None:
        if self._direct_launch and self._direct_launch.run(call):
            return
        # Both launch paths need the kernel's device to be current.
        with torch.cuda.device(self._device) if self._device.type == "cuda" else contextlib.nullcontext():
            if self._direct_launch and self._direct_launch.run(call):
                return
            grid = tuple(map(call.get_register, self._grid_registers))
            arguments = {name: _materialize_argument(value, call) for name, value in self._arguments.items()}
            compiled_kernel = _launch_through_triton(self._kernel, grid, arguments)
            if self._allows_direct_launch:
                self._direct_launch = self._create_direct_launch(compiled_kernel)

    def _create_direct_launch(self, compiled_kernel: object) -> native.DirectLaunch | None:
        if (loaded_kernel := get_loaded_kernel(compiled_kernel)) is None:
            return None
        values = [self._arguments.get(param.name, param.default) for param in self._kernel.params]
        param_types = [loaded_kernel.param_types[param.name] for param in self._kernel.params]
        return native.DirectLaunch(
            function=loaded_kernel.function,
            owner=compiled_kernel,  # Triton unloads a CompiledKernel when it is garbage-collected
            grid=self._grid_registers,
            thread_count=loaded_kernel.thread_count,
            shared_bytes=loaded_kernel.shared_bytes,
            params=[*_pack_params(values, param_types), *_SCRATCH_POINTERS],
            get_stream=loaded_kernel.get_stream,
        )


def _iterate_leaves(values: Iterable[object]) -> Iterator[object]:
    for value in values:
        yield from _iterate_leaves(value) if isinstance(value, tuple) else [value]


def _materialize_argument(value: object, call: native.Call) -> object:
    """Replace each symbolic tensor and integer in `value` with that of `call`."""
    if isinstance(value, tuple):
        make_tuple: Callable[[Iterable[object]], object] = getattr(value, "_make", tuple)
        return make_tuple(_materialize_argument(item, call) for item in value)
    if isinstance(value, SymTensor):
        return value.materialize(call)
    return evaluate_integer(value, call) if isinstance(value, SymInt) else value


def _pack_params(values: Iterable[Any], types: Iterable[Any]) -> Iterator[KernelParam]:
    """Yield the compiled kernel's parameters: the flattened arguments, without the compile-time constants."""
    for value, param_type in zip(values, types, strict=True):
        if isinstance(param_type, tuple):
            yield from _pack_params(value, param_type)
        elif param_type == "constexpr":
            continue
        elif isinstance(value, SymTensor):
            yield value
        elif isinstance(value, SymInt):
            yield value, struct.calcsize(_SCALAR_FORMATS[param_type])
        elif isinstance(value, Tensor):
            if value.numel() > 0:
                raise ValueError(
                    f"a kernel's tensor must be an argument of the host function or come from new_empty,"
                    f" got a concrete tensor of shape {tuple(value.shape)}"
                )
            yield _NULL_POINTER
        else:
            yield struct.pack(_SCALAR_FORMATS[param_type], value)
