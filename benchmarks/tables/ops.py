"""Tables of single ops and modules, from papers*.json, wide*.json and host*.json."""

from collections.abc import Sequence
from statistics import geometric_mean

from benchmarks.case import VGKERN
from benchmarks.report import TIMING_SUFFIXES, Row, compute_speedups, get_median
from benchmarks.tables.markdown import format_duration, format_speedup, format_table, join_tables
from benchmarks.tables.results import (
    ResultsFile,
    format_machine,
    format_processor,
    is_gpu_file,
    load_machine_results,
    load_results,
)

MIN_TIED_SPEEDUP = 0.995  # the smallest value that is printed as 1.00x

type Columns = dict[str, dict[tuple[str, str], list[float]]]  # by title, then by (suite, mode): one speedup per shape


def collect_speedups(results_files: Sequence[ResultsFile]) -> Columns:
    """Return the speedups over the fastest baseline, with one column for each machine and timing field."""
    columns: Columns = {}
    for results_file in results_files:
        for field, suffix in TIMING_SUFFIXES.items():
            for row in results_file["rows"]:
                if speedups := compute_speedups(row, field):
                    column = columns.setdefault(format_machine(results_file) + suffix, {})
                    column.setdefault((row["suite"], row["mode"]), []).append(min(speedups.values()))
    return columns


def render_summary(prefix: str, device_type: str) -> str:
    """Render the geometric mean and the minimum of the speedups of each suite and mode."""

    def format_cell(speedups: list[float]) -> str:
        if not speedups:
            return ""
        return format_speedup(geometric_mean(speedups)) + f" ({format_speedup(min(speedups))})" * (len(speedups) > 1)

    columns = collect_speedups(load_machine_results(prefix, device_type))
    rows = [
        [f"`{suite}`", mode, *(format_cell(column.get((suite, mode), [])) for column in columns.values())]
        for suite, mode in dict.fromkeys(key for column in columns.values() for key in column)
    ]
    return format_table(["Suite", "Mode", *columns], rows)


def render_cpu_attention() -> str:
    """Render attention's speedup and fraction of the roofline at each shape, in float32 with --tuned."""

    def format_cell(row: Row) -> str:
        if not (speedups := compute_speedups(row)):
            return ""
        return f"{format_speedup(min(speedups.values()))}, {row['roofline_seconds'] / get_median(row, VGKERN):.0%}"

    def render_file(results_file: ResultsFile) -> str:
        cells = {
            (row["label"], row["mode"]): format_cell(row) for row in results_file["rows"] if row["suite"] == "attention"
        }
        labels, modes = dict.fromkeys(label for label, _ in cells), dict.fromkeys(mode for _, mode in cells)
        rows = [[label, *(cells.get((label, mode), "") for mode in modes)] for label in labels]
        return format_table([format_machine(results_file), *modes], rows)

    return join_tables(
        render_file(results_file)
        for results_file in load_machine_results("papers-float32", "cpu")
        if "setup" in results_file
    )


def format_comparison(row: Row, field: str = "seconds") -> list[str]:
    """Return three cells: vgkern's time, the fastest baseline's time and name, and the speedup."""
    vgkern_time = format_duration(get_median(row, VGKERN, field)) if VGKERN in row.get(field, {}) else ""
    if not (speedups := compute_speedups(row, field)):
        return [vgkern_time, "", ""]
    baseline, speedup = next(iter(speedups.items()))
    return [vgkern_time, f"{format_duration(get_median(row, baseline, field))} ({baseline})", format_speedup(speedup)]


def render_gpu_cases() -> str:
    """Render the eager and graph-replay times of every case, with one table for each GPU and dtype."""
    header = ["Shape", "Eager: vgkern", "Fastest baseline", "Speedup", "Replay: vgkern", "Fastest baseline", "Speedup"]

    def render_file(results_file: ResultsFile) -> str:
        rows = [
            [f"`{row['suite']}`, {row['mode']}", row["label"]]
            + [cell for field in TIMING_SUFFIXES for cell in format_comparison(row, field)]
            for row in results_file["rows"]
            if "seconds" in row
        ]
        return format_table([format_machine(results_file), *header], rows)

    return join_tables(map(render_file, load_machine_results("papers", "cuda")))


def render_gpu_dropout_rates() -> str:
    """Render the range of each attention provider's measured dropout rate over the shapes."""
    columns: dict[str, dict[str, list[float]]] = {}
    for results_file in load_machine_results("papers", "cuda"):
        for row in results_file["rows"]:
            if row["suite"] == "attention" and "dropout_rates" in row:
                column = columns.setdefault(f"{format_machine(results_file)}, {row['mode'].split(', ')[-1]}", {})
                for provider, rate in row["dropout_rates"].items():
                    column.setdefault(provider, []).append(rate)

    def format_range(rates: Sequence[float]) -> str:
        return " to ".join(dict.fromkeys(f"{rate:.3f}" for rate in (min(rates), max(rates)))) if rates else ""

    rows = [
        [provider, *(format_range(column.get(provider, [])) for column in columns.values())]
        for provider in dict.fromkeys(provider for column in columns.values() for provider in column)
    ]
    return format_table(["Measured dropout rate", *columns], rows)


def render_host_overhead(modes: Sequence[str] | None = None) -> str:
    """Render the host time of each mode in `modes` (default: all), with one column for each machine."""

    def format_cell(row: Row) -> str:
        if not compute_speedups(row):
            return ""
        return f"{format_duration(get_median(row, VGKERN))} against {format_duration(get_median(row, 'torch'))}"

    def format_title(results_file: ResultsFile) -> str:
        if is_gpu_file(results_file):
            return f"{format_processor(results_file['host'])} with an {results_file['device']}"
        return f"{format_processor(results_file['device'])} with a stub CUDA driver"

    columns = {
        format_title(results_file): {row["mode"]: row for row in results_file["rows"]}
        for results_file in load_results("*/host*.json")
    }
    rows = [
        [mode, *(format_cell(column.get(mode, {})) for column in columns.values())]
        for mode in modes or dict.fromkeys(mode for column in columns.values() for mode in column)
    ]
    return format_table(["Host time of a call, vgkern's against torch's", *columns], rows)


def render_cpu_slowdowns() -> str:
    """Render the CPU cases in which a baseline is faster than vgkern."""
    rows = [
        [format_machine(results_file), f"`{row['suite']}`", row["mode"], row["label"], *format_comparison(row)]
        for results_file in [*load_machine_results("papers", "cpu"), *load_machine_results("wide", "cpu")]
        for row in results_file["rows"]
        if min(compute_speedups(row).values(), default=1) < MIN_TIED_SPEEDUP
    ]
    return format_table(["Machine", "Suite", "Mode", "Shape", "vgkern", "Fastest baseline", "Speedup"], rows)
