"""Protects a run directory against concurrent trainers and against overwriting unrelated files."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path

import filelock

from vgkern.data.files import InputError, read_text
from vgkern.data.output_files import remove_temporary_files, require_replaceable, wrap_write_errors
from vgkern.training.checkpoints import BEST_FILE_NAME, LAST_FILE_NAME, Checkpoint, is_checkpoint_file, load_checkpoint
from vgkern.training.settings import SETTINGS_FILE_NAME

METRICS_FILE_NAME = "metrics.json"
_LOCK_FILE_NAME = ".train.lock"
_RUN_FILE_NAMES = (SETTINGS_FILE_NAME, METRICS_FILE_NAME, LAST_FILE_NAME, BEST_FILE_NAME)


class RunDirectory:
    """The --out directory of `vgkern train`. Nothing is written before `acquire_lock`."""

    def __init__(self, path: Path, resume: bool) -> None:
        self.path = path
        if path.exists() and not path.is_dir():
            raise InputError(f"--out={path} is a file, expected a directory")
        self._initial_file_states = self._get_file_states()
        if self._initial_file_states and not resume:
            raise InputError(f"--out={path} already contains a run; continue it with --resume, or use another --out")
        require_replaceable(path / BEST_FILE_NAME, is_checkpoint_file, "a checkpoint")
        require_replaceable(path / METRICS_FILE_NAME, _is_metrics_file, "a metrics file of `vgkern train`")

    def load_last_checkpoint(self) -> Checkpoint | None:
        """Return the checkpoint to resume from, or None if no epoch has finished."""
        if LAST_FILE_NAME in self._initial_file_states:
            return load_checkpoint(self.path)
        if BEST_FILE_NAME in self._initial_file_states:
            raise InputError(
                f"--out={self.path} has no {LAST_FILE_NAME}; to resume from {BEST_FILE_NAME}, copy it to that name"
            )
        return None

    @contextlib.contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Create the directory and lock it. Raise InputError if another trainer has used it since `__init__`."""
        lock = filelock.FileLock(self.path / _LOCK_FILE_NAME)
        with wrap_write_errors(self.path):
            self.path.resolve().mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire(blocking=False)
            except filelock.Timeout:
                raise InputError(f"--out={self.path} is in use by another `vgkern train`; use another --out") from None
        try:
            if self._get_file_states() != self._initial_file_states:
                raise InputError(
                    f"--out={self.path} was modified by another `vgkern train` during startup; use another --out"
                )
            for name in _RUN_FILE_NAMES:
                remove_temporary_files(self.path / name)
            yield
        finally:
            lock.release()

    def _get_file_states(self) -> dict[str, tuple[int, int]]:
        """Return (inode, modification time) for each existing run file."""
        stats = {name: (self.path / name).stat() for name in _RUN_FILE_NAMES if (self.path / name).exists()}
        return {name: (stat.st_ino, stat.st_mtime_ns) for name, stat in stats.items()}


def _is_metrics_file(path: Path) -> bool:
    report = json.loads(read_text(path))
    return isinstance(report, dict) and report.keys() >= {"mIoU", "history"}
