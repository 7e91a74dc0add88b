"""The input files of a training run."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from vgkern.data.features import FeatureStore, open_features
from vgkern.data.files import InputError, require_type, wrap_parse_errors
from vgkern.data.records import Annotation
from vgkern.data.vocabulary import Vocabulary, read_glove
from vgkern.training.inputs import NO_SPANS_MESSAGE, count_scorable_queries, read_split, validate_features
from vgkern.training.provenance import Provenance, compute_annotation_digest
from vgkern.training.validation_split import hold_out_videos

_LIST_KEYS = ("features", "durations", "feature_key")
_NON_PATH_KEYS = ("train_subset", "val_subset", "feature_key")
_DEFAULT_SUBSETS = {"train": ("training", "train"), "val": ("validation", "val")}


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunFiles:
    """The input paths and selectors. Each field is a flag of `vgkern train` and a key of its TOML files."""

    train: str
    val: str | None = None  # None holds out videos of `train`
    features: Sequence[str]
    glove: str
    durations: Sequence[str] = ()
    feature_key: Sequence[str] = ()
    train_subset: str | None = None
    val_subset: str | None = None

    def to_flat_dict(self) -> dict[str, Any]:
        """Return the fields that are set, as they are written to settings.toml."""
        values = {name: value for name, value in dataclasses.asdict(self).items() if value}
        return values | ({"features": self.features[0]} if len(self.features) == 1 else {})


FILE_KEYS = [field.name for field in dataclasses.fields(RunFiles)]


class RunData(NamedTuple):
    """The validated contents of a run's input files."""

    train: list[Annotation]  # spans are not yet clamped
    val: list[Annotation]
    features: FeatureStore
    provenance: Provenance


def resolve_file_settings(values: dict[str, Any], base_directory: Path) -> dict[str, Any]:
    """Return the entries of `values` that are fields of RunFiles.

    Paths are relative to `base_directory`. They are made absolute, so that a run can resume from any working directory.
    """

    def resolve_value(key: str, value: Any) -> str:
        text = require_type(value, str, key)
        return text if key in _NON_PATH_KEYS else os.path.abspath(base_directory / os.path.expanduser(text))

    return {
        key: [resolve_value(key, item) for item in (value if isinstance(value, list) else [value])]
        if key in _LIST_KEYS
        else resolve_value(key, value)
        for key, value in values.items()
        if key in FILE_KEYS
    }


def read_run_data(run_files: RunFiles, quiet: bool) -> RunData:
    train_annotations = _read_labeled_split("train", run_files.train, run_files.train_subset, run_files.durations)
    if run_files.val is not None:
        val_annotations = _read_labeled_split("val", run_files.val, run_files.val_subset, run_files.durations)
    elif run_files.val_subset is not None:
        raise InputError(f"--val-subset={run_files.val_subset!r} requires --val")
    else:
        with wrap_parse_errors(run_files.train):
            train_annotations, val_annotations = hold_out_videos(train_annotations)
    features = open_features(run_files.features, run_files.feature_key)
    summary = validate_features(features, train_annotations + val_annotations, None, quiet)
    digests = {
        "train": compute_annotation_digest(train_annotations),
        "val": compute_annotation_digest(val_annotations),
        "features": summary.digest,
    }
    return RunData(
        train_annotations,
        val_annotations,
        features,
        Provenance(run_files.glove, [*run_files.feature_key], summary.feature_sets, digests),
    )


def read_vocabulary(run_files: RunFiles, run_data: RunData) -> Vocabulary:
    return read_glove(run_files.glove, (record.sentence for record in run_data.train + run_data.val))


def _read_labeled_split(split_name: str, path: str, subset: str | None, durations: Sequence[str]) -> list[Annotation]:
    annotations = read_split(path, durations, subset, default_subsets=_DEFAULT_SUBSETS[split_name])
    if not count_scorable_queries(annotations):
        raise InputError(f"{path}: {NO_SPANS_MESSAGE}, but --{split_name} requires spans")
    return annotations
