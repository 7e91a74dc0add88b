"""Plot vgkern's speedup over each case's fastest baseline, from results files.

python -m benchmarks.plot CHART.png RESULTS.json...
"""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from statistics import geometric_mean

from matplotlib.figure import Figure

from benchmarks.report import Row, group_speedups


def plot_speedups(path: Path, title: str, rows: Sequence[Row]) -> None:
    """Save a chart to `path`, with a bar for the geometric mean of each suite and mode, and a dot for each shape."""
    groups = group_speedups(rows)
    means = [geometric_mean(speedups) for speedups in groups.values()]
    figure = Figure(figsize=(9, 1.2 + 0.27 * len(groups)), layout="constrained")
    axes = figure.subplots()
    axes.barh(list(groups), means, 0.7, color=["tab:blue" if mean >= 1 else "tab:red" for mean in means], alpha=0.75)
    for bar_idx, (mean, speedups) in enumerate(zip(means, groups.values(), strict=True)):
        axes.plot(speedups, [bar_idx] * len(speedups), ".", color="black", markersize=4)
        axes.text(1.01, bar_idx, f"{mean:.1f}x", transform=axes.get_yaxis_transform(), va="center", fontsize=9)
    axes.axvline(1, color="gray", linewidth=1)
    axes.margins(x=0.02, y=0.02)
    axes.invert_yaxis()
    axes.tick_params(labelsize=9)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("speedup over the fastest baseline (bar: geometric mean; dot: one shape)", fontsize=9)
    figure.suptitle(title, fontsize=10)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.plot", description=__doc__.splitlines()[0])
    parser.add_argument("chart", type=Path)
    parser.add_argument("results", type=Path, nargs="+")
    arguments = parser.parse_args()
    results_files = [json.loads(path.read_text()) for path in arguments.results]
    plot_speedups(
        arguments.chart,
        format_title(results_files[0]),
        [row for results_file in results_files for row in results_file["rows"]],
    )


def format_title(header: dict[str, str]) -> str:
    return f"{header['device']}; {header['dtype']}; torch {header['torch']}"


if __name__ == "__main__":
    main()
