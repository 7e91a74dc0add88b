"""Check the results of one case, then measure its time and memory."""

import functools
import itertools
import textwrap
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

import vgkern
from benchmarks.case import VGKERN, BenchmarkConfig, Case
from benchmarks.memory import measure_saved_bytes, profile_call
from benchmarks.roofline import compute_roofline_seconds
from benchmarks.timing import time_providers
from vgkern.timing import BenchmarkFn, measure_seconds_per_call

# The maximum of norm(actual - expected) / norm(expected). The tests apply much tighter tolerances to the kernels.
TOLERANCE = {torch.float32: 2e-3, torch.float16: 2e-2, torch.bfloat16: 1e-1}
MAX_INPUT_SETS = 32
FULL_STEP_BATCH_COUNT = 2
MAX_REASON_LENGTH = 200
GRAPH_WARMUP_CALLS = 3  # for each shape, torch.compile runs once eagerly, records once, and then replays


class WrongResultError(AssertionError):
    """vgkern's result differs from the expected one."""


class NoBaselineError(RuntimeError):
    """Every baseline of a case was skipped."""


def measure_case(case: Case, config: BenchmarkConfig, rounds: int) -> dict[str, Any]:
    """Return the row of `case`. With rounds=0 only the results are checked, which also fills the compilers' caches."""
    torch.compiler.reset()
    input_sets = _make_input_sets(case, config.device)
    with torch.set_grad_enabled(case.backward):
        grad_outputs = _make_grad_outputs(case, input_sets[0]) if case.backward else []
        steps = {name: functools.partial(_run_step, case, name, grad_outputs) for name in case.providers}
        skip_reasons = _check_results(case, steps, input_sets[0], TOLERANCE[config.dtype])
        row: dict[str, Any] = {"label": case.label, "mode": case.mode, "skipped": skip_reasons}
        steps = {name: step for name, step in steps.items() if name not in skip_reasons}
        non_baselines = list(case.non_baselines)
        if case.check_dropout:
            dropout_checks = {name: case.check_dropout(case.providers[name], input_sets[0]) for name in steps}
            row["dropout_rates"] = {name: rate for name, (rate, _) in dropout_checks.items()}
            non_baselines += [name for name, (_, is_expected) in dropout_checks.items() if not is_expected]
            if VGKERN in non_baselines:
                raise WrongResultError(
                    f"vgkern's dropout rate is {dropout_checks[VGKERN][0]:.4f}, expected the rate of mode {case.mode!r}"
                )
        if non_baselines:
            row["non_baselines"] = non_baselines
        if rounds == 0:
            return row
        providers = {name: _cycle_inputs(step, input_sets) for name, step in steps.items()}
        _run_warmup(providers, len(input_sets), config.device)
        row |= time_providers(
            providers, config.device, rounds, input_set_count=len(input_sets) if case.is_full_step else 1
        )
        # The replay of a CUDA graph allocates nothing, so a GPU's full steps are profiled uncompiled.
        force_eager = case.is_full_step and config.device.type == "cuda"
        with torch.compiler.set_stance("force_eager" if force_eager else "default"):
            profiles = {name: profile_call(function, config.device) for name, function in providers.items()}
        row["peak_bytes"] = {name: peak_bytes for name, (peak_bytes, _) in profiles.items()}
        if case.is_full_step:
            row["matmul_seconds"] = {name: seconds for name, (_, seconds) in profiles.items()}
        if case.backward:
            row["saved_bytes"] = {
                name: measure_saved_bytes(functools.partial(case.providers[name], *input_sets[0])) for name in providers
            }
        if config.device.type == "cuda" and not case.is_full_step:
            capturable_providers = {
                name: providers[name] for name in providers if name not in case.uncapturable_providers
            }
            replays = _capture_graphs(capturable_providers, len(input_sets), config.device, skip_reasons)
            row |= time_providers(replays, config.device, rounds, field="graph_seconds", steps_per_call=len(input_sets))
    row["roofline_seconds"] = compute_roofline_seconds(case, config)
    return row


def _run_warmup(providers: Mapping[str, BenchmarkFn], input_set_count: int, device: torch.device) -> None:
    """Run every provider on every input set, so that nothing is compiled during timing.

    A CPU's step can take many seconds, so none is repeated: `_check_results` ran the first input set, and
    `time_providers` runs one more before its first round.
    """
    call_count = GRAPH_WARMUP_CALLS * input_set_count if device.type == "cuda" else input_set_count - 2
    for function, _ in itertools.product(providers.values(), range(call_count)):
        function()


def _make_grad_outputs(case: Case, inputs: Sequence[Any]) -> list[Tensor]:
    outputs = _convert_to_list(case.providers[VGKERN](*inputs))
    return _apply_output_masks(case, [torch.randn_like(output) for output in outputs])


def _convert_to_list(outputs: Tensor | Sequence[Tensor]) -> list[Tensor]:
    return [outputs] if isinstance(outputs, Tensor) else list(outputs)


