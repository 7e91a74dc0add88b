"""A proxy that the equivalence check runs, so that the user's module is never called or modified."""

import inspect
import numbers
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from vgkern.nn.adapters.rule import ReplacementRule, UnsupportedModuleError
from vgkern.nn.adapters.swapped import get_swapped_class

_MISSING = object()
_BASE_ATTRIBUTE_NAMES = frozenset(vars(nn.Module()))
_METHOD_CLASSES = FunctionType, staticmethod, classmethod, property


def is_constant(value: Any) -> bool:
    """Return whether `value` is immutable and cheap to compare, so that every call can check it for changes."""
    if isinstance(value, tuple):
        return all(map(is_constant, value))
    return value is None or isinstance(value, numbers.Number | str)


def get_state_names(module: nn.Module) -> list[str]:
    """Return the attributes on which the forward of a third-party `module` could depend, except its submodules."""
    classes = [cls for cls in type(module).__mro__[:-1] if not cls.__module__.startswith("torch.nn.")]
    if not classes:
        return []
    names = [name for cls in classes for name, value in vars(cls).items() if not callable(value)]
    names += [name for name in vars(module) if name not in _BASE_ATTRIBUTE_NAMES]
    return [name for name in names if not name.startswith("__")]


def sample_normal(*shape: int) -> Tensor:
    """Return a float64 CPU tensor of standard normal samples."""
    return torch.randn(shape, dtype=torch.float64, device="cpu")


class ModuleProxy:
    """Provides `module`, which has the code and constants of `original`, no hooks, and random float64 CPU parameters.

    The parameters are random because a trained or zero-initialized one could mask a difference. The proxy records the
    attributes read and the submodules called. It raises UnsupportedModuleError on an access that the fused forward
    would not reproduce.
    """

    def __init__(self, original: nn.Module, rule: ReplacementRule) -> None:
        self.original, self.rule = original, rule
        self.read_attributes: dict[str, Any] = {}
        self.called_submodules: dict[str, type[nn.Module]] = {}
        self.parameters: list[Tensor] = []
        self._submodules: list[nn.Module] = []
        # The fused forward reads these at every call, so they are not recorded as constants.
        self._overrides: dict[str, Any] = {
            "discard_weights": False,
            "vgkern_swapped": True,
            "original_class": type(original),
            "torch_class": rule.fused_class.torch_class,
        }
        for name in rule.member_names:
            if (member := getattr(original, name, None)) is not None:
                self._overrides[name] = self._copy_member(member, name)

        def reject_assignment(_: Any, name: str, value: Any) -> None:
            raise UnsupportedModuleError(f"forward assigns self.{name}; expected no side effects")

        members = {"__getattribute__": lambda _, name: self._get_attribute(name), "__setattr__": reject_assignment}
        proxy_class = type("ModuleProxy", (get_swapped_class(rule.fused_class, type(original)),), members)
        self.module: Any = object.__new__(proxy_class)

    def set_mode(self, *, training: bool, dropout_p: float) -> None:
        """Set the training flag and the dropout probability of `module` and its submodules."""
        self._overrides["training"] = training
        if isinstance(getattr(self.original, "dropout", None), numbers.Real):
            self._overrides["dropout"] = dropout_p
        for submodule in self._submodules:
            submodule.training = training
            if isinstance(submodule, nn.Dropout):
                submodule.p = dropout_p

    def _copy_member(self, member: Tensor | nn.Module, path: str) -> Any:
        """Return a copy of the parameter or submodule at `path`, with random values."""
        if isinstance(member, Tensor):
            fan_in = member.shape[1:].numel() if member.dim() > 1 else 1
            self.parameters.append(nn.Parameter(sample_normal(*member.shape) / max(fan_in, 1) ** 0.5))
            return self.parameters[-1]
        if "forward" in vars(member) or nn.utils.parametrize.is_parametrized(member):
            modification = "a replaced forward" if "forward" in vars(member) else "a parametrization"
            raise UnsupportedModuleError(f"submodule {path} has {modification}; expected an unmodified module")
        submodule = object.__new__(type(member))
        nn.Module.__init__(submodule)
        for name, value in vars(member).items():
            if name not in _BASE_ATTRIBUTE_NAMES and is_constant(value):
                setattr(submodule, name, value)
        children: list[tuple[str, Any]] = [*member.named_parameters(recurse=False), *member.named_children()]
        for name, child in children:
            setattr(submodule, name, self._copy_member(child, f"{path}.{name}"))
        if getattr(member, "bias", _MISSING) is None:
            submodule.register_parameter("bias", None)
        submodule.register_forward_pre_hook(lambda *_: self.called_submodules.update({path: type(member)}))
        self._submodules.append(submodule)
        return submodule

    def _get_attribute(self, name: str) -> Any:
        """Return attribute `name` of `module`, and record it if it is a constant of `original`."""
        if name in self._overrides:
            return self._overrides[name]
        is_method = isinstance(inspect.getattr_static(self.module, name, None), _METHOD_CLASSES)
        if name.startswith("__") or (is_method and name not in vars(self.original)):
            return object.__getattribute__(self.module, name)
        value = getattr(self.original, name, _MISSING)
        if value is _MISSING:
            self.read_attributes[name] = None
            raise AttributeError(name)
        if not is_constant(value):
            raise UnsupportedModuleError(
                f"forward reads self.{name} of type {type(value).__name__}; expected a number, string, tuple or None"
            )
        allowed_names = self.rule.allowed_attribute_names
        if allowed_names is not None and name not in allowed_names:
            raise UnsupportedModuleError(
                f"forward reads self.{name} = {value!r}; expected only {', '.join(allowed_names)}"
            )
        self.read_attributes[name] = value
        return value
