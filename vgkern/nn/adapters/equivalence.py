"""The equivalence check between a module's original forward and the fused forward."""

import contextlib
import functools
import inspect
import itertools
import random
import textwrap
import threading
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from vgkern.nn.adapters.proxy import ModuleProxy, get_state_names, sample_normal
from vgkern.nn.adapters.rule import DEFAULT_TEST_SIZES, ReplacementRule, TestCase, UnsupportedModuleError
from vgkern.nn.adapters.swapped import EquivalenceResult
from vgkern.ops.backends import force_reference

type ResultAndGrads = tuple[Any, list[Tensor]]

# Relative to a tensor's maximum magnitude. The inputs are float64, but some modules compute the softmax in float32.
TOLERANCE = 1e-5

# A check saves and restores process-wide state, so two checks must not overlap.
_LOCK = threading.Lock()

# The methods, attribute values, parameter shapes and submodule classes of each module whose traces passed.
_traced_configurations: set[Any] = set()


def check_equivalence(module: nn.Module, rule: ReplacementRule) -> EquivalenceResult:
    """Run the test cases of `rule` on `module`, and raise UnsupportedModuleError if one fails."""
    # A new thread does not inherit no_grad, inference_mode, autocast, the default device or dispatch modes.
    with _LOCK, ThreadPoolExecutor(1) as executor:
        return executor.submit(_check_variants, module, rule).result()


def _check_variants(module: nn.Module, rule: ReplacementRule) -> EquivalenceResult:
    """Return the result of the first variant that passes, or raise the first variant's error."""
    errors = []
    with _isolate_global_state():
        for variant in rule.get_variants(module):
            try:
                return _check_variant(module, rule, variant)
            except UnsupportedModuleError as error:
                errors.append(error)
            except Exception as error:
                errors.append(UnsupportedModuleError(f"the equivalence check raised {_format_error(error)}"))
    raise errors[0]


@contextlib.contextmanager
def _isolate_global_state() -> Iterator[None]:
    """Configure the process-wide state for the check, and restore it on exit."""
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(torch.autograd.set_detect_anomaly(False))  # torch's attention returns NaN in one test case
        stack.callback(force_reference.reset, force_reference.set(True))
        yield


def _check_variant(module: nn.Module, rule: ReplacementRule, variant: dict[str, Any]) -> EquivalenceResult:
    """Run every test case with the additional fused_forward arguments in `variant`."""
    torch.default_generator.manual_seed(0)  # torch.manual_seed would also seed the GPUs
    proxy = ModuleProxy(module, rule)
    candidate = EquivalenceResult(variant, *_inspect_signature(module, rule), frozenset(), {}, {})
    # Sample all inputs before a run resets the seed.
    test_cases = [
        *rule.generate_test_cases(module),
        *(make_case(module, **DEFAULT_TEST_SIZES) for make_case in rule.traced_cases),
    ]
    tested_names = frozenset(
        name for test_case in test_cases if _run_test_case(proxy, candidate, test_case) for name in test_case.arguments
    )
    bypassed_submodules = {
        name: cls for name, cls in proxy.called_submodules.items() if name not in rule.called_submodule_names
    }
    for path in bypassed_submodules:
        if names := get_state_names(module.get_submodule(path)):
            raise UnsupportedModuleError(
                f"forward calls {path}, whose result may change with its attributes {', '.join(names)};"
                " expected a torch.nn module, or a wrapper with no attributes"
            )
    _check_traces(proxy)
    return candidate._replace(
        output_dim_order=_find_output_dim_order(proxy, candidate, test_cases[0]),
        tested_names=tested_names,
        attributes=proxy.read_attributes,
        bypassed_submodules=bypassed_submodules,
    )


