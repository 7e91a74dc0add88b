"""A kernel as a function from named tuples of tensors to a named tuple of results, and as a registered torch op."""

import functools
import typing
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from vgkern.ops.extension import native
from vgkern.ops.plans import Tensors, lookup_plan, trace_plan
from vgkern.ops.private_api import (
    is_profiling,
    is_tracing_or_in_dispatch_mode,
    iterate_flop_registries,
    record_function,
)
from vgkern.ops.seeds import Seed
from vgkern.ops.symbolic_tensor import SymTensor

library = torch.library.Library("vgkern", "DEF")
_SCHEMA_TYPES = {bool: "bool", int: "SymInt", float: "float", float | None: "float?", str: "str"}


class Kernel[OptionsT: NamedTuple, ResultsT: NamedTuple]:
    """A kernel with a plan cache. run(options, seed, *groups) takes a named tuple of tensors per `input_types` entry.

    `validate`, `allocate` and `launch` are ordinary host code. They are traced with symbolic sizes and strides (see
    plans.py), so every comparison in them is checked again on every call, in C++.

    Args:
        name: of the torch op vgkern::<name>, which tracers and dispatch modes see. The fields of `input_types`,
            `options_type` and `results_type` are its schema, which exported programs store.
        validate: (options, *groups). It raises unless `launch` is safe for these arguments.
        allocate: (options, *groups) -> uninitialized results. It is also the torch op's fake implementation.
        launch: (options, seed, *groups, results). It fills the results with launch_extension or launch_triton, and may
            allocate workspaces with Tensor.new_empty.
        count_flops: (options, first group) -> the count for FlopCounterMode: matrix products only, as in torch.
        size_option: an integer option that is a length, and so is passed at launch and left out of the cache key.
    """

    def __init__(
        self,
        name: str,
        *,
        options_type: type[OptionsT],
        input_types: Mapping[str, type[NamedTuple]],
        results_type: type[ResultsT],
        validate: Callable[..., object],
        allocate: Callable[..., ResultsT],
        launch: Callable[..., None],
        count_flops: Callable[..., int] | None = None,
        size_option: str | None = None,
    ) -> None:
        self.name, self.options_type, self.input_types = name, options_type, input_types
        self.results_type, self.allocate, self.launch = results_type, allocate, launch
        self._validate_launch, self._count_flops = validate, count_flops
        self._size_index = None if size_option is None else options_type._fields.index(size_option)
        self._register_torch_op()

    def run(self, options: OptionsT, seed: Seed, *groups: Tensors) -> ResultsT:
        call = None if is_tracing_or_in_dispatch_mode() else self._bind_plan(options, seed, groups)
        return self.call_torch_op(options, seed, *groups) if call is None else self.execute(call)

    def execute(self, call: native.Call) -> ResultsT:
        if is_profiling():
            with record_function(f"vgkern::{self.name}"):
                return call.run()
        return call.run()

    def _bind_plan(self, options: OptionsT, seed: Seed, groups: Sequence[Tensors]) -> native.Call | None:
        """Return the plan for these arguments, traced if it is not cached, or None unless all tensors are dense."""
        static_options, size = (options, None) if self._size_index is None else self._split_size(options)
        key, arguments = (self, static_options), (seed, size, *groups)
        call = lookup_plan(key, *arguments)
        if call is None and native.get_signature(*arguments) is not None:
            # Also on the concrete tensors, for the checks that depend only on the key.
            self._validate_launch(options, *groups)
            return trace_plan(functools.partial(self._validate_and_launch, options), key, arguments, options=options)
        return call

    def _validate_and_launch(self, options: OptionsT, seed: Seed, size: int | None, *groups: Tensors) -> Tensors:
        options = self._replace_size(options, size)
        self._validate_launch(options, *groups)
        _validate_seed(seed, cast(Tensor, groups[0][0]).device)
        results = self.allocate(options, *groups)
        self.launch(options, seed, *groups, results)
        return results

    def _split_size(self, options: OptionsT) -> tuple[Hashable, int]:
        index = cast(int, self._size_index)
        return options[:index] + options[index + 1 :], options[index]

    def _replace_size(self, options: OptionsT, size: int | None) -> OptionsT:
        if (index := self._size_index) is None:
            return options
        return options._make((*options[:index], size, *options[index + 1 :]))

    # The torch op

    def _register_torch_op(self) -> None:
        tensor_params = [f"Tensor? {group}_{field}" for group, cls in self.input_types.items() for field in cls._fields]
        option_types = typing.get_type_hints(self.options_type)
        option_params = [f"{_SCHEMA_TYPES[cls]} {field}" for field, cls in option_types.items()]
        return_schema = ", ".join(f"Tensor {field}" for field in self.results_type._fields)
        library.define(f"{self.name}({', '.join([*tensor_params, *option_params])}, Tensor? seed) -> ({return_schema})")
        library.impl(self.name, self._run_torch_op, "CompositeExplicitAutograd")
        torch.library.register_fake(f"vgkern::{self.name}", self._run_fake_torch_op, lib=library)
        self.torch_op = getattr(torch.ops.vgkern, self.name).default

    def call_torch_op(self, options: OptionsT, seed: Seed, *groups: Tensors) -> ResultsT:
        if not torch.compiler.is_compiling():
            # A FlopCounterMode copies torch's formulas when it is created, which may be before vgkern is imported.
            for formulas in iterate_flop_registries() if self._count_flops else ():
                formulas.setdefault(self.torch_op.overloadpacket, self._count_torch_op_flops)
            if isinstance(seed, int):
                seed = torch.full((), seed, device=cast(Tensor, groups[0][0]).device)
        results = self.torch_op(*[tensor for group in groups for tensor in group], *options, seed)
        results_type: Callable[..., ResultsT] = self.results_type
        return results_type(results) if len(self.results_type._fields) == 1 else results_type(*results)

    def unflatten_arguments(self, arguments: Sequence[object]) -> tuple[OptionsT, Seed, list[Any]]:
        """Return the torch op's arguments as (options, seed, groups)."""
        values = iter(arguments)
        groups = [cls._make([next(values) for _ in cls._fields]) for cls in self.input_types.values()]
        options = self.options_type._make([next(values) for _ in self.options_type._fields])
        return options, cast(Seed, next(values)), groups

    def _run_torch_op(self, *arguments: object) -> Tensor | Tensors | None:
        options, seed, groups = self.unflatten_arguments(list(map(_unwrap_subclass, arguments)))
        if (call := self._bind_plan(options, seed, groups)) is None:
            named_tensors = [("seed", seed), *(item for group in groups for item in group._asdict().items())]
            names = [name for name, tensor in named_tensors if native.get_signature(tensor) is None]
            raise TypeError(f"{', '.join(names)} must hold its values in memory, got a tensor with no storage")
        return pack_torch_op_results(self.execute(call))

    def _run_fake_torch_op(self, *arguments: object) -> Tensor | Tensors | None:
        options, _, groups = self.unflatten_arguments(arguments)
        return pack_torch_op_results(self.allocate(options, *groups))

    def _count_torch_op_flops(self, *arguments: object, out_val: object) -> int:
        options, _, groups = self.unflatten_arguments(arguments)
        return self._count_flops(options, groups[0]) if self._count_flops else 0


def pack_torch_op_results(results: Tensors) -> Tensor | Tensors | None:
    return results[0] if len(results) == 1 else tuple(results)


def _validate_seed(seed: object, device: torch.device) -> None:
    if isinstance(seed, SymTensor) and (seed.dtype, seed.shape, seed.device) != (torch.int64, (), device):
        raise ValueError(f"seed must be an int64 scalar on {device}, got {seed.dtype} {seed.shape} on {seed.device}")


def _unwrap_subclass(value: object) -> object:
    is_subclass = isinstance(value, Tensor) and type(value) not in (Tensor, torch.nn.Parameter)
    return cast(Tensor, value).as_subclass(Tensor) if is_subclass else value
