"""Checks for hooks and monkeypatches, which a fused implementation would bypass."""

import operator
from types import BuiltinFunctionType
from typing import Any

import torch.nn.functional as F
from torch import nn

from vgkern.ops.private_api import assume_constant_result, has_hooks

# The functions in torch.nn.functional that the fused modules replace or differentiate manually.
_FUNCTION_NAMES = (
    *("multi_head_attention_forward", "scaled_dot_product_attention", "linear", "softmax"),
    *("dropout", "layer_norm", "relu", "gelu", "prelu"),
)
_get_functions = operator.attrgetter(*_FUNCTION_NAMES)


def is_unmodified(module: nn.Module, cls: type[nn.Module]) -> bool:
    """Return whether calling `module` runs only `cls.forward`: no hook, subclass, monkeypatch or parametrization."""
    return (
        type(module) is cls
        and "forward" not in module.__dict__
        and not has_hooks(module)
        and not has_patched_method(getattr(cls, "torch_class", cls), "forward")
    )


@assume_constant_result
def has_patched_method(cls: type[nn.Module], name: str) -> bool:
    """Return whether `cls` is a torch.nn class whose method `name` has been replaced."""
    return cls.__module__.startswith("torch.nn.") and not _is_torch_function(getattr(cls, name), name)


def has_patched_functional() -> bool:
    """Return whether a function in _FUNCTION_NAMES has been replaced in torch.nn.functional."""
    functions = _get_functions(F)
    return functions != _UNPATCHED_FUNCTIONS and not all(map(_is_torch_function, functions, _FUNCTION_NAMES))


def _is_torch_function(function: Any, name: str) -> bool:
    """Return whether `function` is torch's function `name`. functools.wraps copies __name__ but not __globals__."""
    if getattr(function, "__name__", None) != name:
        return False
    module_name = getattr(function, "__globals__", {}).get("__name__", "")
    return module_name.startswith("torch.nn.") or isinstance(function, BuiltinFunctionType)


_UNPATCHED_FUNCTIONS = tuple(
    function if _is_torch_function(function, name) else None
    for function, name in zip(_get_functions(F), _FUNCTION_NAMES, strict=True)
)