def _check_traces(proxy: ModuleProxy) -> None:
    """Raise UnsupportedModuleError unless agreement on the samples implies agreement on all inputs."""
    shapes = [parameter.shape for parameter in proxy.parameters]
    configuration_key = (
        type(proxy.module).__base__,
        repr((proxy.read_attributes, shapes)),
        tuple(proxy.called_submodules.items()),
    )
    if not proxy.rule.traced_cases or configuration_key in _traced_configurations:
        return
    from vgkern.compiler.symbolic_trace import TraceError, check_trace  # it imports SymPy, which takes seconds

    def make_call(make_case: Callable[..., TestCase], **sizes: Any) -> Callable[[], Any]:
        return functools.partial(
            type(proxy.original).forward, proxy.module, **make_case(proxy.original, **sizes).arguments
        )

    for make_case in proxy.rule.traced_cases:
        test_case = make_case(proxy.original, **DEFAULT_TEST_SIZES)
        proxy.set_mode(training=test_case.training, dropout_p=test_case.dropout_p)
        has_dropout = test_case.training and test_case.dropout_p > 0
        try:
            with torch.set_grad_enabled(test_case.training):
                check_trace(functools.partial(make_call, make_case), DEFAULT_TEST_SIZES, has_dropout=has_dropout)
        except TraceError as error:
            raise UnsupportedModuleError(f"{test_case.description}, {error}") from None
    _traced_configurations.add(configuration_key)


def _inspect_signature(module: nn.Module, rule: ReplacementRule) -> tuple[tuple[str, ...], dict[str, Any]]:
    """Return the positional parameter names of `module.forward`, and the defaults of `rule.argument_names`."""
    parameters = inspect.signature(module.forward).parameters.values()
    positional_names = [parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]
    if any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters):
        positional_names += [name for name in rule.argument_names if name not in positional_names]
    defaults = {
        parameter.name: parameter.default
        for parameter in parameters
        if parameter.name in rule.argument_names and parameter.default is not parameter.empty
    }
    return tuple(positional_names), defaults


def _find_output_dim_order(
    proxy: ModuleProxy, candidate: EquivalenceResult, test_case: TestCase
) -> tuple[int, ...] | None:
    """Return the dim order of the original forward's first output, or None if fused_forward's is the same."""
    proxy.set_mode(training=True, dropout_p=0.0)
    fused_arguments = candidate.defaults | test_case.arguments | candidate.variant
    results = (
        type(proxy.original).forward(proxy.module, **test_case.arguments),
        proxy.rule.fused_class.fused_forward(proxy.module, **fused_arguments),
    )
    original_order, fused_order = (next(_iterate_tensors(result)).dim_order() for result in results)
    return None if original_order == fused_order else original_order


def _run_test_case(proxy: ModuleProxy, candidate: EquivalenceResult, test_case: TestCase) -> bool:
    """Compare both forwards on `test_case`. Return False if it is optional and the original forward raises."""
    rule, module = proxy.rule, proxy.module
    proxy.set_mode(training=test_case.training, dropout_p=test_case.dropout_p)
    leaves = proxy.parameters + [tensor for tensor in _iterate_tensors(test_case.arguments) if tensor.requires_grad]
    fused_forward = rule.fused_class.fused_forward
    if test_case.training and test_case.dropout_p and rule.run_with_torch_dropout:
        fused_forward = rule.run_with_torch_dropout
    fused_call = functools.partial(
        fused_forward, module, **candidate.defaults | test_case.arguments | candidate.variant
    )
    expected = None
    for args, kwargs in _generate_call_forms(test_case.arguments, candidate.positional_names):
        original_call = functools.partial(type(proxy.original).forward, module, *args, **kwargs)
        try:
            with rule.check_intermediates(proxy.original, test_case):
                actual = _run_forward_backward(original_call, leaves)
        except UnsupportedModuleError:
            raise
        except Exception as error:
            if test_case.optional and not args:
                return False
            raise UnsupportedModuleError(f"forward raises {test_case.description}: {_format_error(error)}") from None
        expected = expected or _run_forward_backward(fused_call, leaves)
        _compare_results(actual, expected, rule, test_case)
    return True


