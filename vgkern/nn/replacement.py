"""The base of every class that `swap` installs, and the fallback to the original class's forward."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, ClassVar, cast

import torch
from torch import nn
from torch.compiler import is_compiling
from torch.fx import Proxy

from vgkern.nn.module_checks import has_patched_functional, has_patched_method
from vgkern.ops.private_api import (
    assume_constant_result,
    has_legacy_backward_hook,
    has_user_function_mode,
    is_tracing_or_in_dispatch_mode,
)

# The instance attributes that `swap` adds.
_SWAP_ATTRIBUTES = "vgkern_swapped", "vgkern_equivalence", "discard_weights"
# The names of those attributes in pickles from vgkern 0.1.0.
_LEGACY_ATTRIBUTES = {"vgkern_findings": "vgkern_equivalence", "skips_weights": "discard_weights"}
# For a module with an instance attribute `forward`: original_class.forward at the time of that assignment. A wrapper
# calls the bound method that it replaced, which a later patch of the class does not affect.
_wrapped_forwards: weakref.WeakKeyDictionary[nn.Module, Callable[..., Any]] = weakref.WeakKeyDictionary()


class ReplacementModule(nn.Module):
    """A module with a fused forward that replaces an instance of `original_class`."""

    original_class: ClassVar[type[nn.Module]]
    torch_class: ClassVar[type[nn.Module]] = nn.Module  # the torch.nn class whose forward is reimplemented, if any
    vgkern_swapped = True  # False if the user constructed the module

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({_LEGACY_ATTRIBUTES.get(name, name): value for name, value in state.items()})

    def __setattr__(self, name: str, value: Any) -> None:
        # torch.ao.quantization assigns qconfig to every module, and then looks each module up by its exact class.
        if name == "qconfig" and self.vgkern_swapped and not nn.utils.parametrize.is_parametrized(self):
            restore_original_class(self)
        elif name == "forward" and name not in self.__dict__:
            _wrapped_forwards[self] = self.original_class.forward
        nn.Module.__setattr__(self, name, value)


def restore_original_class(module: Any) -> None:
    """Undo `swap` for `module`, excluding its submodules."""
    module.__class__ = module.original_class
    for name in _SWAP_ATTRIBUTES:
        vars(module).pop(name, None)


def add_fallback[Forward: Callable[..., Any]](fused_forward: Forward) -> Forward:
    """Decorate a ReplacementModule's forward to call `original_class.forward` wherever the results could differ.

    The original forward receives the caller's arguments unchanged. It runs if:
    - `_requires_original_forward` is true, or the module has a hook that depends on the autograd graph's structure;
    - `fused_forward` returns NotImplemented;
    - the module was swapped and `fused_forward` raises TypeError or ValueError. The original forward then accepts the
      arguments or raises its own error.
    """

    @functools.wraps(fused_forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        proxy = _find_proxy(args or tuple(kwargs.values()))
        if proxy is not None:
            # torch.fx treats the torch.nn modules as leaves, so their replacements are leaves too.
            if proxy.tracer.root is not self and self.original_class is self.torch_class:
                return proxy.tracer.create_proxy("call_module", proxy.tracer.path_of_module(self), args, kwargs)
        elif not (_requires_original_forward(self.torch_class) or has_legacy_backward_hook(self)):
            try:
                result = fused_forward(self, *args, **kwargs)
            except (TypeError, ValueError):
                if not self.vgkern_swapped:
                    raise
            else:
                if result is not NotImplemented:
                    return result
        if "forward" in self.__dict__ and self in _wrapped_forwards:
            return _wrapped_forwards[self](self, *args, **kwargs)
        return self.original_class.forward(self, *args, **kwargs)

    return cast(Forward, forward)


def _find_proxy(arguments: tuple[Any, ...]) -> Any:
    """Return the first torch.fx.Proxy in `arguments`, or None."""
    for argument in arguments:
        if isinstance(argument, Proxy):
            return argument
    return None


@assume_constant_result
def _requires_original_forward(torch_class: type[nn.Module]) -> bool:
    """Return whether a monkeypatch, a TorchFunctionMode or the ONNX exporter depends on torch's implementation."""
    if has_patched_functional() or (torch_class is not nn.Module and has_patched_method(torch_class, "forward")):
        return True
    return (is_tracing_or_in_dispatch_mode() or is_compiling()) and (
        has_user_function_mode() or torch.onnx.is_in_onnx_export()
    )
