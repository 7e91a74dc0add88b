"""Opens array files without executing code from them, and selects the array that holds a video's clips."""

import contextlib
import pickle
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from vgkern.data import file_types
from vgkern.data.files import InputError, format_names

DEFAULT_ARRAY_NAMES = ("c3d_features", "features", "feats")  # in order of precedence, if a video has several arrays
_HDF5_SUFFIXES = (".h5", ".hdf5", ".mat")
_HDF5_LOCKING_MODES = (None, False, True, "best-effort")
_HDF5_METADATA_CACHE_BYTES = 2**20  # enough for the names of about 40,000 videos


@contextlib.contextmanager
def wrap_load_errors(location: str) -> Iterator[None]:
    """Convert any library exception to a one-line InputError that starts with `location`."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        cause = getattr(error, "strerror", None) or (str(error).splitlines() or [type(error).__name__])[0]
        if "allow_pickle" in cause:  # NumPy's message recommends loading the file unsafely
            cause = "expected numeric arrays, got pickled Python objects, which can execute code when loaded"
        raise InputError(f"{location}: {cause}") from None


def open_arrays(path: Path, mmap: bool = False) -> Any:
    """Return the array, or the mapping of arrays, in `path`. `mmap` memory-maps a PyTorch file's tensors."""
    header = file_types.read_header(path)
    file_type = file_types.detect_file_type(header)
    if file_type is file_types.TORCH:
        return load_tensors(path, mmap)
    if file_type in (file_types.NPY, file_types.NPZ):
        try:
            return np.load(path, allow_pickle=False)
        except zipfile.BadZipFile:
            raise ValueError("the NumPy .npz archive is truncated or corrupt") from None
    # An HDF5 file may have a custom header before its signature, as MATLAB's .mat files do.
    if file_type is file_types.HDF5 or (
        file_type is None and b"\0" in header and path.suffix.lower() in _HDF5_SUFFIXES
    ):
        return _open_hdf5(path)
    raise ValueError(file_types.describe_unsupported_type(header, "expected features as HDF5, .npy, .npz or .pt"))


def load_tensors(path: Path, mmap: bool = False) -> Any:
    """Load a torch.save file onto the CPU. It must contain only tensors and built-in types."""
    if file_types.detect_file_type(header := file_types.read_header(path)) is not file_types.TORCH:
        raise ValueError(file_types.describe_unsupported_type(header, "expected a file written by torch.save"))
    try:
        with warnings.catch_warnings(action="ignore"):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=mmap and zipfile.is_zipfile(path))
    except Exception as error:  # torch's message recommends loading the file unsafely
        if isinstance(error, pickle.UnpicklingError) and "not in the zipfile format" in str(error):
            raise ValueError(
                f"the file is in the format from before torch 1.6, which torch {torch.__version__} cannot load without "
                "executing code from it; load it with torch 2.11 and save it again with torch.save"
            ) from None
        if isinstance(error, pickle.UnpicklingError) and "truncated" not in str(error):
            raise ValueError(
                "the PyTorch file contains objects other than tensors, such as NumPy arrays or a whole model, and "
                "loading those can execute code; save it again with tensors only"
            ) from None
        raise ValueError("the PyTorch file is truncated or corrupt, or contains a program instead of tensors") from None


def select_array(entry: Any, key: str | None) -> Any:
    """Return `entry` if it is an array, or else its item `key` (by default, one of DEFAULT_ARRAY_NAMES)."""
    if not isinstance(entry, Mapping):
        return entry
    for name in DEFAULT_ARRAY_NAMES if key is None else (key,):
        if name in entry:
            return entry[name]
    if key is None and len(entry) == 1:
        return next(iter(entry.values()))
    raise ValueError(f"--feature-key must be one of {format_names(entry)}, got {key!r}")


def convert_to_clips(array: Any) -> np.ndarray:
    """Convert an array, a tensor or an HDF5 dataset to a numeric (clips, feature_dim) array."""
    if isinstance(array, Mapping):
        raise ValueError(f"features must be an array, got a group of {format_names(array)}")
    if isinstance(array, torch.Tensor):
        array = (array.float() if array.dtype == torch.bfloat16 else array).numpy(force=True)
    clips = np.asarray(array[()] if hasattr(array, "read_direct") else array)  # h5py reads faster when indexed
    shape = clips.shape
    if clips.ndim != 2:
        clips = np.atleast_2d(clips.squeeze())
    if clips.ndim != 2 or clips.size == 0 or not shape:
        raise ValueError(f"features must have shape (clips, feature_dim), got {shape}")
    if clips.dtype.kind not in "fiub":
        raise ValueError(f"features must have a numeric dtype, got {clips.dtype}")
    return clips


def _open_hdf5(path: Path) -> Any:
    try:
        import h5py
    except ImportError as error:
        raise ValueError("reading HDF5 requires h5py; install vgkern's `train` extra") from error
    # All handles to a file within one process must use the same locking mode, so h5py's default comes first. Disabled
    # locking also opens a file that another process has locked, or that is on a file system without locks.
    for locking in _HDF5_LOCKING_MODES:
        try:
            file = h5py.File(path, "r", locking=locking)
            break
        except OSError as error:
            if "lock" not in str(error) or locking == _HDF5_LOCKING_MODES[-1]:
                raise
    # By default, the metadata cache grows with every video that is read.
    cache_config = file.id.get_mdc_config()
    cache_config.set_initial_size = True
    cache_config.initial_size = cache_config.min_size = cache_config.max_size = _HDF5_METADATA_CACHE_BYTES
    file.id.set_mdc_config(cache_config)
    return file
