"""Errors identify the type of an unsupported file, and never recommend loading it unsafely."""

import gzip
import pickle
import re
import zipfile

import numpy as np
import pytest
import torch

import vgkern
from python_tests.utils.datasets import LFS_POINTER
from vgkern.data import InputError, open_features, read_annotations
from vgkern.data.durations import read_duration_table
from vgkern.data.features import read_video_features
from vgkern.data.vocabulary import read_glove

UNSAFE_ADVICE = re.compile("allow_pickle|weights.only|trust|safe_globals|pickle.load|UTF-8", re.IGNORECASE)
TEXT_READERS = [read_annotations, read_duration_table, lambda path: read_glove(path, ["a"])]
ARRAY_READERS = [
    read_video_features,
    lambda path: open_features(path)["v"],
    lambda path: open_features(path.parent)["v"],
]


def get_error_message(read_file, path):
    with pytest.raises(InputError) as error_info:
        read_file(path)
    message = str(error_info.value)
    assert message.count(str(path.parent)) == 1
    assert "\n" not in message
    assert not UNSAFE_ADVICE.search(message.replace(str(path.parent), ""))
    return message


@pytest.mark.parametrize("name", ["v.npy", "v.npz", "v.pt", "v.pkl"])
@pytest.mark.parametrize(
    "content, description",
    [
        (LFS_POINTER.encode(), "a Git LFS pointer; download the content with `git lfs pull`"),
        (pickle.dumps({"v": [1.0]}), "a Python pickle"),
        (pickle.dumps({"v": [1.0]}, protocol=0), "a Python pickle"),
        (b"<!DOCTYPE html><html>Quota exceeded", "a web page"),
        (gzip.compress(b"a 1 2", mtime=0), "an archive; extract it"),
        (b"\0\0\0\x20ftypisom", "a video"),
    ],
    ids=["pointer", "pickle", "old pickle", "web page", "gzip", "video"],
)
def test_all_readers_report_file_type(tmp_path, name, content, description):
    (tmp_path / name).write_bytes(content)
    for read_file in [*TEXT_READERS, *ARRAY_READERS, vgkern.load_checkpoint]:
        assert f"the file is {description}" in get_error_message(read_file, tmp_path / name)


def test_text_readers_reject_arrays_and_spreadsheets(tmp_path):
    np.save(tmp_path / "a.npy", np.array([{"video": "v"}]))
    torch.save([], tmp_path / "a.pt")
    with zipfile.ZipFile(tmp_path / "a.xlsx", "w") as file:
        file.writestr("[Content_Types].xml", "")
    for name, description in ("a.npy", "a NumPy .npy file"), ("a.pt", "a PyTorch file"), ("a.xlsx", "a spreadsheet"):
        for read_file in TEXT_READERS:
            assert re.search(
                f"the file is {description}.*; expected JSON, CSV or text",
                get_error_message(read_file, tmp_path / name),
            )


@pytest.mark.parametrize(
    "name, write_file, cause",
    [
        ("v.npy", lambda path: np.save(path, np.array([{}])), "pickled Python objects"),
        ("v.npz", lambda path: np.savez(path, v=np.array([{}])), "pickled Python objects"),
        ("v.pt", lambda path: torch.save({"v": np.eye(2)}, path), "save it again with tensors only"),
        ("v.npy", lambda path: path.write_text("0.1 0.2\n"), "the file is a text file"),
        ("v.npy", lambda path: path.touch(), "the file is empty"),
    ],
)
def test_non_numeric_feature_files_are_rejected(tmp_path, name, write_file, cause):
    write_file(tmp_path / name)
    for read_file in ARRAY_READERS:
        assert cause in get_error_message(read_file, tmp_path / name)
