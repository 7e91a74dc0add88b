"""Compute speedups from rows of measurements, and print and save the rows."""

import json
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from benchmarks import fast_mkl_malloc
from benchmarks.case import VGKERN
from benchmarks.timing import MAX_MEDIAN_TO_MIN
from vgkern import environment

type Row = dict[str, Any]

TIMING_SUFFIXES = {"seconds": "", "graph_seconds": " (graph replay)"}  # a row's timing fields, and their printed labels


def get_median(row: Row, provider: str, field: str = "seconds") -> float:
    return row[field][provider]["median"]


def compute_speedups(row: Row, field: str = "seconds") -> dict[str, float]:
    """Return vgkern's speedup over each baseline, starting with the fastest baseline.

    The result is empty if vgkern's timing is unstable, or that of a baseline that may be the fastest.
    """
    speedups = {name: speedup for name, speedup in _compute_all_speedups(row, field).items() if _is_baseline(row, name)}
    if not speedups:
        return {}
    best_median = get_median(row, next(iter(speedups)), field)
    unstable_timings = row.get(f"unstable_{field}", {})
    return (
        {}
        if any(_is_baseline(row, name) and unstable_timings[name]["min"] < best_median for name in unstable_timings)
        else speedups
    )


def compute_non_baseline_speedups(row: Row, field: str = "seconds") -> dict[str, float]:
    """Return vgkern's speedup over each provider in the row's "non_baselines"."""
    return {name: speedup for name, speedup in _compute_all_speedups(row, field).items() if not _is_baseline(row, name)}


def _is_baseline(row: Row, provider: str) -> bool:
    return provider not in (VGKERN, *row.get("non_baselines", ()))


def _sort_medians(row: Row, field: str) -> dict[str, float]:
    """Return the median seconds by provider: vgkern's first, then the others in ascending order."""
    medians = {name: get_median(row, name, field) for name in row.get(field, {})}
    return dict(sorted(medians.items(), key=lambda item: (item[0] != VGKERN, item[1])))


def _compute_all_speedups(row: Row, field: str) -> dict[str, float]:
    medians = _sort_medians(row, field)
    vgkern_median = medians.pop(VGKERN, None)
    return {name: median / vgkern_median for name, median in medians.items()} if vgkern_median else {}


def make_header(device: torch.device, dtype: torch.dtype) -> dict[str, str]:
    """Return the fields that identify the hardware and the software of a results file."""
    header = {"device": environment.get_device_name(device)}
    if device.type != "cpu":  # the host's processor determines the cost of an eager call
        header["host"] = environment.get_device_name(torch.device("cpu"))
    elif fast_mkl_malloc.is_enabled():
        header["setup"] = fast_mkl_malloc.SETUP_LABEL
    return header | {"dtype": str(dtype).removeprefix("torch."), **environment.get_versions()}


def save_results(path: Path, header: dict[str, str], rows: Sequence[Row]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f"{path.name}.tmp")  # the process may be killed at any time
    temporary_path.write_text(json.dumps({**header, "rows": rows}, indent=1) + "\n")
    temporary_path.replace(path)


def format_row(row: Row) -> str:
    title = f"{row['label']}; {row['mode']}"
    if "failure" in row:
        return f"{title}: FAILED: {row['failure']}"
    lines = [title + ("" if "seconds" in row else ": runs" if "counts" in row else ": results checked")]
    for field, suffix in TIMING_SUFFIXES.items():
        lines += [
            f"  {name + suffix:<40}{_format_measurements(row, field, name)}" for name in _sort_medians(row, field)
        ]
        for name, timing in row.get(f"unstable_{field}", {}).items():
            lines.append(
                f"  {name + suffix}: unstable in two attempts: the median of {timing['median'] * 1e3:.4f} ms "
                f"exceeds {MAX_MEDIAN_TO_MIN}x the minimum of {timing['min'] * 1e3:.4f} ms"
            )
    return "\n".join([*lines, *(f"  {name}: skipped: {reason}" for name, reason in row["skipped"].items())])


def _format_measurements(row: Row, field: str, provider: str) -> str:
    timing = row[field][provider]
    half_range = (timing["max"] - timing["min"]) / timing["median"] / 2
    line = f"{timing['median'] * 1e3:11.4f} ms ±{half_range:<5.0%}"
    if "counts" in row:
        line += "{launches:3} launches, {allocations:3} allocations".format(**row["counts"][provider])
    if provider in row.get("cuda_counts", {}):
        line += "{launches:5} launches, {kernels:5} kernels, {syncs:3} syncs".format(**row["cuda_counts"][provider])
    if "peak_bytes" in row:
        line += f"peak {row['peak_bytes'][provider] / 2**20:7.1f} MiB"
    if "saved_bytes" in row:
        line += f", saved {row['saved_bytes'][provider] / 2**20:7.1f} MiB"
    if provider in row.get("dropout_rates", {}):
        line += f", dropout rate {row['dropout_rates'][provider]:.4f}"
    if matmul_seconds := row.get("matmul_seconds", {}).get(provider):
        line += f", matmuls {matmul_seconds * 1e3:.0f} ms"
    if speedup := (compute_speedups(row, field) | compute_non_baseline_speedups(row, field)).get(provider):
        line += f"  {speedup:5.2f}x"
        line += " (vgkern is slower)" * (speedup < 1) if _is_baseline(row, provider) else " (not a baseline)"
    if provider == VGKERN and row.get("roofline_seconds"):
        line += f"  {row['roofline_seconds'] / timing['median']:.0%} of the roofline"
    return line


def group_speedups(rows: Sequence[Row]) -> dict[str, list[float]]:
    """Return each case's speedup over its fastest baseline, grouped by suite, mode and timing field."""
    groups: dict[str, list[float]] = {}
    for row in rows:
        for field, suffix in TIMING_SUFFIXES.items():
            if speedups := compute_speedups(row, field):
                groups.setdefault(f"{row['suite']}; {row['mode']}{suffix}", []).append(min(speedups.values()))
    return groups


def format_summary(rows: Sequence[Row]) -> str:
    return "\n".join(
        f"{name:<72}{statistics.geometric_mean(speedups):6.2f}x  (min {min(speedups):.2f}x of {len(speedups)})"
        for name, speedups in group_speedups(rows).items()
    )
