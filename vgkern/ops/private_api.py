"""Every private or undocumented name of torch and Triton that vgkern uses outside vgkern.compiler.

A new release may move any of them. Each name that is resolved at import has a default that is correct but slower, and
python_tests/test_private_api.py reports the name.
"""

import functools
import pkgutil
import sys
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad


@functools.cache
def resolve_symbol(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise ImportError(f"vgkern requires {name}, which the installed version does not have") from error


def resolve_or_default(name: str, default: object) -> Any:
    try:
        return resolve_symbol(name)
    except ImportError:
        return default


def _resolve_flag_owner(module: str, flag: str, default: object) -> Any:
    """Return the module that has the global variable `flag`, or an object whose `flag` is `default`."""
    has_flag = resolve_or_default(f"{module}:{flag}", None) is not None
    return resolve_symbol(module) if has_flag else SimpleNamespace(**{flag: default})


# torch. A default that cannot detect whether a mode or a transform is active reports that one is.

_count_dispatch_modes = resolve_or_default("torch._C:_len_torch_dispatch_stack", lambda: 1)
_has_function_mode = resolve_or_default("torch._C:_is_torch_function_mode_enabled", lambda: True)
_count_function_modes = resolve_or_default("torch._C:_len_torch_function_stack", lambda: 2)
_get_function_mode = resolve_or_default("torch._C:_get_function_stack_at", lambda index: None)
_pop_function_mode = resolve_or_default("torch._C:_pop_torch_function_stack", None)
_push_function_mode = resolve_or_default("torch._C:_push_on_torch_function_stack", None)
_DeviceContext = (
    _pop_function_mode and _push_function_mode and resolve_or_default("torch.utils._device:DeviceContext", None)
)
_is_jit_tracing = resolve_or_default("torch._C:_is_tracing", getattr(torch.jit, "is_tracing", lambda: False))
_is_in_torch_func = resolve_or_default("torch._C:_are_functorch_transforms_active", None)
_may_be_in_torch_func = _is_in_torch_func or (lambda: True)
_get_dispatch_modes = resolve_or_default("torch.utils._python_dispatch:_get_current_dispatch_mode_stack", list)
_TRACING_TENSOR_TYPES = (
    resolve_or_default("torch._subclasses.fake_tensor:FakeTensor", ()),
    resolve_or_default("torch._subclasses.functional_tensor:FunctionalTensor", ()),
)
_has_global_module_hooks = resolve_or_default("torch.nn.modules.module:_has_any_global_hook", lambda: True)
_profiler = _resolve_flag_owner("torch.autograd.profiler", "_is_profiler_enabled", False)
_forward_ad = _resolve_flag_owner("torch.autograd.forward_ad", "_current_level", 0)

any_requires_grad = resolve_or_default(
    "torch._C:_any_requires_grad",
    lambda *tensors: any(tensor is not None and tensor.requires_grad for tensor in tensors),
)
is_any_autocast_enabled = resolve_or_default("torch._C:_is_any_autocast_enabled", lambda: True)
get_current_cuda_device = resolve_or_default("torch._C:_cuda_getDevice", torch.cuda.current_device)
is_deterministic = resolve_or_default(
    "torch._C:_get_deterministic_algorithms", torch.are_deterministic_algorithms_enabled
)
# A context in which an op skips its autograd formula. Without it, traced programs run the reference.
below_autograd = resolve_or_default("torch._C:_AutoDispatchBelowAutograd", None)
record_function = resolve_or_default("torch._C._profiler:_RecordFunctionFast", torch.profiler.record_function)


def get_direct_allocator(device: torch.device) -> Callable[[Sequence[int], Sequence[int], torch.dtype], Tensor] | None:
    """Return the empty_strided that Inductor's generated code calls, which skips the dispatcher, or None.

    It allocates on the current CUDA device, and does not fill memory under torch.use_deterministic_algorithms.
    """
    if device.type == "cuda":
        return resolve_or_default("torch._C._dynamo.guards:_empty_strided_cuda", None)
    return resolve_or_default("torch._C._dynamo.guards:_empty_strided_cpu", None) if device.type == "cpu" else None


def compute_relu_grad(grad: Tensor, x: Tensor) -> Tensor:
    """Return `grad` where x > 0 and 0 elsewhere. On a CPU this is several times as fast as torch.where."""
    return torch.ops.aten.threshold_backward(grad, x, 0)


def is_tracing_or_in_dispatch_mode() -> bool:
    """Return whether a tracer or a mode, such as FlopCounterMode, must observe each op."""
    return _count_dispatch_modes() > 0 or _is_jit_tracing() or (_has_function_mode() and not has_default_device_mode())


def has_default_device_mode() -> bool:
    """Return whether the only torch function mode is that of torch.set_default_device or `with torch.device(...)`."""
    return _count_function_modes() == 1 and type(_get_function_mode(0)) is _DeviceContext


def may_need_slow_path() -> bool:
    """Return whether any mode, tracer or transform is active. It is one call, since every op makes it."""
    return (
        _count_dispatch_modes() > 0
        or _has_function_mode()
        or _is_jit_tracing()
        or _forward_ad._current_level >= 0
        or _may_be_in_torch_func()
    )


def call_without_function_mode[T](function: Callable[..., T], *args: object) -> T:
    """Call function(*args) with the innermost torch function mode removed."""
    mode = _pop_function_mode()
    try:
        return function(*args)
    finally:
        _push_function_mode(mode)


def is_profiling() -> bool:
    return _profiler._is_profiler_enabled


def may_be_transformed() -> bool:
    """Return whether forward-mode AD or a torch.func transform may be active."""
    return _forward_ad._current_level >= 0 or _may_be_in_torch_func()


def is_transformed(*tensors: Tensor | None) -> bool:
    if _is_in_torch_func is None:
        if any(tensor is not None and torch.func.debug_unwrap(tensor) is not tensor for tensor in tensors):
            return True
    elif _is_in_torch_func():
        return True
    return _forward_ad._current_level >= 0 and any(
        tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors
    )


def overrides_torch_functions(tensor: Tensor) -> bool:
    """Return whether `tensor` is of a subclass that overrides __torch_function__ or __torch_dispatch__."""
    cls: Any = type(tensor)
    if cls is Tensor or cls is torch.nn.Parameter or issubclass(cls, _TRACING_TENSOR_TYPES):
        return False
    function_hook = getattr(cls.__torch_function__, "__func__", cls.__torch_function__)
    default_hooks = Tensor.__torch_function__.__func__, torch.nn.Parameter.__torch_function__  # type: ignore[attr-defined]
    return function_hook not in default_hooks or cls.__torch_dispatch__ is not Tensor.__torch_dispatch__


def get_version(tensor: Tensor) -> int:
    """Return the counter that each in-place update of `tensor` increments."""
    return tensor._version


def get_submodules(module: torch.nn.Module) -> dict[str, Any]:
    """Return the direct submodules by name. Unlike named_children, it repeats one that has several names."""
    return module._modules


def has_hooks(module: torch.nn.Module) -> bool:
    return bool(
        len(module._forward_pre_hooks)
        or len(module._forward_hooks)
        or len(module._backward_pre_hooks)
        or len(module._backward_hooks)
        or _has_global_module_hooks()
    )


def has_legacy_backward_hook(module: torch.nn.Module) -> bool:
    """Return whether register_backward_hook was called. Such a hook receives the last autograd node's gradients."""
    return module._is_full_backward_hook is False


def has_user_function_mode() -> bool:
    """Return whether a TorchFunctionMode that is defined outside torch is active."""
    get_modes = resolve_or_default("torch.overrides:_get_current_function_mode_stack", None)
    return get_modes is None or any(not type(mode).__module__.startswith("torch.") for mode in get_modes())


def remove_forward_pre_hook(module: torch.nn.Module, hook: Callable[..., Any]) -> None:
    """Remove every registration of `hook` from `module`, without its handle."""
    for hook_id in [
        hook_id for hook_id, registered_hook in module._forward_pre_hooks.items() if registered_hook is hook
    ]:
        del module._forward_pre_hooks[hook_id]


def get_block_method_names(layer_class: type[torch.nn.Module]) -> tuple[str, ...]:
    """Return the names of the methods that the forward of a torch.nn transformer layer calls."""
    is_decoder = layer_class is torch.nn.TransformerDecoderLayer
    return ("_sa_block", "_mha_block", "_ff_block") if is_decoder else ("_sa_block", "_ff_block")


def get_raw_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Return function.apply without the Python wrapper that only torch.func needs."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def make_stream_getter(device: torch.device) -> Callable[[], int]:
    get_stream = resolve_or_default(
        "torch._C:_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
    )
    return functools.partial(get_stream, device.index)


def assume_constant_result(function: Any) -> Any:
    """Mark `function` as torch.compiler.assume_constant_result does, without importing torch._dynamo."""
    function._dynamo_marked_constant = True
    return function


def specialize_floats() -> Any:
    """Return a context or decorator under which torch.compile specializes Python floats, even with dynamic shapes."""
    return resolve_symbol("torch._dynamo:config").patch(specialize_float=True)


def iterate_flop_registries() -> Iterator[dict[Any, Any]]:
    """Yield the formula registry of each active FlopCounterMode."""
    if "torch.utils.flop_counter" in sys.modules:  # importing the module would import Triton
        counter_mode_class = resolve_or_default("torch.utils.flop_counter:_FlopCounterMode", ())
        yield from (
            mode.counter.flop_registry for mode in _get_dispatch_modes() if isinstance(mode, counter_mode_class)
        )


# Triton, which is imported on first use


class LoadedKernel(NamedTuple):
    """The CUDA driver arguments for launching a kernel that Triton has compiled."""

    function: int
    thread_count: int
    shared_bytes: int
    param_types: dict[str, Any]  # Triton's type name for each argument; a tuple of names for a tuple
    get_stream: Callable[[], int]


def get_loaded_kernel(compiled_kernel: Any) -> LoadedKernel | None:
    """Describe the result of kernel[grid](...). Return None if a launch needs more than grid, block and parameters."""
    launcher = compiled_kernel.run
    if type(launcher) is not resolve_symbol("triton.backends.nvidia.driver:CudaLauncher"):
        return None
    metadata = compiled_kernel.metadata
    if (
        metadata.num_ctas != 1
        or metadata.instrumentation_mode
        or launcher.global_scratch_size
        or launcher.profile_scratch_size
        or launcher.launch_cooperative_grid
        or launcher.launch_pdl
    ):
        return None
    driver = resolve_symbol("triton.runtime:driver").active
    return LoadedKernel(
        function=compiled_kernel.function,
        thread_count=32 * metadata.num_warps,
        shared_bytes=metadata.shared,
        param_types=compiled_kernel.src.signature,
        get_stream=functools.partial(driver.get_current_stream, driver.get_current_device()),
    )


class InterpreterInternals(NamedTuple):
    """The parts of the Triton interpreter that vgkern/ops/triton_interpreter.py patches."""

    module: Any
    builder: Any  # the class that implements the operations
    handle: Any  # the class that holds a block's values
    function: Any  # the class that @triton.jit returns
    patch_language: Any  # redirects triton.language to the interpreter, and returns a scope that restores it
    tensor_patcher: str  # the name of the module's function that gives tl.tensor its Python operators


def get_interpreter_internals() -> InterpreterInternals:
    module = "triton.runtime.interpreter"
    return InterpreterInternals(
        module=resolve_symbol(module),
        builder=resolve_symbol(f"{module}:InterpreterBuilder"),
        handle=resolve_symbol(f"{module}:TensorHandle"),
        function=resolve_symbol(f"{module}:InterpretedFunction"),
        patch_language=resolve_symbol(f"{module}:_patch_lang"),
        tensor_patcher=resolve_symbol(f"{module}:_patch_lang_tensor").__name__,
    )
