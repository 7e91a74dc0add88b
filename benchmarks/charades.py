"""Trains the small presets on Charades-STA, and writes the scores shown in docs/models.md.

    python -m benchmarks.charades --data DIR --glove glove.6B.50d.txt --out benchmarks/results/charades-sta.json

DIR contains charades_sta_{train,test}.txt and Charades_v1_{train,test}.csv. The features are built from the action
labels in those CSV files.
"""

import argparse
import csv
import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from vgkern import environment
from vgkern.cli.main import main as run_vgkern
from vgkern.data.files import open_text, read_text
from vgkern.data.output_files import require_replaceable, write_text

ACTION_CLASS_COUNT = 157
CLIPS_PER_SECOND = 2
BOUNDARY_CLIP_COUNT = 2
SCORE_NAMES = ("R1@0.3", "R1@0.5", "R1@0.7", "mIoU")
BASELINE_NAMES = {"Shuffled": "queries shuffled", "Constant": "blind, constant span"}


class Experiment(NamedTuple):
    """One table of docs/models.md. Each of its rows passes a different value for `flag`."""

    flag: str
    values: tuple[str, ...]
    common_flags: tuple[str, ...] = ()
    seeds: tuple[int, ...] = (0,)
    uses_boundary_features: bool = False
    reports_baselines: bool = False


_PRVG_FLAGS = ("--preset=prvg-small", "--epochs=20")
EXPERIMENTS = {
    "presets": Experiment("--preset", ("vigt-small", "prvg-small"), reports_baselines=True),
    "attention losses": Experiment("--attention-loss", ("none", "positionwise", "proposal"), _PRVG_FLAGS, (0, 1, 2)),
    "labels at the ends": Experiment(
        "--attention-loss", ("positionwise", "proposal"), _PRVG_FLAGS, uses_boundary_features=True
    ),
}


def build_action_features(csv_paths: Sequence[Path]) -> dict[str, np.ndarray]:
    """Return a (clips, ACTION_CLASS_COUNT) indicator per video: True if the action covers the clip's center."""
    features = {}
    for path in csv_paths:
        with open_text(path) as file:
            for row in csv.DictReader(file):
                duration = float(row["length"])
                clip_count = max(round(duration * CLIPS_PER_SECOND), 1)
                centers = (np.arange(clip_count) + 0.5) * duration / clip_count
                features[row["id"]] = labels = np.zeros((clip_count, ACTION_CLASS_COUNT), bool)
                for action in filter(None, row["actions"].split(";")):
                    class_name, start, end = action.split()
                    labels[:, int(class_name.removeprefix("c"))] |= (float(start) <= centers) & (centers <= float(end))
    return features


def keep_boundary_clips(labels: np.ndarray) -> np.ndarray:
    """Clear each run of True along axis 0, except for its first and last BOUNDARY_CLIP_COUNT clips."""
    padded_labels = np.pad(labels, ((BOUNDARY_CLIP_COUNT, BOUNDARY_CLIP_COUNT), (0, 0)))
    is_interior = np.lib.stride_tricks.sliding_window_view(padded_labels, 2 * BOUNDARY_CLIP_COUNT + 1, axis=0).all(-1)
    return labels & ~is_interior


def train_and_score(flags: Sequence[str], reports_baselines: bool) -> dict[str, float]:
    """Run `vgkern train` with `flags`, and return the last epoch's scores on --val."""
    with tempfile.TemporaryDirectory() as run_directory:
        if exit_code := run_vgkern(["train", *flags, f"--out={run_directory}"]):
            raise SystemExit(exit_code)
        report = json.loads(Path(run_directory, "metrics.json").read_text())
    scores = {name: report[name] for name in SCORE_NAMES}
    if reports_baselines:
        scores |= {column: report["controls"][name]["mIoU"] for column, name in BASELINE_NAMES.items()}
    return {name: round(value, 2) for name, value in scores.items()}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", metavar="DIR", type=Path, required=True, help="the directory of the Charades files")
    parser.add_argument("--glove", metavar="FILE", required=True, help="GloVe 6B vectors of dimension 50")
    parser.add_argument("--out", metavar="FILE", type=Path, required=True, help="output path of the results")
    parser.add_argument("--epochs", metavar="N", type=int, help="override every run's epoch count, for a smoke test")
    arguments = parser.parse_args(argv)
    require_replaceable(arguments.out, lambda path: "presets" in json.loads(read_text(path)), "a Charades results file")

    torch.set_num_threads(1)
    csv_paths = [arguments.data / f"Charades_v1_{split}.csv" for split in ("train", "test")]
    data_flags = [
        f"--train={arguments.data / 'charades_sta_train.txt'}",
        # Only the last epoch is reported, so the test split selects nothing, and all training videos are used.
        f"--val={arguments.data / 'charades_sta_test.txt'}",
        f"--glove={arguments.glove}",
        "--device=cpu",
        "--durations",
        *map(str, csv_paths),
    ]
    epoch_flags = [] if arguments.epochs is None else [f"--epochs={arguments.epochs}"]
    action_features = build_action_features(csv_paths)
    results: dict[str, Any] = {"device": environment.get_device_name(torch.device("cpu")), "torch": torch.__version__}
    with tempfile.TemporaryDirectory() as feature_directory:
        feature_path = Path(feature_directory, "features.npz")
        for name, experiment in EXPERIMENTS.items():
            features: dict[str, Any] = {
                video_id: keep_boundary_clips(labels) if experiment.uses_boundary_features else labels
                for video_id, labels in action_features.items()
            }
            np.savez(feature_path, **features)
            flags = [*data_flags, f"--features={feature_path}", *experiment.common_flags, *epoch_flags]
            results[name] = {
                value: [
                    train_and_score([*flags, experiment.flag, value, f"--seed={seed}"], experiment.reports_baselines)
                    for seed in experiment.seeds
                ]
                for value in experiment.values
            }
    write_text(arguments.out, json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
