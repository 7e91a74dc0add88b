"""Time providers in interleaved rounds, and separate the timings whose variance is too high."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from tools.exclusive import suspend_other_steps
from vgkern.timing import BenchmarkFn, calibrate_call_counts, time_rounds

MAX_MEDIAN_TO_MIN = 1.5
ROUND_SECONDS = {"cpu": 0.05, "cuda": 0.008}


def is_stable(round_times: Sequence[float]) -> bool:
    """Return whether the median of `round_times` is at most MAX_MEDIAN_TO_MIN times their minimum.

    A shared machine stalls occasionally. Slow rounds do not affect the median while they are fewer than half.
    """
    return statistics.median(round_times) <= MAX_MEDIAN_TO_MIN * min(round_times)


def time_providers(
    providers: Mapping[str, BenchmarkFn],
    device: torch.device,
    rounds: int,
    *,
    field: str = "seconds",
    round_seconds: float | None = None,
    input_set_count: int = 1,
    steps_per_call: int = 1,
) -> dict[str, Any]:
    """Return a row's timing fields: seconds per step under `field` if stable, and under "unstable_<field>" if not."""
    with suspend_other_steps():
        call_counts = calibrate_call_counts(
            providers, device, round_seconds or ROUND_SECONDS[device.type], input_set_count
        )
        times = time_rounds(providers, device, rounds, call_counts)
        if not all(map(is_stable, times.values())):
            times = time_rounds(providers, device, rounds, call_counts)  # all providers, to keep them interleaved
    fields: dict[str, Any] = {field: {}}
    for name, round_times in times.items():
        fields.setdefault(field if is_stable(round_times) else f"unstable_{field}", {})[name] = {
            "median": statistics.median(round_times) / steps_per_call,
            "min": min(round_times) / steps_per_call,
            "max": max(round_times) / steps_per_call,
        }
    return fields
