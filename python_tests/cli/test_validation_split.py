"""best.pt is selected on videos that are not trained on, and any overlap is reported."""

import json
import tomllib

import pytest

from python_tests.utils.datasets import TINY_MODEL_FLAGS, write_dataset
from vgkern.cli.main import main
from vgkern.training import run as run_module


@pytest.fixture
def train_arguments(tmp_path):
    """Return the arguments of a run without --val."""
    file_flags = [flag for flag in write_dataset(tmp_path) if not flag.startswith("--val=")]
    return ["train", "--preset=prvg-small", *file_flags, *TINY_MODEL_FLAGS, "--epochs=1", f"--out={tmp_path / 'run'}"]


def read_metrics(tmp_path):
    return json.loads((tmp_path / "run/metrics.json").read_text())


def test_videos_are_held_out_without_val(tmp_path, train_arguments, monkeypatch, capsys):
    runs, train = [], run_module.Run.train
    monkeypatch.setattr(run_module.Run, "train", lambda run: (runs.append(run), train(run)))
    assert main(train_arguments) == 0
    assert "2 of the 17 videos" in capsys.readouterr().out
    assert "val" not in tomllib.loads((tmp_path / "run/settings.toml").read_text())
    assert main(["train", "--resume", f"--out={tmp_path / 'run'}", "--epochs=2", "--device=cpu"]) == 0
    assert main([*train_arguments, "--seed=3", f"--out={tmp_path / 'other'}"]) == 0

    assert runs[0].run_data.val == runs[1].run_data.val == runs[2].run_data.val
    train_ids, val_ids = set(runs[0].trainer.dataset.video_ids), {record.video_id for record in runs[0].run_data.val}
    assert (len(train_ids), len(val_ids), len(train_ids | val_ids)) == (15, 2, 17)
    assert read_metrics(tmp_path)["validation"]["sentences_in_train"] == 0

    (tmp_path / "train.json").write_text((tmp_path / "train.json").read_text().replace('"duration": ', '"duration": 1'))
    assert main([*train_arguments, "--resume"]) == 1
    assert "train.json" in capsys.readouterr().err


def test_single_video_split_is_rejected(tmp_path, train_arguments, capsys):
    (tmp_path / "train.json").write_text('[["video1", 9, [1, 2], "the door"]]')
    assert main(train_arguments) == 1
    assert "at least 2 videos" in capsys.readouterr().err


def test_val_subset_requires_val(train_arguments, capsys):
    assert main([*train_arguments, "--val-subset=validation"]) == 1
    assert "--val-subset='validation' requires --val" in capsys.readouterr().err


def test_overlap_with_training_rows_is_reported(tmp_path, train_arguments, capsys):
    train_sentence = json.loads((tmp_path / "train.json").read_text())["video1"]["sentences"][0]
    rows = [["video1.mp4", train_sentence], ["video1", "the door"], ["video20", train_sentence]]
    (tmp_path / "val.json").write_text(json.dumps([[video_id, 9, [1, 2], sentence] for video_id, sentence in rows]))
    assert main([*train_arguments, f"--val={tmp_path / 'val.json'}"]) == 0
    assert "1 of 3 validation sentences are also training sentences" in capsys.readouterr().out
    expected = {"sentences": 3, "sentences_in_train": 1, "videos": 2, "videos_in_train": 1}
    assert read_metrics(tmp_path)["validation"] == expected


@pytest.mark.parametrize(
    "checkpoint, split, expected_warning",
    [("best.pt", "val", True), ("best.pt", "train", False), ("checkpoint.pt", "val", False)],
)
def test_eval_warns_about_selection_split(run_directory, tmp_path, capsys, checkpoint, split, expected_warning):
    flags = [f"--annotations={run_directory / split}.json", f"--features={run_directory / 'features.hdf5'}"]
    assert (
        main(["eval", f"--checkpoint={run_directory / checkpoint}", *flags, f"--predictions={tmp_path / 'output'}"])
        == 0
    )
    assert ("was selected on these annotations" in capsys.readouterr().err) == expected_warning
