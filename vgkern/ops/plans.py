"""The plan cache. A plan is a host function, traced with symbolic sizes and strides: guards, allocations and launches.

The key has each tensor's dtype, device, rank and alignment, and the options. One key has a plan for each branch that
the host function took, such as for each head size. csrc/python/plan.h looks plans up and runs them.
"""

import contextvars
import functools
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import cast

import torch
from torch import Tensor

from vgkern.ops.extension import native
from vgkern.ops.private_api import get_current_cuda_device, get_direct_allocator, is_deterministic, make_stream_getter
from vgkern.ops.symbolic_tensor import SymTensor, Trace

type Tensors = tuple[Tensor | None, ...]  # a named tuple
type Argument = Tensor | int | Tensors | None

MAX_KEY_COUNT, MAX_PLANS_PER_KEY = 1024, 64  # beyond either, the oldest is evicted

_cache: dict[tuple[bytes | None, Hashable], tuple[native.Plan, ...]] = {}
_cache_lock = threading.Lock()
active_trace: contextvars.ContextVar[Trace] = contextvars.ContextVar("active_trace")

# lookup_plan(key, *arguments) returns a native.Call whose guards have passed, or None.
lookup_plan = functools.partial(native.lookup_plan, _cache)


def clear_plan_cache() -> None:
    """Remove all plans. Call it after changing what a host function does, such as its block sizes."""
    with _cache_lock:
        _cache.clear()


def trace_plan(
    host_function: Callable[..., Tensors],
    key: Hashable,
    arguments: Sequence[Argument],
    *,
    options: object,
    needs_conversion: bool = False,
) -> native.Call:
    """Trace host_function(*arguments), cache the plan under `key`, and return it bound to `arguments`.

    The host function returns a named tuple of tensors that it allocated. The Call has the keyword arguments as
    attributes.
    """
    trace = Trace(sum(len(argument) if isinstance(argument, tuple) else 1 for argument in arguments))
    indices = iter(range(trace.argument_count))

    def make_symbolic(argument: Argument) -> object:
        if isinstance(argument, tuple):
            return type(argument)(*map(make_symbolic, argument))  # type: ignore[arg-type]
        index = next(indices)
        if isinstance(argument, Tensor):
            return SymTensor.from_argument(trace, index, argument)
        return None if argument is None else trace.program.load_symbol("integer", index, 0, argument)

    token = active_trace.set(trace)
    try:
        results = host_function(*map(make_symbolic, arguments))
        result_indices = [-1 if result is None else cast(SymTensor, result).locate_data()[0] for result in results]
        empty_strided = _select_allocator({device for *_, device in trace.allocations})
    finally:
        active_trace.reset(token)
    plan = native.Plan(
        instructions=list(trace.program.registers),
        settings=list(trace.settings.items()),
        empty_strided=empty_strided,
        allocations=trace.allocations,
        launches=trace.launches,
        results_type=type(results),
        result_indices=result_indices,
        options=options,
        needs_conversion=needs_conversion,
    )
    full_key = native.get_signature(*arguments), key
    if (call := native.lookup_plan({full_key: (plan,)}, key, *arguments)) is None:
        raise OverflowError(f"sizes and strides must fit in int64, got an overflow in a call with {options}")
    with _cache_lock:
        _cache[full_key] = (*_cache.get(full_key, ()), plan)[-MAX_PLANS_PER_KEY:]
        if len(_cache) > MAX_KEY_COUNT:
            del _cache[next(iter(_cache))]
    return call


def _select_allocator(devices: set[torch.device]) -> Callable[..., Tensor]:
    """Return the fastest equivalent of torch.empty_strided on `devices`, guarded on the settings that it depends on."""
    if len(devices) != 1:
        return torch.empty_strided
    (device,) = devices
    allocate = get_direct_allocator(device)
    if allocate is None or read_setting(is_deterministic):
        return torch.empty_strided
    if device.type == "cuda" and read_setting(get_current_cuda_device) != device.index:
        return torch.empty_strided
    return lambda shape, strides, dtype, device: allocate(shape, strides, dtype)


def read_setting[T](get_value: Callable[[], T]) -> T:
    """Return get_value() for a global setting, such as TF32. A plan applies only while the value stays the same."""
    value = get_value()
    if (trace := active_trace.get(None)) is not None:
        trace.settings[get_value] = value
    return value


def launch_extension(name: str, device: torch.device, fields: Mapping[str, object]) -> None:
    """Launch a C++ or CUDA kernel from a host function. csrc/python/*_fields.h list the fields of each kernel."""
    if device.type == "cpu":
        launch = getattr(native, name)(fields, get_num_threads=torch.get_num_threads)
    else:
        launch = getattr(native, f"cuda_{name}")(fields, device=device.index, get_stream=make_stream_getter(device))
    active_trace.get().launches.append(launch.run)
