"""No output path destroys an unrelated file, and every write error names its file."""

import errno
import json
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from examples import detr_vg
from python_tests.utils.datasets import TINY_MODEL_FLAGS, write_dataset
from vgkern.cli.main import main
from vgkern.data import InputError
from vgkern.training.loop import Trainer
from vgkern.training.run import Run

requires_full_device = pytest.mark.skipif(not os.path.exists("/dev/full"), reason="requires /dev/full")
OUTPUT_SUFFIXES = {"predictions": ".jsonl", "plot": ".svg"}
OUTPUT_PREFIXES = {"predictions": b'{"qid": 0', "plot": b"<?xml"}
parametrize_output_flags = pytest.mark.parametrize("flag", OUTPUT_SUFFIXES)


def make_train_arguments(directory, *flags):
    file_flags = write_dataset(directory)
    return [
        "train",
        "--preset=prvg-small",
        *file_flags,
        *TINY_MODEL_FLAGS,
        "--epochs=1",
        f"--out={directory / 'run'}",
        *flags,
    ]


@pytest.fixture(scope="module")
def template_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("template")
    assert main(make_train_arguments(directory)) == 0
    return directory


@pytest.fixture(autouse=True)
def working_directory(template_directory, tmp_path, monkeypatch):
    """Change to a private copy of the dataset and of the trained run."""
    shutil.copytree(template_directory, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def run_eval(*flags):
    return main(["eval", "--checkpoint=run", "--annotations=val.json", "--features=features.hdf5", *flags])


def write_output(flag, path):
    if flag == "predictions":
        return run_eval(f"--predictions={path}")
    video_flags = "--features=features.hdf5", "--video=video1", "--duration=9"
    return main(["predict", "--checkpoint=run", *video_flags, f"--plot={path}", "the door"])


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@parametrize_output_flags
@pytest.mark.parametrize("name", ["run/best.pt", "run/metrics.json", "run/settings.toml", "train.json", "glove.txt"])
@pytest.mark.parametrize("link", [os.rename, os.symlink], ids=["file", "symlink"])
def test_output_does_not_replace_another_file_type(tmp_path, capsys, flag, name, link):
    path = tmp_path / f"output{OUTPUT_SUFFIXES[flag]}"
    link(tmp_path / name, path)
    files_before = read_files(tmp_path)
    assert write_output(flag, path) == 1
    assert f"{path}: cannot overwrite the existing file" in capsys.readouterr().err
    assert read_files(tmp_path) == files_before


@parametrize_output_flags
def test_output_replaces_same_file_type_through_symlink(tmp_path, flag):
    target, link = (tmp_path / f"{name}{OUTPUT_SUFFIXES[flag]}" for name in ("target", "link"))
    unrelated_path = tmp_path / f"{link.name}.partial"
    unrelated_path.write_text("unrelated")
    link.symlink_to(target)
    assert write_output(flag, link) == 0
    target.chmod(0o600)
    assert write_output(flag, link) == 0
    assert link.is_symlink()
    assert target.read_bytes().startswith(OUTPUT_PREFIXES[flag])
    assert target.stat().st_mode & 0o777 == 0o600
    assert unrelated_path.read_text() == "unrelated"


@parametrize_output_flags
def test_output_is_written_through_fifo(tmp_path, flag):
    os.mkfifo(path := tmp_path / f"fifo{OUTPUT_SUFFIXES[flag]}")
    # The extra writer lets the reader open the FIFO, and closing it ends the read even if the command wrote nothing.
    with ThreadPoolExecutor(1) as executor, open(path, "r+b", buffering=0) as writer, open(path, "rb") as reader:
        content = executor.submit(reader.read)
        try:
            assert write_output(flag, path) == 0
        finally:
            writer.close()
        assert content.result().startswith(OUTPUT_PREFIXES[flag])
    assert path.is_fifo()


def test_predictions_can_share_redirected_standard_output(tmp_path, capfd):
    (tmp_path / "stdout").symlink_to("/dev/stdout")
    assert run_eval("--predictions=stdout") == 0
    output = capfd.readouterr().out
    assert output.count('{"qid"') == 15
    assert "mIoU" in output


@pytest.mark.parametrize("name", ["ood/test.json", "iid/test.jsonl"])
def test_default_predictions_of_different_inputs_are_preserved(tmp_path, name):
    for path, duration in ("iid/test.json", 50), (name, 90):
        (tmp_path / path).parent.mkdir(exist_ok=True)
        (tmp_path / path).write_text(json.dumps({"video1": {"duration": duration, "sentences": ["the door"]}}))
    assert run_eval("--annotations=iid/test.json") == 0
    expected = (tmp_path / "run/test.predictions.jsonl").read_text()
    for path in name, "iid/test.json", name:
        assert run_eval(f"--annotations={path}") == 0
    assert (tmp_path / "run/test.predictions.jsonl").read_text() == expected
    assert (tmp_path / "run/test-2.predictions.jsonl").read_text() != expected
    assert len(list(tmp_path.glob("run/*.predictions.jsonl"))) == 2


def test_default_predictions_of_different_checkpoints_are_preserved(tmp_path):
    shutil.copy("run/checkpoint.pt", "run/epoch1.pt")
    assert run_eval() == run_eval("--checkpoint=run/epoch1.pt") == 0
    assert len(list(tmp_path.glob("run/*.predictions.jsonl"))) == 2


def test_default_predictions_skip_file_with_other_queries(tmp_path):
    content = '{"qid": 0, "query": "a", "vid": "v", "pred_relevant_windows": []}\n'
    (tmp_path / "run/val.predictions.jsonl").write_text(content)
    assert run_eval() == 0
    assert (tmp_path / "run/val.predictions.jsonl").read_text() == content


@pytest.mark.parametrize("resume", [False, True])
def test_second_trainer_is_rejected_while_first_is_running(tmp_path, monkeypatch, capsys, resume):
    arguments = make_train_arguments(tmp_path, "--epochs=2", *(["--resume"] if resume else ["--out=new"]))
    train_epoch, exit_codes = Trainer.train_epoch, []

    def start_second_trainer(trainer, callback):
        monkeypatch.setattr(Trainer, "train_epoch", train_epoch)
        exit_codes.append(main([*arguments, "--resume"]))
        return train_epoch(trainer, callback)

    monkeypatch.setattr(Trainer, "train_epoch", start_second_trainer)
    assert main(arguments) == 0
    assert exit_codes == [1]
    assert "is in use by another `vgkern train`" in capsys.readouterr().err


def test_trainer_is_rejected_if_another_finished_during_its_startup(tmp_path, monkeypatch, capsys):
    arguments, train = make_train_arguments(tmp_path, "--out=new"), Run.train

    def run_other_trainer_first(run):
        monkeypatch.setattr(Run, "train", train)
        assert main([*arguments, "--seed=7"]) == 0
        train(run)

    monkeypatch.setattr(Run, "train", run_other_trainer_first)
    assert main(arguments) == 1
    assert "was modified by another" in capsys.readouterr().err
    assert torch.load("new/checkpoint.pt")["settings"]["seed"] == 7


@pytest.mark.parametrize("name", ["metrics.json", "best.pt"])
def test_resume_does_not_replace_another_file_type(tmp_path, capsys, name):
    shutil.copy("train.json", f"run/{name}")
    assert main(make_train_arguments(tmp_path, "--resume")) == 1
    assert f"{name}: cannot overwrite the existing file" in capsys.readouterr().err
    assert (tmp_path / "run" / name).read_text() == (tmp_path / "train.json").read_text()


def test_checkpoint_is_written_through_symlink(tmp_path):
    (tmp_path / "run/checkpoint.pt").symlink_to((tmp_path / "run/checkpoint.pt").rename(tmp_path / "scratch.pt"))
    assert main(make_train_arguments(tmp_path, "--resume", "--epochs=2")) == 0
    assert torch.load("scratch.pt")["progress"]["epoch"] == 2


@pytest.mark.parametrize("name", ["train.json", "run/best.pt"])
def test_example_does_not_replace_another_file_type(tmp_path, name):
    expected = (tmp_path / name).read_bytes()
    with pytest.raises(InputError, match="cannot overwrite the existing file"):
        detr_vg.main(["--steps=0", "--device=cpu", f"--save={name}"])
    assert (tmp_path / name).read_bytes() == expected


@requires_full_device
@parametrize_output_flags
def test_full_disk_error_names_output_file(tmp_path, capsys, flag):
    (path := tmp_path / f"full{OUTPUT_SUFFIXES[flag]}").symlink_to("/dev/full")
    assert write_output(flag, path) == 1
    assert f"{path}: write failed: No space left" in capsys.readouterr().err


@requires_full_device
def test_full_disk_error_names_checkpoint(tmp_path, capsys):
    (tmp_path / "run/best.pt").unlink()
    (tmp_path / "run/best.pt").symlink_to("/dev/full")
    assert main(make_train_arguments(tmp_path, "--resume")) == 1
    assert "best.pt: write failed: No space left" in capsys.readouterr().err


@requires_full_device
def test_full_disk_error_names_standard_output(capsys, monkeypatch):
    with open("/dev/full", "w") as stdout, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", stdout)
        assert run_eval("--json") == 1
    assert "standard output: write failed: No space left" in capsys.readouterr().err


def test_failed_write_keeps_previous_file(tmp_path, capsys, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    assert run_eval() == 0
    files_before = read_files(tmp_path)
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    assert run_eval() == 1
    assert "val.predictions.jsonl: write failed: No space left" in capsys.readouterr().err
    assert read_files(tmp_path) == files_before
