"""Times several providers in interleaved rounds, so that a slowdown of the machine affects all of them."""

import math
import time
from collections.abc import Callable, Mapping

import torch

BenchmarkFn = Callable[[], object]


def measure_seconds_per_call(function: BenchmarkFn, call_count: int, device: torch.device) -> float:
    _synchronize_device(device)
    start = time.perf_counter()
    for _ in range(call_count):
        function()
    _synchronize_device(device)
    return (time.perf_counter() - start) / call_count


def run_benchmark(
    providers: Mapping[str, BenchmarkFn], device: torch.device, round_count: int, round_seconds: float = 0.05
) -> dict[str, list[float]]:
    """Return each provider's seconds per call in each round."""
    return time_rounds(providers, device, round_count, calibrate_call_counts(providers, device, round_seconds))


def calibrate_call_counts(
    providers: Mapping[str, BenchmarkFn], device: torch.device, round_seconds: float, input_set_count: int = 1
) -> dict[str, int]:
    """Return how many calls of each provider take `round_seconds`. This also warms up each provider.

    If the providers cycle through `input_set_count` inputs, either every count is 1 or every count is a multiple of it,
    so that all providers get the same inputs in a round.
    """
    first_call_seconds = {name: measure_seconds_per_call(function, 1, device) for name, function in providers.items()}
    if all(seconds >= round_seconds for seconds in first_call_seconds.values()):
        return dict.fromkeys(providers, 1)
    call_counts = dict.fromkeys(providers, input_set_count)
    for name, function in providers.items():
        if first_call_seconds[name] < round_seconds:  # the first call may be the slowest, so it is timed again
            call_counts[name] *= math.ceil(
                round_seconds / (input_set_count * measure_seconds_per_call(function, input_set_count, device))
            )
    return call_counts


def time_rounds(
    providers: Mapping[str, BenchmarkFn], device: torch.device, round_count: int, call_counts: Mapping[str, int]
) -> dict[str, list[float]]:
    seconds_by_provider: dict[str, list[float]] = {name: [] for name in providers}
    for _ in range(round_count):
        for name, function in providers.items():
            seconds_by_provider[name].append(measure_seconds_per_call(function, call_counts[name], device))
    return seconds_by_provider


def _synchronize_device(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
