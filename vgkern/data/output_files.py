"""Output files that are replaced atomically, never replace another file type, and are named in write errors."""

import contextlib
import glob
import os
import secrets
import shutil
import stat
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from vgkern.data.files import InputError

_TEMPORARY_SUFFIX = ".partial"


def require_replaceable(path: Path, has_expected_type: Callable[[Path], bool], expected_type: str) -> None:
    """Raise InputError if writing `path` would destroy anything other than a file of the expected type.

    Args:
        path: the output path. A missing or empty file, a FIFO and a character device are always accepted.
        has_expected_type: tests an existing regular file. It may raise ValueError instead of returning False.
        expected_type: the type's name for the error message, such as "a predictions file".
    """
    if not path.exists() or _is_stream(path):
        return
    with contextlib.suppress(ValueError):
        if path.is_file() and (path.stat().st_size == 0 or has_expected_type(path)):
            return
    raise InputError(
        f"{path}: cannot overwrite the existing file: expected {expected_type}; move the file or use another path"
    )


@contextlib.contextmanager
def open_output(path: Path) -> Iterator[IO[bytes]]:
    """Open `path` for writing, creating its parent directories.

    A regular file is replaced atomically when the block exits. Symlinks, FIFOs and devices are written through.
    """
    with wrap_write_errors(path):
        if _is_stream(path):
            descriptor = _find_standard_descriptor(path)
            # Reopening a redirected standard stream would truncate it and lose its file offset.
            with open(path if descriptor is None else os.dup(descriptor), "wb") as stream:
                yield stream
            return
        target_path = path.resolve()
        target_path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path = target_path.with_name(f".{target_path.name}.{secrets.token_hex(4)}{_TEMPORARY_SUFFIX}")
        try:
            with temporary_path.open("xb") as file:
                if target_path.exists():
                    shutil.copymode(target_path, temporary_path)
                yield file
                file.flush()
                os.fsync(file.fileno())
            temporary_path.replace(target_path)
        finally:
            temporary_path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with open_output(path) as file:
        file.write(text.encode())


def remove_temporary_files(path: Path) -> None:
    """Delete temporary files left by killed writers of `path`. The caller must be the only live writer."""
    target_path = path.resolve()
    for temporary_path in target_path.parent.glob(f".{glob.escape(target_path.name)}.*{_TEMPORARY_SUFFIX}"):
        temporary_path.unlink()


def print_output(text: str) -> None:
    """Print and flush `text`, so that a write error is reported with the stream's name."""
    with wrap_write_errors("standard output"):
        try:
            print(text, flush=True)
        except OSError:
            with contextlib.suppress(OSError):  # otherwise the interpreter retries the write at exit
                sys.stdout.close()
            raise


@contextlib.contextmanager
def wrap_write_errors(path: Path | str) -> Iterator[None]:
    """Convert an OSError to an InputError that names `path`."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        # torch.save raises a RuntimeError while it handles the OSError of a failed write.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        raise InputError(f"{path}: write failed: {cause.strerror or cause}") from error


def _is_stream(path: Path) -> bool:
    if not path.exists():
        return False
    mode = path.stat().st_mode
    return stat.S_ISFIFO(mode) or stat.S_ISCHR(mode) or _find_standard_descriptor(path) is not None


def _find_standard_descriptor(path: Path) -> int | None:
    """Return 1 or 2 if `path` is the file that standard output or standard error writes to."""
    for descriptor in 1, 2:
        with contextlib.suppress(OSError):
            if os.path.samestat(path.stat(), os.fstat(descriptor)):
                return descriptor
    return None
