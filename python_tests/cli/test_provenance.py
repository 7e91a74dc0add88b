"""A run records the order of its feature sets and the versions that trained it."""

import json
import shutil

import numpy as np
import pytest
import torch

import vgkern
from python_tests.utils.datasets import TINY_MODEL_FLAGS, write_dataset
from vgkern.cli.main import main
from vgkern.data import InputError, open_features

VIDEO_IDS = [f"video{index}" for index in range(21)]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Return a directory with a run trained on the feature sets rgb and flow, both of dimension 16."""
    directory = tmp_path_factory.mktemp("feature_sets")
    file_flags = [flag for flag in write_dataset(directory) if not flag.startswith("--features=")]
    store = open_features(directory / "features.hdf5")
    for name, columns, offset in ("rgb", slice(16), 0), ("flow", slice(16, 32), 3):
        (directory / name).mkdir()
        for video_id in VIDEO_IDS:
            np.save(directory / name / video_id, store[video_id][:, columns] + offset)
        file_flags.append(f"--features={directory / name}")
    assert (
        main(["train", "--preset=prvg-small", *file_flags, *TINY_MODEL_FLAGS, "--epochs=1", f"--out={directory}"]) == 0
    )
    return directory


def assert_order_is_checked(checkpoint, directory, feature_paths, capsys):
    """Assert that eval and both forms of predict accept `feature_paths`, and reject them reversed."""
    eval_arguments = ["eval", f"--annotations={directory / 'val.json'}"]
    predict_arguments = ["predict", "--video=video19", "--duration=9", "the door"]
    for arguments in eval_arguments, predict_arguments:
        flags = [f"--features={path}" for path in feature_paths]
        assert main([*arguments, f"--checkpoint={checkpoint}", *flags]) == 0
        assert main([*arguments, f"--checkpoint={checkpoint}", *reversed(flags)]) == 1
        assert "in the training order" in capsys.readouterr().err
    video_files = [path / "video19.npy" for path in feature_paths]
    assert len(vgkern.predict(checkpoint, video_files, "the door", 9)) == 1
    with pytest.raises(InputError, match="in the training order"):
        vgkern.predict(checkpoint, video_files[::-1], "the door", 9)


@pytest.mark.parametrize("names", [None, ("rgb", "flow"), ("first", "second")], ids=["unmoved", "moved", "renamed"])
def test_reordered_sets_of_equal_dimension_are_rejected(directory, tmp_path, capsys, names):
    paths = [directory / "rgb", directory / "flow"]
    if names:
        paths = [shutil.copytree(path, tmp_path / name) for path, name in zip(paths, names, strict=True)]
    assert_order_is_checked(shutil.copy(directory / "checkpoint.pt", tmp_path), directory, paths, capsys)


def test_order_of_earlier_checkpoint_is_read_from_settings_file(directory, tmp_path, capsys):
    contents = torch.load(directory / "checkpoint.pt")
    contents.pop("feature_sets", None)
    torch.save(contents, tmp_path / "checkpoint.pt")
    shutil.copy(directory / "settings.toml", tmp_path)
    assert_order_is_checked(tmp_path, directory, [directory / "rgb", directory / "flow"], capsys)


def test_run_files_record_versions(directory):
    expected = {"vgkern": vgkern.__version__, "torch": torch.__version__}
    assert expected.items() <= json.loads((directory / "metrics.json").read_text())["versions"].items()
    for name in "checkpoint.pt", "best.pt":
        assert expected.items() <= torch.load(directory / name)["versions"].items()
    first_line = (directory / "settings.toml").read_text().splitlines()[0]
    assert all(f"{package} {version}" in first_line for package, version in expected.items())


def test_resume_keeps_versions_of_earlier_epochs(directory, tmp_path):
    shutil.copy(directory / "settings.toml", tmp_path)
    torch.save(torch.load(directory / "checkpoint.pt") | {"versions": {"torch": "2.0"}}, tmp_path / "checkpoint.pt")
    for epochs in 2, 3:
        assert main(["train", "--resume", f"--out={tmp_path}", f"--epochs={epochs}", "--device=cpu"]) == 0
        report = json.loads((tmp_path / "metrics.json").read_text())
        assert report["previous_versions"] == [{"last_epoch": 1, "torch": "2.0"}]
        assert report["versions"]["torch"] == torch.__version__
