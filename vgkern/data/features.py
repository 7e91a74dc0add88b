"""Clip features, read one video at a time from multi-video files or from directories with one file per video."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from vgkern.data.arrays import DEFAULT_ARRAY_NAMES, convert_to_clips, open_arrays, select_array, wrap_load_errors
from vgkern.data.files import FilePath, InputError
from vgkern.data.video_ids import VideoIdIndex

MAX_CLIP_COUNT_DIFFERENCE = 2  # between feature sets, since extractors handle the end of a video differently
_FEATURE_FILE_SUFFIX = re.compile(r"\.(npy|npz|pth?(\.tar)?|pkl|pickle)$", re.IGNORECASE)

type FeaturePaths = FilePath | Sequence[FilePath]
type FeatureKeys = str | Sequence[str] | None


class FeatureSet:
    """One feature file or directory. Each process opens its own handle, so DataLoader workers can share the set."""

    def __init__(self, path: Path, key: str | None) -> None:
        self.path, self.key = path, key
        self._handle: Any = None
        self._handle_pid: int | None = None
        with wrap_load_errors(str(path)):
            self._entry_names = _list_files(path) if path.is_dir() else {str(name): name for name in self._open_file()}
        self._index = VideoIdIndex(self._entry_names)

    def __contains__(self, video_id: str) -> bool:
        return video_id in self._index

    def __getitem__(self, video_id: str) -> np.ndarray:
        with wrap_load_errors(f"{self.path}, video {video_id!r}"):
            name = self._entry_names[self._index.find_key(video_id)]
            entry = open_arrays(self.path / name) if self.path.is_dir() else self._open_file()[name]
            return convert_to_clips(select_array(entry, self.key))

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_handle": None, "_handle_pid": None}

    def require_videos(self, video_ids: Sequence[str]) -> None:
        """Raise InputError unless the set has a separate entry for each of `video_ids`."""
        if missing_ids := [video_id for video_id in video_ids if video_id not in self]:
            raise InputError(
                f"{self.path}: no features for video {missing_ids[0]!r} "
                f"({len(missing_ids)} of {len(video_ids)} videos are missing)"
            )
        with wrap_load_errors(str(self.path)):
            self._index.require_distinct_keys(video_ids)

    def _open_file(self) -> Mapping[Any, Any]:
        """Return this process's {video id: entry} handle to a multi-video file."""
        if self._handle_pid != os.getpid():
            contents = open_arrays(self.path, mmap=True)
            array_names = filter(None, (self.key, *DEFAULT_ARRAY_NAMES))
            if not isinstance(contents, Mapping) or any(name in contents for name in array_names):
                contents = select_array(contents, self.key)  # {"features": {video: clips}}, or a single-video file
            if not isinstance(contents, Mapping):
                raise ValueError("expected arrays keyed by video id, got one array; pass the directory of such files")
            self._handle, self._handle_pid = contents, os.getpid()
        return self._handle


class FeatureStore:
    """Maps a video id to its (clips, feature_dim) array. Several feature sets are concatenated along axis 1."""

    def __init__(self, feature_sets: Sequence[FeatureSet]) -> None:
        self.feature_sets = feature_sets
        self.name = " + ".join(str(feature_set.path) for feature_set in feature_sets)

    def __contains__(self, video_id: str) -> bool:
        return all(video_id in feature_set for feature_set in self.feature_sets)

    def __getitem__(self, video_id: str) -> np.ndarray:
        arrays = [feature_set[video_id] for feature_set in self.feature_sets]
        return concatenate_features(arrays, f"{self.name}, video {video_id!r}")


def open_features(paths: FeaturePaths, keys: FeatureKeys = None) -> FeatureStore:
    """Open the features of many videos.

    Args:
        paths: a file or directory, or several whose features are concatenated in this order.
        keys: the array to read if a video has several: one name, or one per path.
    """
    return FeatureStore([FeatureSet(path, key) for path, key in pair_paths_with_keys(paths, keys)])


def read_video_features(paths: FeaturePaths, keys: FeatureKeys = None) -> list[np.ndarray]:
    """Read single-video files, and return one (clips, feature_dim) array per file."""
    arrays = []
    for path, key in pair_paths_with_keys(paths, keys):
        with wrap_load_errors(str(path)):
            if path.is_dir():
                raise ValueError("expected one video's file, got a directory; select a video with --video")
            arrays.append(convert_to_clips(select_array(open_arrays(path), key)))
    return arrays


def concatenate_features(arrays: Sequence[np.ndarray], location: str) -> np.ndarray:
    """Truncate `arrays` to the smallest clip count and concatenate them along axis 1, as Moment-DETR does."""
    if len(arrays) == 1:
        return arrays[0]
    clip_counts = [len(array) for array in arrays]
    if max(clip_counts) - min(clip_counts) > MAX_CLIP_COUNT_DIFFERENCE:
        raise InputError(
            f"{location}: the feature sets have {' and '.join(map(str, clip_counts))} clips, expected a difference of "
            f"at most {MAX_CLIP_COUNT_DIFFERENCE}; resample them to the same number of clips per second"
        )
    return np.concatenate([array[: min(clip_counts)] for array in arrays], axis=1)


def validate_clips(clips: np.ndarray, expected_dim: int, location: str, dim_source: str) -> None:
    """Check the dimension and finiteness of `clips`. `dim_source` names the origin of `expected_dim`."""
    if clips.shape[1] != expected_dim:
        raise InputError(
            f"{location}: features have dimension {clips.shape[1]} (shape {clips.shape}), expected {expected_dim} as "
            f"in {dim_source}"
        )
    if not (is_finite := np.abs(clips) <= np.finfo(np.float32).max).all():
        raise InputError(f"{location}: NaN or infinity in clip {np.argmin(is_finite.all(1))}, expected finite values")


def pair_paths_with_keys(paths: FeaturePaths, keys: FeatureKeys) -> list[tuple[Path, str | None]]:
    paths = [paths] if isinstance(paths, str | os.PathLike) else paths
    key_list: list[str | None] = [keys] if isinstance(keys, str) else [*keys] if keys else [None]
    if len(key_list) not in (1, len(paths)):
        raise InputError(f"--feature-key has {len(key_list)} values, expected 1 or {len(paths)}, one per feature set")
    return [(Path(path), key) for path, key in zip(paths, key_list * len(paths), strict=False)]


def _list_files(directory: Path) -> dict[str, str]:
    """Return {video id: file name}. A pickle is listed only if it is a video's only file, to report why it fails."""
    file_names: dict[str, str] = {}
    pickle_names: dict[str, str] = {}
    for name in sorted(os.listdir(directory)):
        video_id = _FEATURE_FILE_SUFFIX.sub("", name)
        if name.lower().endswith((".pkl", ".pickle")):
            pickle_names[video_id] = name
        elif video_id != name and file_names.setdefault(video_id, name) != name:
            raise ValueError(f"expected one file for video {video_id!r}, got {file_names[video_id]} and {name}")
    return pickle_names | file_names
