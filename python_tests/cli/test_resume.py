import json
import shutil
import tomllib

import h5py
import numpy as np
import pytest

import vgkern
from python_tests.utils.datasets import TINY_MODEL_FLAGS, write_dataset
from vgkern.cli.main import main
from vgkern.data import open_features


@pytest.fixture
def resume_arguments(tmp_path):
    """Train on the files in tmp_path / "data", and return the arguments that resume the run."""
    (tmp_path / "data").mkdir()
    out_flag = f"--out={tmp_path / 'run'}"
    assert (
        main(
            [
                "train",
                "--preset=prvg-small",
                *write_dataset(tmp_path / "data"),
                *TINY_MODEL_FLAGS,
                "--epochs=1",
                out_flag,
            ]
        )
        == 0
    )
    return ["train", "--resume", out_flag, "--device=cpu"]


def modify_file(path):
    if path.suffix == ".hdf5":
        with h5py.File(path, "a") as file:
            file["video5/c3d_features"][3, 7] += 1
    else:
        path.write_text(path.read_text().replace("0.", "1.", 1))


@pytest.mark.parametrize("name", ["train.json", "val.json", "features.hdf5", "glove.txt"])
def test_modified_data_is_rejected_without_writing(tmp_path, resume_arguments, capsys, name):
    files_before = {path: path.read_bytes() for path in (tmp_path / "run").glob("*.*")}
    copy_path = shutil.copy(tmp_path / "data" / name, tmp_path / name)
    for path in copy_path, tmp_path / "data" / name:
        modify_file(path)
        assert main([*resume_arguments, "--epochs=2", f"--{path.stem}={path}"]) == 1
        assert f"--{path.stem}={path} has " in capsys.readouterr().err
    assert {path: path.read_bytes() for path in (tmp_path / "run").glob("*.*")} == files_before


def test_moved_and_reformatted_data_resumes(tmp_path, resume_arguments):
    moved_directory = (tmp_path / "data").rename(tmp_path / "moved")
    (moved_directory / "train.json").write_text(
        json.dumps(json.loads((moved_directory / "train.json").read_text()), indent=2)
    )
    store = open_features(moved_directory / "features.hdf5")
    np.savez(
        moved_directory / "features.npz",
        **{f"video{index}": store[f"video{index}"].astype(np.float64) for index in range(21)},
    )
    flags = [
        f"--{name.split('.')[0]}={moved_directory / name}"
        for name in ("train.json", "val.json", "features.npz", "glove.txt")
    ]
    assert main([*resume_arguments, *flags]) == 0
    assert tomllib.loads((tmp_path / "run/settings.toml").read_text())["features"] == str(
        moved_directory / "features.npz"
    )
    assert vgkern.load_checkpoint(tmp_path / "run").provenance.glove == str(moved_directory / "glove.txt")

    (moved_directory / "glove.txt").unlink()  # the checkpoint stores all vectors used in training
    assert main([*resume_arguments, "--epochs=2"]) == 0
    assert json.loads((tmp_path / "run/metrics.json").read_text())["epoch"] == 2
