"""Tables of the reference models' scores, from charades-sta.json."""

from statistics import mean

from benchmarks.tables.markdown import format_table
from benchmarks.tables.results import load_results


def render_charades_scores(experiment: str) -> str:
    """Render the scores of each variant in `experiment`, as means over its seeds."""
    (results_file,) = load_results("charades-sta.json")
    rows = []
    for variant, runs in results_file[experiment].items():
        per_seed_cells = [", ".join(f"{run['mIoU']:.1f}" for run in runs)] * (len(runs) > 1)
        rows.append(
            [f"`{variant}`", *(f"{mean(run[metric] for run in runs):.1f}" for metric in runs[0]), *per_seed_cells]
        )
    return format_table(["", *runs[0], *["mIoU by seed"] * (len(runs) > 1)], rows)
