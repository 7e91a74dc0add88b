"""Identifies a file's type from its first bytes, for error messages."""

import re
from pathlib import Path
from typing import NamedTuple

HEADER_BYTES = 512


class FileType(NamedTuple):
    """A file signature, and the type's description in error messages."""

    signature: bytes  # a regular expression that matches the start of the file
    name: str
    advice: str | None = None  # the remedy, if it is the same for every input flag


# torch's legacy format starts with a pickled magic number; its zip format starts with data.pkl.
TORCH = FileType(
    rb"\x80.(\x95.{8})?\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19|PK\x03\x04.{26}[^\0]*/data\.pkl",
    "a PyTorch file",
)
NPY = FileType(rb"\x93NUMPY", "a NumPy .npy file")
NPZ = FileType(rb"PK\x03\x04.{26}[^\0]*\.npy", "a NumPy .npz archive")
HDF5 = FileType(rb"\x89HDF", "an HDF5 file")
_DOWNLOAD_ADVICE = "download it again"
_FILE_TYPES = (
    TORCH,
    NPY,
    NPZ,
    HDF5,
    FileType(
        rb"(\xef\xbb\xbf)?version https://git-lfs",
        "a Git LFS pointer",
        "download the content with `git lfs pull`",
    ),
    FileType(
        rb"(\.\./)*(\.git)?/annex/objects/",
        "a git-annex pointer",
        "download the content with `git annex get`",
    ),
    FileType(rb"\s*(?i:<!doctype html|<html[ >])", "a web page", f"{_DOWNLOAD_ADVICE} from the raw file's URL"),
    FileType(rb'....\0\0\0\0\{"', "a safetensors file"),
    FileType(rb"\x80[\x02-\x05]|\([dl]p\d+\n", "a Python pickle, which can execute code and is never loaded"),
    FileType(rb"PK\x03\x04.{26}(\[Content_Types\]|_rels/|docProps/|xl/|mimetype)", "a spreadsheet or office document"),
    FileType(
        rb"PK\x03\x04|\x1f\x8b|BZh\d1AY|\xfd7zXZ|7z\xbc\xaf|Rar!\x1a|.{257}ustar[\0 ]",
        "an archive",
        "extract it first",
    ),
    FileType(
        rb"\0\0..ftyp|RIFF....AVI |\x1a\x45\xdf\xa3",
        "a video",
        "expected clip features extracted from it",
    ),
)


def detect_file_type(header: bytes) -> FileType | None:
    """Return the type whose signature matches `header`, or None for text and unknown types."""
    return next((file_type for file_type in _FILE_TYPES if re.match(file_type.signature, header, re.DOTALL)), None)


def read_header(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(HEADER_BYTES)


def describe_unsupported_type(header: bytes, advice: str) -> str:
    """Return the error message for an unsupported file that starts with `header`.

    `advice` states the expected type, and is used unless the detected type has its own advice.
    """
    if file_type := detect_file_type(header):
        return f"the file is {file_type.name}; {file_type.advice or advice}"
    if not header:
        return f"the file is empty; {_DOWNLOAD_ADVICE}, or write it again"
    is_text = re.search(rb"[\0-\x08]", header) is None
    return f"the file is {'a text file' if is_text else 'corrupt or of an unknown type'}; {advice}"
