"""`python -m benchmarks.tables`: regenerate the tables in the README and the manual from benchmarks/results/.

A table is delimited by `<!-- table: NAME -->` and `<!-- end -->`, where NAME is a key of TABLES. Each machine has a
directory of results, and a file's prefix selects the tables that read it: papers, wide, models, host or published.
"""

import re
from collections.abc import Callable
from functools import partial

from benchmarks.tables import accuracy, headline, kernels, ops, steps
from benchmarks.tables.results import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MARKED_TABLE = re.compile(r"<!-- table: (.*?) -->\n.*?<!-- end -->", re.DOTALL)
TABLES: dict[str, Callable[[], str]] = {
    "headline": partial(headline.render_headline, "cpu"),
    "papers": partial(ops.render_summary, "papers", "cpu"),
    "attention by shape": ops.render_cpu_attention,
    "wide": partial(ops.render_summary, "wide", "cpu"),
    "slower": ops.render_cpu_slowdowns,
    "steps": partial(steps.render_model_steps, "cpu"),
    "published models": partial(steps.render_published_steps, "cpu"),
    "published op counts": steps.render_published_op_counts,
    "gpu headline": partial(headline.render_headline, "cuda"),
    "gpu cases": ops.render_gpu_cases,
    "gpu dropout rates": ops.render_gpu_dropout_rates,
    "gpu steps": partial(steps.render_model_steps, "cuda"),
    "gpu published models": partial(steps.render_published_steps, "cuda"),
    "gpu published counts": steps.render_published_cuda_counts,
    "host": ops.render_host_overhead,
    "host headline": partial(ops.render_host_overhead, headline.HOST_MODES),
    "instructions": kernels.render_instruction_counts,
    "charades presets": partial(accuracy.render_charades_scores, "presets"),
    "charades attention losses": partial(accuracy.render_charades_scores, "attention losses"),
    "charades labels at the ends": partial(accuracy.render_charades_scores, "labels at the ends"),
}


def render_tables(page_text: str) -> str:
    """Return `page_text` with each marked table regenerated."""
    return MARKED_TABLE.sub(
        lambda match: f"<!-- table: {match[1]} -->\n\n{TABLES[match[1]]()}\n\n<!-- end -->", page_text
    )
