import io
import os
import pickle

import h5py
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from vgkern.data import InputError, open_features
from vgkern.data.sampling import resample_clips

VIDEO_IDS = ["-a.b_1.5", "v_c", "s1-d2.avi"]


def write_features(layout, directory, arrays):
    if layout.startswith("hdf5"):
        with h5py.File(directory / "f.h5", "w") as file:
            for name, array in arrays.items():
                options = {"compression": "gzip"} if "gzip" in layout else {}
                file.create_dataset(f"{name}/c3d_features" if "nested" in layout else name, data=array, **options)
        return directory / "f.h5"
    if layout == "one npz":
        np.savez(directory / "f.npz", **arrays)
        return directory / "f.npz"
    if layout in ("one pt", "one pth.tar"):
        path, tensors = directory / f"f.{layout[4:]}", {name: torch.from_numpy(array) for name, array in arrays.items()}
        torch.save(tensors, path)
        return path
    for name, array in arrays.items():
        if layout == "npy":
            np.save(directory / f"{name}.npy", array)
        elif layout in ("pt", "pth.tar"):
            torch.save(torch.from_numpy(array), directory / f"{name}.{layout}")
        else:
            np.savez(directory / f"{name}.npz", **{layout: array, "times": np.zeros(3)})
    return directory


@pytest.mark.parametrize(
    "layout",
    [
        "hdf5",
        "hdf5 nested",
        "hdf5 nested gzip",
        "one npz",
        "one pt",
        "one pth.tar",
        "npy",
        "pt",
        "pth.tar",
        "features",
        "feats",
    ],
)
def test_layout_is_read_with_any_dtype_and_id(tmp_path, layout):
    expected = [
        np.random.rand(clip_count, 6).astype(dtype)
        for clip_count, dtype in [(5, "float16"), (1, "float32"), (7, "float64")]
    ]
    stored_arrays = [expected[0][:, None, :, None], expected[1][None], expected[2]]
    store = open_features(write_features(layout, tmp_path, dict(zip(VIDEO_IDS, stored_arrays, strict=True))))
    for store_copy in store, pickle.loads(pickle.dumps(store)):
        for name, array in zip([*VIDEO_IDS, "v_-a.b_1.5", "c", "s1-d2"], expected * 2, strict=True):
            np.testing.assert_array_equal(store_copy[name], array)
    with pytest.raises(InputError, match=r"video 'other': expected one entry .* found none"):
        store["other"]


