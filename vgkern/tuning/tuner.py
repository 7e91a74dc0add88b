"""One run of `vgkern tune`: evaluate the candidates, print the table and store the fastest."""

import functools
import itertools
import math
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from vgkern import environment
from vgkern.ops.attention.triton import configs
from vgkern.ops.attention.triton.configs import BlockConfig, ConfigPair
from vgkern.tuning import candidates
from vgkern.tuning.candidates import Candidate, ShapesByClass
from vgkern.tuning.evaluation import Entry, Evaluation, evaluate_candidate, verify_entry
from vgkern.tuning.search import Timings, run_in_subprocesses

GPU_BYTES_PER_WORKER = 3 * 2**30
_ROW_FORMAT = "{:<38}{:>9}{:>9}{:>9}  {}"


def tune_attention(device: torch.device, dtypes: Sequence[torch.dtype], head_dims: Sequence[int]) -> dict[str, Any]:
    """Tune each dtype and head dimension, and return the stored entries and all evaluations in JSON form."""
    shapes_by_class = candidates.GPU_SHAPES if device.type == "cuda" else candidates.INTERPRETER_SHAPES
    evaluations = _evaluate_candidates(device, dtypes, head_dims, shapes_by_class)
    timings, default_pairs, verified_pairs, selections = {}, {}, {}, {}
    for dtype, head_dim, shape_class in itertools.product(dtypes, head_dims, shapes_by_class):
        name, shapes = configs.format_entry_name(dtype, head_dim, shape_class), shapes_by_class[shape_class]
        eligible_evaluations = {
            candidate: evaluation
            for candidate, evaluation in evaluations.items()
            if (candidate.dtype, candidate.head_dim) == (dtype, head_dim)
            and (not candidate.config or candidates.is_eligible(candidate.stage, candidate.config, shape_class))
        }
        timings[name] = Timings(eligible_evaluations, list(map(str, shapes)))
        default_pairs[name] = configs.select_configs(device, dtype, head_dim, shape_class, use_tuned=False)
        # A stored entry also applies to co-attention, for which the default may not have been verified.
        verified_pairs[name] = configs.select_configs(
            device, dtype, head_dim, shape_class, use_tuned=False, is_standard_attention=False
        )
        selections[name] = Entry(
            dtype, head_dim, shape_class, shapes[0], timings[name].select_fastest(default_pairs[name])
        )

    entries = {name: entry.pair for name, entry in selections.items()}
    changed_entries = {name: entry for name, entry in selections.items() if entry.pair != verified_pairs[name]}
    verify = functools.partial(verify_entry, device=device)
    for name, result in zip(
        changed_entries, _run_tasks(verify, list(changed_entries.values()), device, "entries"), strict=True
    ):
        if result.failure:
            print(f"rejected {name}, {_describe_pair(entries[name])}: {result.failure}")
            entries[name] = verified_pairs[name]

    print(f"\n{environment.get_device_name(device)}: forward + backward in microseconds, with padding and dropout")
    print(_ROW_FORMAT.format("", "SDPA", "default", "selected", "forward; backward"))
    for name, pair in entries.items():
        print(_format_row(name, timings[name], default_pairs[name], pair))
    entries = {
        name: pair for name, pair in entries.items() if math.isfinite(timings[name].get_total_microseconds(pair))
    }
    print(f"\nstored {len(entries)} entries in {configs.store_tuned_entries(device, entries)}")
    return _serialize_report(device, entries, evaluations)


def _evaluate_candidates(
    device: torch.device, dtypes: Sequence[torch.dtype], head_dims: Sequence[int], shapes_by_class: ShapesByClass
) -> dict[Candidate, Evaluation]:
    all_candidates = [
        candidate
        for dtype, head_dim in itertools.product(dtypes, head_dims)
        for candidate in candidates.generate_candidates(device, dtype, head_dim, shapes_by_class)
    ]
    with tempfile.TemporaryDirectory() as directory:
        evaluate = functools.partial(evaluate_candidate, device=device, lock_path=Path(directory) / "timing.lock")
        evaluations = dict(zip(all_candidates, _run_tasks(evaluate, all_candidates, device, "candidates"), strict=True))
    for candidate, evaluation in evaluations.items():
        if evaluation.failure:
            print(f"rejected {_describe_candidate(candidate)}: {evaluation.failure}")
    return evaluations


def _run_tasks[T](
    evaluate: Callable[[T], Evaluation], tasks: Sequence[T], device: torch.device, label: str
) -> list[Evaluation]:
    return list(tqdm(run_in_subprocesses(evaluate, tasks, _get_worker_count(device)), label, len(tasks), disable=None))


def _get_worker_count(device: torch.device) -> int:
    core_count = len(os.sched_getaffinity(0))
    if device.type != "cuda":
        return core_count
    return max(min(core_count, torch.cuda.mem_get_info(device)[0] // GPU_BYTES_PER_WORKER), 1)


def _format_row(name: str, timings: Timings, default_pair: ConfigPair, selected_pair: ConfigPair) -> str:
    sdpa_microseconds = timings.get_microseconds("forward", None) + timings.get_microseconds("backward", None)
    total_microseconds = (
        sdpa_microseconds,
        timings.get_total_microseconds(default_pair),
        timings.get_total_microseconds(selected_pair),
    )
    columns = [f"{total:.0f}" if math.isfinite(total) else "failed" for total in total_microseconds]
    return _ROW_FORMAT.format(name, *columns, _describe_pair(selected_pair))


def _describe_pair(pair: ConfigPair) -> str:
    return "; ".join(map(_describe_config, pair))


def _describe_config(config: BlockConfig) -> str:
    non_default_fields = [name for name, value in config._field_defaults.items() if getattr(config, name) != value]
    options = "".join(f" {name}={getattr(config, name)}" for name in non_default_fields)
    return f"{config.block_m}x{config.block_n} num_warps={config.num_warps} num_stages={config.num_stages}{options}"


def _describe_candidate(candidate: Candidate) -> str:
    config = _describe_config(candidate.config) if candidate.config else "SDPA"
    return f"{candidate.dtype}, head_dim {candidate.head_dim}, {candidate.stage}, {config}"


def _serialize_report(
    device: torch.device, entries: dict[str, ConfigPair], evaluations: Mapping[Candidate, Evaluation]
) -> dict[str, Any]:
    rows = [
        {
            "dtype": str(candidate.dtype).removeprefix("torch."),
            "head_dim": candidate.head_dim,
            "stage": candidate.stage,
            "config": candidate.config and candidate.config._asdict(),
            "microseconds": {shape: round(value, 1) for shape, value in evaluation.microseconds.items()},
            "failure": evaluation.failure,
        }
        for candidate, evaluation in evaluations.items()
    ]
    header = {"device": environment.get_device_name(device), **environment.get_versions()}
    return {**header, "entries": configs.serialize_entries(entries), "rows": rows}
