"""Dispatch: from an op's arguments to a kernel launch, the reference or the fallback."""

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from vgkern.ops import backends, private_api
from vgkern.ops.autograd import apply_with_autograd, describe_unsupported_transform
from vgkern.ops.checks import validate_dropout_p
from vgkern.ops.extension import native
from vgkern.ops.kernel import Kernel, library, pack_torch_op_results
from vgkern.ops.plans import Tensors, lookup_plan, trace_plan
from vgkern.ops.precision import disable_autocast, get_autocast_state
from vgkern.ops.private_api import any_requires_grad, is_any_autocast_enabled, is_transformed, may_need_slow_path
from vgkern.ops.seeds import Seed, generate_device_seed, generate_seed


class Op[OptionsT: NamedTuple, InputsT: NamedTuple, ResultsT: NamedTuple](Kernel[OptionsT, ResultsT]):
    """A forward kernel with validation, backend selection and autograd. Call it as op(options, inputs).

    The options need a field `backend`, which is set here. If they have a `dropout_p` above 0, a seed is generated. The
    first input is never None. The arguments that are not described here are Kernel's.

    Args:
        display_name: names the op in warnings and errors.
        outputs: the first fields of `results_type`, which the caller receives. The rest are only for backward.
        unsaved: the results that backward does not read. It gets None for them, and users may modify them in place.
        unsaved_inputs: the inputs whose values only the reference reads. Users may modify them before backward.
        optional_grads: the outputs whose gradient may be None in the backward kernel.
        validate: (options, inputs) -> the options, with Python numbers. It raises on invalid arguments.
        convert: (options, inputs) -> the inputs, in the dtypes and forms that the backends take.
        get_unsupported_reason: (options, inputs) -> why no kernel supports these converted inputs, or None.
        backward: (options, seed, inputs, results, grad_outputs, needs_input_grad) -> the inputs' gradients. An unused
            output's gradient is None. Without `backward`, the op is not differentiable.
        reference: (options, seed, inputs) -> the outputs, computed with PyTorch ops.
        fallback: like `reference`, if there is a faster implementation with PyTorch ops.
        get_saved_inputs: (options, inputs, results) -> what to save for backward in place of the inputs. The reference
            must have the same derivative there.
    """

    def __init__(
        self,
        name: str,
        *,
        display_name: str,
        options_type: type[OptionsT],
        inputs_type: type[InputsT],
        results_type: type[ResultsT],
        outputs: Sequence[str],
        unsaved: Sequence[str] = (),
        unsaved_inputs: Sequence[str] = (),
        optional_grads: Sequence[str] = (),
        validate: Callable[[OptionsT, InputsT], OptionsT],
        convert: Callable[[OptionsT, InputsT], InputsT],
        get_unsupported_reason: Callable[[OptionsT, InputsT], str | None],
        allocate: Callable[[OptionsT, InputsT], ResultsT],
        launch: Callable[[OptionsT, Seed, InputsT, ResultsT], None],
        backward: Callable[[OptionsT, Seed, InputsT, ResultsT, ResultsT, InputsT], Tensors] | None = None,
        reference: Callable[[OptionsT, Seed, InputsT], ResultsT],
        fallback: Callable[[OptionsT, Seed, InputsT], ResultsT] | None = None,
        get_saved_inputs: Callable[[OptionsT, InputsT, ResultsT], InputsT] | None = None,
        count_flops: Callable[[OptionsT, InputsT], int] | None = None,
        size_option: str | None = None,
    ) -> None:
        if results_type._fields[: len(outputs)] != tuple(outputs):
            raise ValueError(f"results_type must start with the outputs {outputs}, got {results_type._fields}")
        self.display_name, self.inputs_type = display_name, inputs_type
        self.input_count, self.output_count = len(inputs_type._fields), len(outputs)
        self._unsaved, self._optional_grads = unsaved, optional_grads
        self.unsaved_input_indices = tuple(map(inputs_type._fields.index, unsaved_inputs))
        result_indices = enumerate(results_type._fields, self.input_count)
        self.select_saved: Callable[[Tensors], Tensors] = operator.itemgetter(  # from (*inputs, *results, None)
            *(-1 if field in unsaved_inputs else index for index, field in enumerate(inputs_type._fields)),
            *(-1 if field in unsaved else index for index, field in result_indices),
        )
        self.validate, self.convert, self.get_unsupported_reason = validate, convert, get_unsupported_reason
        self.backward, self.get_saved_inputs = backward, get_saved_inputs
        self.reference, self.fallback = reference, fallback or reference
        super().__init__(
            name,
            options_type=options_type,
            input_types={"input": inputs_type},
            results_type=results_type,
            validate=self._validate_direct_call,
            allocate=allocate,
            launch=launch,
            count_flops=count_flops,
            size_option=size_option,
        )

    def __call__(self, options: OptionsT, inputs: InputsT) -> ResultsT:
        if is_compiling() or may_need_slow_path():
            if is_compiling() or private_api.is_tracing_or_in_dispatch_mode() or private_api.may_be_transformed():
                return self._dispatch_slow_path(options, None, inputs)
            # What remains is torch.set_default_device's mode. It runs Python code for every tensor method.
            return private_api.call_without_function_mode(self, options, inputs)
        dropout_p = getattr(options, "dropout_p", 0.0)
        has_dropout = (dropout_p if type(dropout_p) is float else validate_dropout_p(dropout_p)) > 0
        seed = generate_seed(inputs[0]) if has_dropout and isinstance(inputs[0], Tensor) else None
        return self._dispatch(options, seed, inputs, is_converted=False)

    def _dispatch(self, options: OptionsT, seed: Seed, inputs: InputsT, is_converted: bool) -> ResultsT:
        static_options, size = (options, None) if self._size_index is None else self._split_size(options)
        key = self, static_options, backends.requested, is_converted, is_any_autocast_enabled() and get_autocast_state()
        call = lookup_plan(key, seed, size, inputs)
        if call is None:
            return self._dispatch_slow_path(options, seed, inputs, is_converted, key, size)
        return self._run_cached(call, seed, size, inputs)

    def _run_cached(self, call: native.Call, seed: Seed, size: int | None, inputs: InputsT) -> ResultsT:
        options = call.options if size is None else self._replace_size(call.options, size)
        if call.needs_conversion:
            return self._dispatch(options, seed, self.convert(options, inputs), is_converted=True)
        if self.backward and torch.is_grad_enabled() and any_requires_grad(*inputs):
            return self.results_type(*apply_with_autograd((self, call, options, seed, inputs), *inputs))
        return self.forward(call, options, seed, inputs)

    def forward(self, call: native.Call | None, options: OptionsT, seed: Seed, inputs: InputsT) -> ResultsT:
        """Run the kernel without autograd. `call` is its plan, if that has been looked up."""
        return self.run(options, seed, inputs) if call is None else self.execute(call)

    def _dispatch_slow_path(
        self,
        raw_options: OptionsT,
        seed: Seed,
        raw_inputs: InputsT,
        is_converted: bool = False,
        key: Hashable = None,
        size: int | None = None,
    ) -> ResultsT:
        """Handle a cache miss. Without a `key`, the call is being traced or transformed, and has no seed yet."""
        options = self.validate(raw_options, raw_inputs)
        inputs = raw_inputs if is_converted else self.convert(options, raw_inputs)
        needs_conversion = any(tensor is not raw_tensor for tensor, raw_tensor in zip(inputs, raw_inputs, strict=True))
        if self.backward is None:
            inputs = inputs._make([None if tensor is None else tensor.detach() for tensor in inputs])
        backend = self._select_backend(options, inputs)
        options = options._replace(backend=backend)
        if key is None and getattr(options, "dropout_p", 0) > 0:
            seed = generate_device_seed(inputs[0].device)
        if backend not in backends.KERNELS:
            return (self.reference if backend == "reference" else self.fallback)(options, seed, inputs)
        if key is None or native.get_signature(seed, raw_inputs) is None:
            return self.call_torch_op(options, seed, inputs)
        if not is_converted and not all(isinstance(option, int | float | str | None) for option in raw_options):
            # A tensor or an array that was passed as a number is mutable, so only its value can be in a key.
            return self._dispatch(options, seed, inputs, is_converted=True)

        def run_host_function(seed: Seed, size: int | None, inputs: InputsT) -> Tensors:
            """Repeat the checks above on symbolic inputs, for their guards, then allocate and launch."""
            traced_options = self._replace_size(options, size)
            self.validate(traced_options, inputs)
            if needs_conversion:
                return ()
            if not is_converted:
                self.convert(traced_options, inputs)
            self.get_unsupported_reason(traced_options, inputs)
            results = self.allocate(traced_options, inputs)
            self.launch(traced_options, seed, inputs, results)
            return results

        arguments = seed, size, raw_inputs
        call = trace_plan(run_host_function, key, arguments, options=options, needs_conversion=needs_conversion)
        return self._run_cached(call, seed, size, raw_inputs)

    def _select_backend(self, options: OptionsT, inputs: InputsT) -> str:
        if is_transformed(*inputs):
            if backends.requested in backends.KERNELS:
                raise RuntimeError(describe_unsupported_transform(backends.requested))
            return "reference"
        reason = self.get_unsupported_reason(options, inputs)
        for name, tensor in zip(inputs._fields, inputs, strict=True):
            if tensor is not None and private_api.overrides_torch_functions(tensor):
                reason = f"{name} is a {type(tensor).__name__}, a tensor subclass whose memory may not hold its values"
        return backends.select_backend(backends.requested, self.display_name, inputs[0].device, reason)

    # An exported program calls the torch ops directly, so they need their own validation and autograd formula.

    def _register_torch_op(self) -> None:
        super()._register_torch_op()
        library.impl(self.name, self._run_torch_op_with_autograd, "Autograd")

    def _run_torch_op_with_autograd(self, *arguments: object) -> Tensor | Tensors | None:
        options, seed, (inputs,) = self.unflatten_arguments(arguments)
        if is_transformed(*inputs) or private_api.below_autograd is None:
            self._select_backend(options, inputs)  # raises for a backend that was explicitly selected
            return pack_torch_op_results(self.reference(options, seed, inputs))
        if self.backward and torch.is_grad_enabled() and any_requires_grad(*inputs):
            outputs = apply_with_autograd((self, None, options, seed, inputs), *inputs)
            return pack_torch_op_results(self.results_type(*outputs))
        with private_api.below_autograd():
            return self.torch_op(*arguments)

    def _validate_direct_call(self, options: OptionsT, inputs: InputsT) -> None:
        """Validate arguments that may not have passed through __call__, and so must be converted already."""
        device = inputs[0].device
        with disable_autocast(device):
            self.validate(options, inputs)
            # The dtypes are in the cache key, so symbolic inputs need no second check.
            converted_inputs = self.convert(options, inputs) if isinstance(inputs[0], Tensor) else inputs
        for name, actual, expected in zip(inputs._fields, inputs, converted_inputs, strict=True):
            if actual is not None and expected is not None and actual.dtype != expected.dtype:
                raise TypeError(
                    f"{name} must have dtype {expected.dtype}, as when the program was traced, got {actual.dtype}"
                )
        reason = self.get_unsupported_reason(options, inputs)
        backends.select_backend(options.backend, self.display_name, device, reason)  # type: ignore[attr-defined]

    def validate_backward_call(
        self, options: OptionsT, inputs: InputsT, results: ResultsT | None, grad_outputs: ResultsT | None = None
    ) -> None:
        """Validate a backward kernel's arguments. A saved-tensor hook or `Tensor.data` may have replaced any."""
        self._validate_direct_call(options, inputs)
        for index, (name, expected) in enumerate(self.allocate(options, inputs)._asdict().items()):
            if results is not None:
                _validate_like(f"the saved {name}", results[index], expected, is_optional=name in self._unsaved)
            if grad_outputs is not None and index < self.output_count:
                is_optional = name in self._optional_grads
                _validate_like(f"the gradient of {name}", grad_outputs[index], expected, is_optional=is_optional)


def _validate_like(name: str, actual: Tensor | None, expected: Tensor | None, *, is_optional: bool) -> None:
    def get_metadata(tensor: Tensor | None) -> tuple[torch.dtype, tuple[int, ...], torch.device] | None:
        return None if tensor is None else (tensor.dtype, tuple(tensor.shape), tensor.device)

    if get_metadata(actual) != get_metadata(expected) and not (actual is None and is_optional):
        raise ValueError(
            f"{name} must have (dtype, shape, device) = {get_metadata(expected)}, got {get_metadata(actual)}"
        )
