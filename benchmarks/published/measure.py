"""Check, count and time the training step of one published model under each provider."""

import contextlib
import copy
import traceback
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn

from benchmarks.measure import TOLERANCE, WrongResultError, format_error
from benchmarks.published.op_counts import count_cpu_ops, count_cuda_calls
from benchmarks.published.providers import VGKERN_BACKEND, PrepareFn, Provider, prepare_published
from benchmarks.published.workload import Workload
from benchmarks.report import Row
from benchmarks.timing import time_providers

DROPOUT_ATTRIBUTES = ("p", "dropout", "drop_prob")
# CUDA graphs run the first step eagerly and record the second. Steps that modify an attribute compile twice.
WARMUP_STEPS = {"cpu": 2, "cuda": 5}
ROUND_SECONDS = 0.1
LEARNING_RATE, MAX_GRAD_NORM = 1e-5, 0.1


def measure_workload(
    workload: Workload, providers: Sequence[Provider], device: torch.device, rounds: int
) -> Iterator[Row]:
    """Yield the workload's row each time it gains a measurement, since compilation may exceed the caller's time limit.

    A provider that raises is listed under "skipped". With rounds=0, each provider is checked and run, but not timed.
    """
    row: Row = {"skipped": {}, "non_baselines": [VGKERN_BACKEND], "gradient_errors": {}}

    @contextlib.contextmanager
    def skip_on_error(name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            row["skipped"][name] = format_error(error)

    expected = compute_gradient(workload, prepare_published, device)
    for provider in providers:
        if provider.prepare_gradient_check:
            with skip_on_error(provider.name):
                actual = compute_gradient(workload, provider.prepare_gradient_check, device)
                row["gradient_errors"][provider.name] = check_gradient(actual, expected)
    torch.compiler.reset()  # the checks' graphs would count toward Dynamo's recompilation limit

    steps: dict[str, Callable[[], Tensor]] = {}
    for provider, next_provider in zip(providers, [*providers[1:], None], strict=True):
        if provider.name not in row["skipped"]:
            with skip_on_error(provider.name):
                modules = copy_modules(workload, device)
                provider.prepare_modules(modules, workload)
                if device.type == "cpu" and not provider.is_compiled:
                    row.setdefault("op_counts", {})[provider.name] = count_cpu_ops(modules, workload.compute_loss)
                run_step = make_training_step(workload, modules)
                run_warmup(run_step, WARMUP_STEPS[device.type])
                steps[provider.name] = run_step
        if next_provider is None or next_provider.is_compiled:
            if rounds and steps:  # every provider is timed again, so that all ratios come from interleaved rounds
                row.pop("unstable_seconds", None)
                row |= time_providers(steps, device, rounds, round_seconds=ROUND_SECONDS)
            yield row
    if device.type == "cuda":
        for name, run_step in steps.items():
            with skip_on_error(f"{name} in the profiler"):
                row.setdefault("cuda_counts", {})[name] = count_cuda_calls(run_step)
            yield row


def copy_modules(workload: Workload, device: torch.device) -> nn.ModuleDict:
    return copy.deepcopy(workload.modules).to(device).train()


def compute_gradient(workload: Workload, prepare_modules: PrepareFn, device: torch.device) -> Tensor:
    """Return the flattened gradient of all parameters, without dropout and without TF32 convolutions."""
    modules = copy_modules(workload, device)
    for module in modules.modules():
        for attribute in DROPOUT_ATTRIBUTES:
            if isinstance(getattr(module, attribute, None), float):
                setattr(module, attribute, 0.0)
    prepare_modules(modules, workload)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        workload.compute_loss(modules).backward()
    grads = (torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in modules.parameters())
    return torch.cat([grad.flatten() for grad in grads])


def check_gradient(actual: Tensor, expected: Tensor) -> float:
    """Return the relative error of `actual`. Raise WrongResultError if it exceeds the float32 tolerance."""
    error, tolerance = ((actual - expected).norm() / expected.norm()).item(), TOLERANCE[torch.float32]
    if not error <= tolerance:
        raise WrongResultError(f"the gradient's relative error is {error:.1e}, expected at most {tolerance:.0e}")
    return error


def make_training_step(workload: Workload, modules: nn.ModuleDict) -> Callable[[], Tensor]:
    """Return a function that runs forward, the loss, backward, gradient clipping and AdamW, and returns the loss."""
    parameters = list(modules.parameters())
    optimizer = torch.optim.AdamW(parameters, LEARNING_RATE)

    def run_step() -> Tensor:
        torch.compiler.cudagraph_mark_step_begin()
        loss = workload.compute_loss(modules)
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, MAX_GRAD_NORM)
        optimizer.step()
        optimizer.zero_grad()  # no gradient may remain in the CUDA graphs' memory pool while another provider runs
        return loss.detach()

    return run_step


def run_warmup(run_step: Callable[[], Tensor], step_count: int) -> None:
    """Run `step_count` steps. Raise WrongResultError if a loss is not finite."""
    for step_idx in range(step_count):
        if not (loss := run_step()).isfinite():
            raise WrongResultError(f"the loss of warm-up step {step_idx} is {loss.item()}, expected a finite value")
