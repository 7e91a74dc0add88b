"""The cases of `--quick`, and its summary table. There are few shapes, because Triton compiles kernels for each."""

import dataclasses
import importlib.util
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

import vgkern
from benchmarks import set_loss
from benchmarks.case import VGKERN, Case
from benchmarks.report import Row, compute_speedups

ROUNDS = 7


class CaseKey(NamedTuple):
    suite: str
    label: str
    mode: str


TITLES = {
    CaseKey(
        "attention", "ViGT joint transformer", "forward + backward, dropout 0.1"
    ): "attention, training, dropout 0.1",
    CaseKey("attention", "ViGT joint transformer", "forward + backward"): "attention, training, no dropout",
    CaseKey("attention", "ViGT joint transformer", "forward"): "attention, inference",
    CaseKey("multihead", "Moment-DETR", "training, dropout 0.1"): "swapped MultiheadAttention, training",
    CaseKey("swap", "Moment-DETR", "training, dropout 0.1"): "swapped encoder layer, training",
    CaseKey("span_loss", "100 spans", "forward + backward"): "span_loss, training",
    CaseKey("set_loss", "Moment-DETR, 2 layers", "set_loss, forward + backward"): "set_loss, training",
    CaseKey("host", "2x2x8x16", "attention, forward + backward"): "host overhead: attention",
    CaseKey("host", "2x2x8x16", "nn.MultiheadAttention, forward + backward"): "host overhead: MultiheadAttention",
}
LEGEND = """\
Training is forward + backward. Attention has ViGT's size; the modules and set_loss have Moment-DETR's.
Speedup: the fastest uncompiled baseline's time over vgkern's. Graph replay: the same in a CUDA graph, without Python.
Host overhead: a training call of the GPU path on tiny tensors.
A dash: no speedup, because a timing was unstable or no baseline ran in a CUDA graph (always so on a CPU)."""


def list_suites(device: torch.device) -> list[str]:
    """Return the suites to run. On a CPU, the host suite's stub driver requires Triton and no real CUDA driver."""
    can_run_host_suite = device.type == "cuda" or (importlib.util.find_spec("triton") and not torch.cuda.is_available())
    return [suite for suite in dict.fromkeys(key.suite for key in TITLES) if suite != "host" or can_run_host_suite]


def select_cases(suite: str, cases: Iterable[Case]) -> Iterator[Case]:
    for case in cases:
        if CaseKey(suite, case.label, case.mode) in TITLES:
            yield _replace_scipy(case) if suite == "set_loss" and not importlib.util.find_spec("scipy") else case


def _replace_scipy(case: Case) -> Case:
    """Return a set_loss case whose baseline calls vgkern.assign instead of scipy, which only makes it faster."""
    fused_op = case.providers[VGKERN]

    def run_baseline(spans: Tensor, logits: Tensor, targets: Tensor) -> Sequence[Tensor]:
        cost = set_loss.compute_costs(spans.detach(), logits.detach(), targets)
        valid_mask = fused_op.keywords["valid"].expand(len(spans), -1, -1)
        return set_loss.compute_losses(spans, logits, targets, vgkern.assign(cost, valid_mask))

    return dataclasses.replace(case, providers={VGKERN: fused_op, "eager, with vgkern.assign": run_baseline})


def format_table(rows: Sequence[Row]) -> str:
    layout = "{:<36}{:>13}{:>13}{:>10}{:>14}  {}"
    lines = [layout.format("", VGKERN, "baseline", "speedup", "graph replay", "fastest baseline")]
    for row in rows:
        title = TITLES.get(CaseKey(row["suite"], row["label"], row["mode"]), row["suite"])
        baseline = next(iter(compute_speedups(row)), "FAILED" if "failure" in row else "")
        times = _format_milliseconds(row, VGKERN), _format_milliseconds(row, baseline)
        speedups = _format_speedup(row, "seconds"), _format_speedup(row, "graph_seconds")
        lines.append(layout.format(title, *times, *speedups, baseline))
    return "\n".join([*map(str.rstrip, lines), "", LEGEND])


def _format_milliseconds(row: Row, provider: str) -> str:
    timing = row.get("seconds", {}).get(provider)
    return f"{timing['median'] * 1e3:.3f} ms" if timing else "-"


def _format_speedup(row: Row, field: str) -> str:
    speedups = compute_speedups(row, field)
    return f"{min(speedups.values()):.2f}x" if speedups else "-"
