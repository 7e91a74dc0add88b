"""Checkpoints written by earlier releases load and resume. They are tiny models trained on synthetic data."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import vgkern
from python_tests.utils.datasets import run_json_command, write_dataset
from vgkern.cli.main import main
from vgkern.training.settings import format_toml


@pytest.mark.parametrize(
    "name, expected_span",
    [
        ("format-1-vigt.pt", [51.4031, 90.1488]),
        ("format-1-prvg.pt", [38.5823, 48.2269]),
        ("format-2-vigt.pt", [51.3794, 90.1220]),
        ("format-2-prvg.pt", [38.5948, 48.2319]),
    ],
)
def test_stored_checkpoint_reproduces_prediction(name, expected_span):
    features = np.sin(np.arange(640.0)).reshape(20, 32)
    (prediction,) = vgkern.predict(Path(__file__).with_name(name), features, "she opens one door", 100)
    assert [prediction.start, prediction.end] == pytest.approx(expected_span, abs=1e-3)


def write_stored_run(directory, model, format_version=1):
    """Recreate a stored run and its data in `directory`, and return the arguments that resume it."""
    path_settings = dict(flag.removeprefix("--").split("=", 1) for flag in write_dataset(directory))
    shutil.copy(Path(__file__).with_name(f"format-{format_version}-{model}.pt"), directory / "checkpoint.pt")
    (directory / "settings.toml").write_text(
        format_toml(path_settings | torch.load(directory / "checkpoint.pt")["settings"])
    )
    return ["train", "--resume", f"--out={directory}", "--device=cpu", "--epochs=2"]


@pytest.mark.parametrize("model", ["vigt", "prvg"])
def test_format_1_run_resumes(tmp_path, capsys, model):
    resume_arguments = write_stored_run(tmp_path, model)
    (stored_epoch,) = torch.load(tmp_path / "checkpoint.pt")["progress"]["history"]
    assert vgkern.load_checkpoint(tmp_path).provenance.glove == str(tmp_path / "glove.txt")

    (tmp_path / "other.json").write_text((tmp_path / "train.json").read_text().replace("0.", "1.", 1))
    assert main([*resume_arguments, f"--train={tmp_path / 'other.json'}"]) == 1
    assert "other.json has checksum" in capsys.readouterr().err

    assert main([*resume_arguments, f"--val={(tmp_path / 'val.json').rename(tmp_path / 'moved.json')}"]) == 0
    assert ("sorted by their ground-truth spans" in capsys.readouterr().out) == (model == "prvg")
    report = json.loads((tmp_path / "metrics.json").read_text())
    assert [epoch["epoch"] for epoch in report["history"]] == [1, 2]
    assert report["history"][0] == pytest.approx(stored_epoch, abs=1e-3)  # synthetic sentences are in temporal order
    best_checkpoint = vgkern.load_checkpoint(tmp_path / "best.pt")
    assert best_checkpoint.trainer_state["epoch"] == report["best_epoch"]
    assert best_checkpoint.sorted_epochs == (model == "prvg")


def test_stored_predictions_reproduce_scores(tmp_path, capsys):
    write_dataset(tmp_path)
    predictions = Path(__file__).with_name("format-1-prvg.predictions.jsonl")
    report = run_json_command(capsys, "score", "--annotations", tmp_path / "val.json", "--predictions", predictions)
    assert [report["R1@0.1"], report["mIoU"], report["queries"]] == pytest.approx([26.667, 10.861, 15], abs=1e-3)


@pytest.mark.parametrize("model", ["vigt", "prvg"])
def test_format_2_checkpoint_reproduces_stored_predictions(tmp_path, model):
    write_stored_run(tmp_path, model, format_version=2)
    flags = [f"--annotations={tmp_path / 'val.json'}", f"--features={tmp_path / 'features.hdf5'}", "--device=cpu"]
    assert main(["eval", f"--checkpoint={tmp_path}", *flags]) == 0
    paths = tmp_path / "val.predictions.jsonl", Path(__file__).with_name(f"format-2-{model}.predictions.jsonl")
    actual, expected = ([json.loads(line) for line in path.read_text().splitlines()] for path in paths)
    actual_windows, expected_windows = (
        [row.pop("pred_relevant_windows") for row in rows] for rows in (actual, expected)
    )
    assert actual == expected
    torch.testing.assert_close(actual_windows, expected_windows, rtol=0, atol=1e-3)


@pytest.mark.parametrize("model, expected_miou", [("vigt", 22.1759), ("prvg", 10.9491)])
def test_format_2_run_resumes(tmp_path, model, expected_miou):
    resume_arguments = write_stored_run(tmp_path, model, format_version=2)
    (stored_epoch,) = torch.load(tmp_path / "checkpoint.pt")["progress"]["history"]
    assert main(resume_arguments) == 0
    first_epoch, second_epoch = json.loads((tmp_path / "metrics.json").read_text())["history"]
    assert first_epoch == stored_epoch
    # Dropout masks may differ between releases, so the second epoch is reproduced only approximately.
    assert second_epoch["mIoU"] == pytest.approx(expected_miou, abs=0.2)
    assert second_epoch["mIoU"] != first_epoch["mIoU"]
