"""Synthetic datasets for the command tests, and the location of the optional public datasets."""

import json
import os
from pathlib import Path

import h5py
import pytest

from vgkern.cli.main import main
from vgkern.data.synthetic import generate_dataset

PUBLIC_DATA_DIRECTORY = Path(os.environ.get("VGKERN_DATA", Path(__file__).parents[3] / "shared" / "data"))
requires_public_data = pytest.mark.skipif(
    not PUBLIC_DATA_DIRECTORY.is_dir(), reason="the public datasets are missing; set VGKERN_DATA"
)
TINY_MODEL_FLAGS = [
    "--width",
    "16",
    "--heads",
    "2",
    "--hidden",
    "16",
    "--clips",
    "8",
    "--batch-size",
    "8",
    "--device",
    "cpu",
]
LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n"


def run_json_command(capsys, *arguments):
    """Run a vgkern command with --json, and return its parsed output."""
    capsys.readouterr()
    assert main([*map(str, arguments), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def write_json_lines(path, entries):
    path.write_text("".join(json.dumps(entry) + "\n" for entry in entries))
    return path


def write_dataset(directory, video_count=21):
    """Write a synthetic dataset to `directory`, and return the `vgkern train` flags for its files."""
    annotations, features, vocabulary = generate_dataset(video_count)
    entries = {}
    for record in annotations:
        entry = entries.setdefault(record.video_id, {"duration": record.duration, "timestamps": [], "sentences": []})
        entry["timestamps"].append([record.start, record.end])
        entry["sentences"].append(record.sentence)
    (directory / "train.json").write_text(json.dumps(dict(list(entries.items())[:-4])))
    (directory / "val.json").write_text(json.dumps(dict(list(entries.items())[-4:])))
    with h5py.File(directory / "features.hdf5", "w") as file:
        for video_id, clips in features.items():
            file[f"{video_id}/c3d_features"] = clips
    rows = zip(vocabulary.words, vocabulary.vectors.tolist(), strict=True)
    (directory / "glove.txt").write_text("".join(f"{word} {' '.join(map(str, vector))}\n" for word, vector in rows))
    file_names = {"train": "train.json", "val": "val.json", "features": "features.hdf5", "glove": "glove.txt"}
    return [f"--{flag}={directory / name}" for flag, name in file_names.items()]