def _apply_output_masks(case: Case, tensors: list[Tensor]) -> list[Tensor]:
    return [
        tensor if mask is None else tensor.detach().mul_(mask)
        for tensor, mask in itertools.zip_longest(tensors, case.output_masks)
    ]


def _run_step(case: Case, provider: str, grad_outputs: list[Tensor], inputs: Sequence[Any]) -> list[Tensor]:
    """Return the outputs of `provider`, followed by the gradients of `inputs` and of the provider's parameters."""
    outputs = _convert_to_list(case.providers[provider](*inputs))
    if not case.backward:
        return outputs
    leaves = [
        *(item for item in inputs if isinstance(item, Tensor) and item.requires_grad),
        *case.parameters.get(provider, ()),
    ]
    output_count = case.backward_output_count
    return [*outputs, *torch.autograd.grad(outputs[:output_count], leaves, grad_outputs[:output_count])]


def _check_results(
    case: Case, steps: Mapping[str, Callable[..., list[Tensor]]], inputs: Sequence[Any], tolerance: float
) -> dict[str, str]:
    """Compare every provider with vgkern's reference backend. Return the reason for each baseline that is skipped."""

    def compute_results(provider: str) -> list[Tensor]:
        torch.manual_seed(0)
        results = _apply_output_masks(case, steps[provider](inputs))
        return [tensor.detach().float() for tensor in results[: len(results) - len(case.parameters.get(provider, ()))]]

    def describe_mismatch(actual: list[Tensor]) -> str | None:
        errors = [(x - y).norm() / y.norm().clamp(min=1e-30) for x, y in zip(actual, expected, strict=True)]
        if (error := torch.stack(errors).max().item()) <= tolerance:
            return None
        return f"differs from the reference with relative error {error:.1e}, expected at most {tolerance:.0e}"

    # A compiled step would generate different dropout masks from the reference's.
    with torch.compiler.set_stance("force_eager"):
        with vgkern.backend("reference"):
            expected = compute_results(VGKERN)
        actual = compute_results(VGKERN)
    if mismatch := describe_mismatch(actual):
        raise WrongResultError(f"vgkern {mismatch}")
    skip_reasons = {}
    for name in list(steps)[1:]:
        try:
            with warnings.catch_warnings(action="ignore"):
                actual = compute_results(name)
        except Exception as error:  # the exception type for an unsupported input depends on the baseline
            skip_reasons[name] = format_error(error)
            continue
        if not case.has_dropout and (mismatch := describe_mismatch(actual)):
            skip_reasons[name] = mismatch
    if steps.keys() <= {VGKERN, *skip_reasons, *case.non_baselines}:
        raise NoBaselineError(f"every baseline was skipped: {skip_reasons}")
    return skip_reasons


def _make_input_sets(case: Case, device: torch.device) -> list[Sequence[Any]]:
    """Return the input sets to cycle through. On a GPU, each is evicted from the L2 cache before it is reused."""
    first_set = case.make_inputs()
    if case.is_full_step:
        return [first_set, *(case.make_inputs() for _ in range(FULL_STEP_BATCH_COUNT - 1))]
    if device.type != "cuda":
        return [first_set]
    set_bytes = sum(item.numel() * item.element_size() for item in first_set if isinstance(item, Tensor))
    set_count = min(MAX_INPUT_SETS, 2 * torch.cuda.get_device_properties(device).L2_cache_size // max(set_bytes, 1) + 1)
    return [first_set, *(case.make_inputs() for _ in range(set_count - 1))]


def _cycle_inputs(step: Callable[..., object], input_sets: list[Sequence[Any]]) -> BenchmarkFn:
    """Return a function that calls `step` with the next input set."""
    iterator = itertools.cycle([*input_sets[1:], input_sets[0]])  # _check_results has just run the first set
    return lambda: step(next(iterator))


def _capture_graphs(
    providers: Mapping[str, BenchmarkFn], call_count: int, device: torch.device, skip_reasons: dict[str, str]
) -> dict[str, BenchmarkFn]:
    """Capture `call_count` calls per provider in a CUDA graph. Return the replays; add errors to `skip_reasons`."""
    replays: dict[str, BenchmarkFn] = {}
    stream = torch.cuda.Stream(device)
    for name, function in providers.items():
        graph = torch.cuda.CUDAGraph()
        try:
            with torch.cuda.stream(stream):
                measure_seconds_per_call(function, 2, device)
                _check_no_host_sync(function)
                with torch.cuda.graph(graph, stream=stream):
                    for _ in range(call_count):
                        function()
            replays[name] = graph.replay
        except RuntimeError as error:
            skip_reasons[f"{name} in a graph"] = format_error(error)
    return replays


def _check_no_host_sync(function: BenchmarkFn) -> None:
    """Raise RuntimeError if `function()` synchronizes. Its capture would fail, which can corrupt the generator."""
    with warnings.catch_warnings(action="ignore"):  # torch warns that this mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        function()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def format_error(error: Exception) -> str:
    """Return the start of the message of `error` on one line."""
    return textwrap.shorten(str(error), MAX_REASON_LENGTH) or type(error).__name__
