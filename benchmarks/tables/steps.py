"""Tables of full training and evaluation steps, from models*.json and published*.json."""

from benchmarks.case import VGKERN
from benchmarks.published.providers import AS_PUBLISHED, TORCH_COMPILE, VGKERN_BACKEND
from benchmarks.report import Row, compute_non_baseline_speedups, compute_speedups, get_median
from benchmarks.tables.markdown import format_duration, format_speedup, format_table
from benchmarks.tables.ops import format_comparison
from benchmarks.tables.results import ResultsFile, format_machine, load_machine_results

PROVIDER_TITLES = {
    AS_PUBLISHED: "As published",
    VGKERN: "`vgkern.swap`",
    TORCH_COMPILE: "`torch.compile`",
    VGKERN_BACKEND: '`backend="vgkern"`',
}


def is_eager_file(results_file: ResultsFile) -> bool:
    """Return whether tools.gpu_check wrote `file` without torch.compile."""
    return "-eager" in results_file["name"]


def render_model_steps(device_type: str) -> str:
    """Render the steps of ViGT and PRVG. Only a CPU's rows have the matmul time that bounds the speedup."""

    def format_cells(results_file: ResultsFile, row: Row) -> list[str]:
        baseline = next(iter(compute_speedups(row)))
        cells = [
            format_machine(results_file),
            f"{row['mode']}{', uncompiled' * is_eager_file(results_file)}; {row['label']}",
            *format_comparison(row),
            "".join(map(format_speedup, compute_non_baseline_speedups(row).values())),
            f"{row['peak_bytes'][VGKERN] / row['peak_bytes'][baseline]:.2f}",
        ]
        if device_type == "cpu":
            cells.append(format_speedup(get_median(row, baseline) / row["matmul_seconds"][VGKERN]))
        return cells

    header = ["Machine", "Step", "vgkern", "Fastest baseline", "Speedup", "From the kernels", "Peak memory"]
    results_files = load_machine_results("models", device_type)
    rows = [
        format_cells(results_file, row)
        for results_file in results_files
        for row in results_file["rows"]
        if compute_speedups(row)
    ]
    return format_table(header + ["Upper bound"] * (device_type == "cpu"), rows)


def load_published_rows(device_type: str) -> dict[tuple[str, str], Row]:
    """Return one row for each (machine, model): of those with a stable baseline, the one with the most timings."""
    rows: dict[tuple[str, str], Row] = {}
    for results_file in load_machine_results("published", device_type):
        for row in results_file["rows"]:
            key, timings = (format_machine(results_file), row["label"]), row.get("seconds", {})
            if AS_PUBLISHED in timings and len(timings) > len(rows.get(key, {}).get("seconds", {})):
                rows[key] = row
    return rows


def compute_published_speedup(row: Row, provider: str) -> float:
    return get_median(row, AS_PUBLISHED) / get_median(row, provider)


def render_published_steps(device_type: str) -> str:
    """Render each provider's step time, and its speedup over the unmodified model."""

    def format_cell(row: Row, provider: str) -> str:
        if provider not in row["seconds"]:
            return (
                "unstable" if provider in row.get("unstable_seconds", {}) else "failed" * (provider in row["skipped"])
            )
        speedup = f" ({format_speedup(compute_published_speedup(row, provider))})" * (provider != AS_PUBLISHED)
        return format_duration(get_median(row, provider)) + speedup

    rows = [
        [machine, model, *(format_cell(row, provider) for provider in PROVIDER_TITLES)]
        for (machine, model), row in load_published_rows(device_type).items()
    ]
    return format_table(["Machine", "Model", *PROVIDER_TITLES.values()], rows)


def render_published_op_counts() -> str:
    def format_cells(row: Row) -> list[str]:
        published_counts, swapped_counts = row["op_counts"][AS_PUBLISHED], row["op_counts"][VGKERN]
        attention_calls = f"{swapped_counts['fused_attention_calls']} of {swapped_counts['attention_calls']}"
        return [row["label"], row["mode"], attention_calls, f"{published_counts['syncs']} to {swapped_counts['syncs']}"]

    rows = {model: row for (_, model), row in load_published_rows("cpu").items() if VGKERN in row.get("op_counts", {})}
    return format_table(["Model", "Batch", "Attention calls on vgkern", "Syncs"], map(format_cells, rows.values()))


def render_published_cuda_counts() -> str:
    counts: dict[str, dict[str, str]] = {}  # by model, then by provider
    for results_file in load_machine_results("published", "cuda"):
        for row in results_file["rows"]:
            for provider, cuda_counts in row.get("cuda_counts", {}).items():
                counts.setdefault(row["label"], {})[provider] = "{launches} / {kernels} / {syncs}".format(**cuda_counts)
    rows = [[model, *(cells.get(provider, "") for provider in PROVIDER_TITLES)] for model, cells in counts.items()]
    return format_table(["Launch calls / kernels / syncs", *PROVIDER_TITLES.values()], rows)