def _generate_call_forms(
    arguments: dict[str, Any], positional_names: tuple[str, ...]
) -> Iterator[tuple[list[Any], dict[str, Any]]]:
    """Yield (args, kwargs) that pass `arguments` by keyword, and by position if they are the leading parameters."""
    yield [], arguments
    leading_names = positional_names[: len(arguments)]
    if set(leading_names) == set(arguments):
        yield [arguments[name] for name in leading_names], {}


def _run_forward_backward(forward: Callable[[], Any], leaves: list[Tensor]) -> ResultAndGrads:
    """Return the result of `forward`, and the gradients of a random linear loss with respect to `leaves`."""
    torch.default_generator.manual_seed(1)
    result = forward()
    outputs = [tensor for tensor in _iterate_tensors(result) if tensor.requires_grad]
    if not outputs:
        return result, [torch.zeros_like(leaf) for leaf in leaves]
    torch.default_generator.manual_seed(2)
    loss: Any = sum((output * sample_normal(*output.shape)).sum() for output in outputs)
    return result, list(torch.autograd.grad(loss, leaves, materialize_grads=True))


def _compare_results(
    actual: ResultAndGrads, expected: ResultAndGrads, rule: ReplacementRule, test_case: TestCase
) -> None:
    """Raise UnsupportedModuleError unless the original forward's results (`actual`) match the fused forward's."""

    def compare_tensors(name: str, actual_tensor: Tensor, expected_tensor: Tensor, magnitude: float) -> None:
        errors = (actual_tensor - expected_tensor).abs()
        if test_case.allow_nan:
            errors = errors[~actual_tensor.isnan()]
        if not (errors <= TOLERANCE * magnitude).all():
            raise UnsupportedModuleError(
                f"{name} differ from vgkern's {test_case.description}:"
                f" maximum error {errors.max():.2g}, tolerance {TOLERANCE * magnitude:.2g}"
            )

    (actual_result, actual_grads), (expected_result, expected_grads) = actual, expected
    actual_structure, expected_structure = map(_describe_structure, (actual_result, expected_result))
    if actual_structure != expected_structure:
        raise UnsupportedModuleError(
            f"forward returns {textwrap.shorten(actual_structure, 100)} {test_case.description},"
            f" expected {textwrap.shorten(expected_structure, 100)}"
        )
    outputs = zip(
        itertools.cycle(rule.output_names), _iterate_tensors(actual_result), _iterate_tensors(expected_result)
    )
    for name, actual_output, expected_output in outputs:
        compare_tensors(name, actual_output, expected_output, _compute_max_magnitude([expected_output]))
    # Some gradients are zero except for rounding, so all are compared on one scale.
    grad_magnitude = _compute_max_magnitude(expected_grads)
    for actual_grad, expected_grad in zip(actual_grads, expected_grads, strict=True):
        compare_tensors("gradients", actual_grad, expected_grad, grad_magnitude)


def _compute_max_magnitude(tensors: list[Tensor]) -> float:
    """Return the maximum absolute value in `tensors`, or 0 if they are empty."""
    return max((tensor.abs().max().item() for tensor in tensors if tensor.numel()), default=0)


def _iterate_tensors(value: Any) -> Iterator[Tensor]:
    """Yield the tensors in nested dicts, lists and tuples."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in dict.values(value) if isinstance(value, dict) else value:
            yield from _iterate_tensors(item)


def _describe_structure(value: Any) -> str:
    """Return the container types, shapes and dtypes of `value`, without distinguishing floating-point dtypes."""
    if isinstance(value, Tensor):
        return f"{'float' if value.is_floating_point() else value.dtype}{list(value.shape)}"
    if isinstance(value, list | tuple):
        return f"{type(value).__name__}({', '.join(map(_describe_structure, value))})"
    return type(value).__name__


def _format_error(error: Exception) -> str:
    """Return the class name and the truncated message of `error`."""
    return f"{type(error).__name__}: {textwrap.shorten(str(error), 100)}"
