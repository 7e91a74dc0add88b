"""The class of a swapped third-party module, which selects the fused or the original forward per call."""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any, ClassVar, NamedTuple

from torch import Tensor, nn

from vgkern.nn.module_checks import is_unmodified
from vgkern.nn.replacement import ReplacementModule, add_fallback

type Methods = tuple[tuple[str, Any], ...]  # (name, function) pairs


class EquivalenceResult(NamedTuple):
    """The configuration in which a module passed the equivalence check. Pickles store the fields by position."""

    variant: dict[str, Any]  # additional arguments with which fused_forward equals the original forward
    positional_names: tuple[str, ...]  # of the original forward's parameters, in order
    defaults: dict[str, Any]
    tested_names: frozenset[str]  # the arguments that the test cases passed
    attributes: dict[str, Any]  # each attribute that either forward read, with its value during the check
    bypassed_submodules: dict[str, type[nn.Module]]  # called by the original forward, but not by fused_forward
    output_dim_order: tuple[int, ...] | None = None  # of the original output, if fused_forward's differs

    def bind_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any] | None:
        """Return the keyword arguments for fused_forward, or None if the call has an untested argument."""
        provided_arguments = {**dict(zip(self.positional_names, args, strict=False)), **kwargs}
        if len(provided_arguments) != len(args) + len(kwargs) or not self.tested_names.issuperset(provided_arguments):
            return None
        return {**self.defaults, **provided_arguments, **self.variant}

    def is_valid_for(self, module: "SwappedModule") -> bool:
        """Return whether the methods, attributes and submodules of `module` are unchanged since the check."""
        for name, method in module.original_methods:
            is_overridden = name != "forward" and name in module.__dict__
            if is_overridden or getattr(module.original_class, name, None) is not method:
                return False
        for name, expected in self.attributes.items():
            actual = getattr(module, name, None)
            if type(actual) is not type(expected) or actual != expected:
                return False
        return all(is_unmodified(module.get_submodule(name), cls) for name, cls in self.bypassed_submodules.items())


class SwappedModule(ReplacementModule):
    """The first base of a swapped third-party class. The last base is the original class, whose methods remain."""

    fused_class: ClassVar[type["SwappedModule"]]
    original_methods: ClassVar[Methods]  # of original_class, at the time of the swap
    fused_forward: ClassVar[Callable[..., Any]]  # raises TypeError or ValueError for unsupported arguments
    vgkern_swapped = True
    vgkern_equivalence: EquivalenceResult | None = None

    @add_fallback
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call fused_forward if the equivalence check covers this call."""
        equivalence = self.vgkern_equivalence
        if equivalence is None or not equivalence.is_valid_for(self):
            return NotImplemented
        arguments = equivalence.bind_arguments(args, kwargs)
        if arguments is None:
            return NotImplemented
        result = self.fused_forward(**arguments)
        if equivalence.output_dim_order is None:
            return result
        if isinstance(result, Tensor):
            return _set_dim_order(result, equivalence.output_dim_order)
        return _set_dim_order(result[0], equivalence.output_dim_order), *result[1:]

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle the two base classes, because pickle cannot import a dynamically created class by name."""
        return create_instance, (self.fused_class, self.original_class), self.__getstate__()


def get_swapped_class(fused_class: Any, original_class: Any) -> Any:
    """Return the subclass of `fused_class` and `original_class` for the latter's current methods."""
    names = {name for cls in original_class.__mro__ if cls not in (nn.Module, object) for name in vars(cls)}
    members = {name: getattr(original_class, name, None) for name in sorted(names) if not name.startswith("__")}
    methods = tuple(item for item in members.items() if item[0] == "forward" or isinstance(item[1], FunctionType))
    return _create_class(fused_class, original_class, methods)


def create_instance(fused_class: Any, original_class: Any) -> Any:
    """Return an uninitialized instance of the swapped class. Pickles reference this function by module and name."""
    return object.__new__(get_swapped_class(fused_class, original_class))


@functools.cache
def _create_class(fused_class: Any, original_class: Any, methods: Methods) -> Any:
    """Create a subclass of both classes, with the name and the forward signature of `original_class`."""

    def forward(self: SwappedModule, *args: Any, **kwargs: Any) -> Any:
        return SwappedModule.forward(self, *args, **kwargs)

    members = {
        "fused_class": fused_class,
        "original_class": original_class,
        "original_methods": methods,
        "__init__": original_class.__init__,
        "extra_repr": original_class.extra_repr,
        "forward": functools.wraps(original_class.forward)(forward),  # for inspect.signature
        "__module__": __name__,
    }
    return type(original_class.__name__, (fused_class, original_class), members)


def _set_dim_order(tensor: Tensor, dim_order: tuple[int, ...]) -> Tensor:
    """Return `tensor` with its axes stored in `dim_order`, outermost first."""
    if tensor.dim() != len(dim_order):
        return tensor
    return tensor.permute(dim_order).contiguous().permute([dim_order.index(axis) for axis in range(len(dim_order))])
