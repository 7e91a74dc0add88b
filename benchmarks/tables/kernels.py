"""The table of the Triton kernels' instruction counts, from the output of tools.instruction_counts."""

from benchmarks.tables.markdown import format_table
from benchmarks.tables.results import load_results


def render_instruction_counts() -> str:
    rows = [
        [results_file["triton"], row["dtype"], row["head_dim"], *map(_format_sum, row["counts"].values())]
        for results_file in load_results("instructions-*.json")
        for row in results_file["rows"]
    ]
    return format_table(["Triton", "dtype", "Head size", "Two passes", "One pass"], rows)


def _format_sum(counts: list[float]) -> str:
    return f"{' + '.join(map(str, counts))} = {sum(counts):.0f}"
