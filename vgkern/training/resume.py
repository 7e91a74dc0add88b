"""Checks that a run resumes with its original settings and data. The data files may have moved."""

import dataclasses
import os
from pathlib import Path
from typing import Any

from vgkern.data.files import InputError
from vgkern.training.checkpoints import Checkpoint
from vgkern.training.run_files import RunData, RunFiles, read_run_data, read_vocabulary, resolve_file_settings
from vgkern.training.settings import SETTINGS_FILE_NAME, Settings, read_toml

_CHANGEABLE_SETTINGS = ("epochs", "compile")
_FLAGS_BY_INPUT = {
    "train": "--train, --train-subset, --durations and --val",
    "val": "--val, --val-subset and --durations",
    "features": "--features and --feature-key",
    "glove": "--glove and annotations",
}


def require_same_settings(run_directory: Path, settings: Settings, saved_settings: Settings) -> None:
    saved_values = saved_settings.to_flat_dict()
    for name, value in settings.to_flat_dict().items():
        if name not in _CHANGEABLE_SETTINGS and value != saved_values.get(name):
            raise InputError(
                f"cannot resume from {run_directory}: {name} is {value}, expected {saved_values.get(name)} as in the "
                "checkpoint"
            )


def require_same_data(
    run_directory: Path, run_files: RunFiles, run_data: RunData, saved_checkpoint: Checkpoint
) -> str | None:
    """Raise InputError if `run_data` differs from the checkpoint's. Return a warning if it cannot be fully verified."""

    def make_error(input_name: str, difference: str) -> InputError:
        path = run_data.features.name if input_name == "features" else getattr(run_files, input_name) or run_files.train
        return InputError(
            f"cannot resume from {run_directory}: --{input_name}={path} has {difference}. Pass the original "
            f"{_FLAGS_BY_INPUT[input_name]}, or start a new run with a different --out."
        )

    expected_digests = saved_checkpoint.provenance.digests or _compute_format_1_digests(run_directory, run_files)
    for input_name, expected_digest in expected_digests.items():
        if (actual_digest := run_data.provenance.digests[input_name]) != expected_digest:
            raise make_error(input_name, f"checksum {actual_digest[:8]}, expected {expected_digest[:8]}")
    if (clip_dim := sum(run_data.provenance.feature_dims)) != saved_checkpoint.grounding_model.clip_dim:
        raise make_error("features", f"dimension {clip_dim}, expected {saved_checkpoint.grounding_model.clip_dim}")
    # The checkpoint stores all vectors used in training, so the original GloVe file is optional.
    if run_files.glove != saved_checkpoint.provenance.glove or os.path.exists(run_files.glove):
        vocabulary, saved_vocabulary = read_vocabulary(run_files, run_data), saved_checkpoint.grounding_model.vocabulary
        if vocabulary.words != saved_vocabulary.words or not vocabulary.vectors.equal(saved_vocabulary.vectors):
            raise make_error("glove", "different words or vectors than the checkpoint")
        saved_vocabulary.missing_words = vocabulary.missing_words
    if saved_checkpoint.provenance.digests:
        return None
    return "warning: a format-1 checkpoint has no checksums, so edited or moved data files cannot be verified"


def _compute_format_1_digests(run_directory: Path, run_files: RunFiles) -> dict[str, str]:
    """Hash the files named in the run's settings.toml, since format 1 stores no checksums.

    If one of those files no longer exists, the corresponding path in `run_files` is assumed to be its new location.
    """
    if not (settings_path := run_directory / SETTINGS_FILE_NAME).exists():
        return {}
    original_values: dict[str, Any] = {"train_subset": None, "val_subset": None}
    for key, value in resolve_file_settings(read_toml(settings_path), run_directory).items():
        if key in original_values or all(map(os.path.exists, [value] if isinstance(value, str) else value)):
            original_values[key] = value
    original_files = dataclasses.replace(run_files, **original_values)
    return {} if original_files == run_files else read_run_data(original_files, quiet=True).provenance.digests