@pytest.mark.parametrize("layout", ["hdf5", "one npz", "one pt", "one pth.tar", "npy", "pt"])
def test_truncated_file_error_names_path(tmp_path, layout):
    path = write_features(layout, tmp_path, {"v": np.ones((500, 8))})
    (file,) = tmp_path.iterdir()
    os.truncate(file, file.stat().st_size // 2)
    with pytest.raises(InputError, match=str(path)):
        open_features(path)["v"]


def test_video_suffix_is_case_insensitive(tmp_path):
    store = open_features(write_features("npy", tmp_path, {"a.MP4": np.eye(2), "b": np.eye(3)}))
    assert [len(store[name]) for name in ("a", "a.mp4", "b.MOV")] == [2, 2, 3]


@pytest.mark.parametrize("layout", ["directory", "by video", "by key"])
def test_key_selects_array(tmp_path, layout):
    arrays = {"rgb": torch.ones(3, 2), "flow": torch.zeros(3, 4)}
    np.savez(tmp_path / "v.npz", **arrays)
    torch.save({"v": arrays}, tmp_path / "by video")
    torch.save({key: {"v": array} for key, array in arrays.items()}, tmp_path / "by key")
    path = tmp_path if layout == "directory" else tmp_path / layout
    assert open_features(path, "flow")["v"].tolist() == [[0] * 4] * 3
    assert open_features([path, path], ["rgb", "flow"])["v"].tolist() == [[1, 1, 0, 0, 0, 0]] * 3


@pytest.mark.parametrize("key", [None, "audio"])
def test_missing_key_error_lists_arrays(tmp_path, key):
    np.savez(tmp_path / "v.npz", rgb=np.eye(2), flow=np.eye(2))
    with pytest.raises(InputError, match=f"--feature-key must be one of 'rgb', 'flow', got {key!r}"):
        open_features(tmp_path, key)["v"]


def test_concatenation_limits_clip_count_difference(tmp_path):
    slowfast_path = write_features("hdf5", tmp_path, {"a": np.arange(3.0)[:, None], "b": np.ones((20, 1))})
    clip_path = write_features(
        "one npz", tmp_path, {"v_a": np.array([[5, 6], [7, 8]], np.float16), "b": np.ones((10, 2))}
    )
    store = open_features([slowfast_path, clip_path])
    assert store["a"].tolist() == [[0, 5, 6], [1, 7, 8]]
    with pytest.raises(InputError, match="video 'b': the feature sets have 20 and 10 clips"):
        store["b"]


class CodeExecutingPayload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("suffix", [".npy", ".pt"])
def test_loading_executes_no_code(tmp_path, suffix):
    payload = CodeExecutingPayload(str(tmp_path / "executed"))
    np.save(tmp_path / "v.npy", np.array([payload])) if suffix == ".npy" else torch.save(payload, tmp_path / "v.pt")
    with pytest.raises(InputError, match="video 'v'"):
        open_features(tmp_path)["v"]
    assert not (tmp_path / "executed").exists()


@pytest.mark.parametrize("clip_count", [1, 7, 52, 129, 1800])
def test_average_pooling_covers_all_clips(clip_count):
    pooling_weights = resample_clips(np.eye(clip_count), 128, "average")
    assert (pooling_weights.sum(0) > 0).all()
    torch.testing.assert_close(pooling_weights, torch.nn.functional.adaptive_avg_pool1d(torch.eye(clip_count), 128).T)


@given(st.integers(1, 2000), st.integers(1, 300), st.booleans())
def test_tsn_samples_one_clip_per_segment(clip_count, segment_count, is_random):
    indices = resample_clips(
        np.arange(clip_count)[:, None], segment_count, "tsn", np.random.default_rng(0) if is_random else None
    )[:, 0]
    edges = torch.arange(segment_count + 1) * clip_count / segment_count
    assert ((indices + 1 > edges[:-1]) & (indices < edges[1:])).all()
    assert is_random or ((indices + 0.5 - (edges[:-1] + edges[1:]) / 2).abs() <= 0.501).all()


def test_legacy_torch_format_loads_or_reports_cause(tmp_path):
    torch.save({"v": torch.eye(2)}, tmp_path / "features.pt", _use_new_zipfile_serialization=False)
    try:
        torch.load(io.BytesIO((tmp_path / "features.pt").read_bytes()), weights_only=True)
    except pickle.UnpicklingError:
        with pytest.raises(InputError, match=r"format from before torch 1\.6"):
            open_features(tmp_path / "features.pt")
    else:
        assert open_features(tmp_path / "features.pt")["v"].tolist() == [[1, 0], [0, 1]]


@pytest.mark.parametrize("locking", [None, True, False])
@pytest.mark.parametrize("mode", ["r", "a"])
def test_hdf5_file_opens_while_caller_has_it_open(tmp_path, mode, locking):
    path = write_features("hdf5", tmp_path, {"v": np.eye(2)})
    with h5py.File(path, mode, locking=locking):
        assert open_features(path)["v"].tolist() == [[1, 0], [0, 1]]


def test_caller_can_open_hdf5_file_after_open_features(tmp_path):
    store = open_features(path := write_features("hdf5", tmp_path, {"v": np.eye(2)}))
    with h5py.File(path) as file:
        np.testing.assert_array_equal(file["v"], store["v"])
