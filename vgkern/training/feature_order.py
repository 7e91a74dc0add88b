"""Detects feature sets that are passed in a different order than in training.

Reordered sets have the same total dimension, so the model accepts them but predicts wrong spans.
"""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vgkern.data.files import FilePath, InputError

MAX_DISTANCE_RATIO = 0.25  # a reordering must match the training statistics at least 4 times as closely


class FeatureSetInfo(NamedTuple):
    """Identifies one feature set. Checkpoints store these fields."""

    path: str | None  # absolute; None if a checkpoint has no record of it
    key: str | None
    feature_dim: int
    statistics: list[float]  # each column's mean, then each column's standard deviation; empty if not recorded


class FeatureStatistics:
    """Accumulates the column means and standard deviations of concatenated feature sets."""

    def __init__(self, feature_dims: Sequence[int]) -> None:
        self.feature_dims, self.clip_count = feature_dims, 0
        self.sums = np.zeros((2, sum(feature_dims)))  # of the values, and of their squares

    def add_clips(self, clips: np.ndarray) -> None:
        if len(self.feature_dims) > 1:  # a single set has no order
            values = clips.astype(np.float64)
            self.sums += values.sum(0), np.square(values).sum(0)
            self.clip_count += len(clips)

    def describe_sets(self, sources: Sequence[tuple[FilePath, str | None]]) -> list[FeatureSetInfo]:
        """Return a FeatureSetInfo for each (path, key) in `sources`."""
        mean, mean_square = self.sums / max(self.clip_count, 1)
        moments = np.stack([mean, np.sqrt((mean_square - mean**2).clip(min=0))])
        moments_by_set = np.split(moments, np.cumsum(self.feature_dims)[:-1], axis=1)
        return [
            FeatureSetInfo(
                os.path.abspath(path),
                key,
                set_moments.shape[1],
                set_moments.ravel().tolist() if self.clip_count else [],
            )
            for (path, key), set_moments in zip(sources, moments_by_set, strict=True)
        ]


# Ways to identify a set, as (label of a passed set, label of a training set), the most reliable first.
# `predict` may be passed one video's file inside a training set's directory.
type _GetLabel = Callable[[FeatureSetInfo], object]
_LABEL_GETTERS: tuple[tuple[_GetLabel, _GetLabel], ...] = (
    (lambda info: info.feature_dim, lambda info: info.feature_dim),
    (lambda info: info.path, lambda info: info.path),
    (lambda info: os.path.dirname(info.path or ""), lambda info: info.path),
    (lambda info: Path(info.path or "").name, lambda info: Path(info.path or "").name),
    (lambda info: Path(info.path or "").parent.name, lambda info: Path(info.path or "").name),
    (lambda info: info.key, lambda info: info.key),
)


def require_training_order(actual_sets: Sequence[FeatureSetInfo], expected_sets: Sequence[FeatureSetInfo]) -> None:
    """Raise InputError if the `actual_sets` sets are a reordering of the `expected_sets` sets used in training."""
    if len(actual_sets) == len(expected_sets) > 1 and _is_reordered(actual_sets, expected_sets):
        raise InputError(
            f"--features is {_format_sets(actual_sets)}, expected the sets in the training order: "
            f"{_format_sets(expected_sets)}"
        )


def _is_reordered(actual_sets: Sequence[FeatureSetInfo], expected_sets: Sequence[FeatureSetInfo]) -> bool:
    for get_actual_label, get_expected_label in _LABEL_GETTERS:
        actual_labels = [str(get_actual_label(info)) for info in actual_sets]
        expected_labels = [str(get_expected_label(info)) for info in expected_sets]
        if sorted(actual_labels) == sorted(expected_labels):
            if actual_labels != expected_labels:
                return True
            # Keys default to the training keys, so equal keys are no evidence of the order.
            if len(set(actual_labels)) == len(actual_sets) and actual_labels != [str(info.key) for info in actual_sets]:
                return False
    distances = np.array(
        [[_compute_distance(actual_set, expected_set) for expected_set in expected_sets] for actual_set in actual_sets]
    )
    is_permutation = len(set(distances.argmin(1))) == len(actual_sets)
    return is_permutation and bool(distances.min(1).sum() < MAX_DISTANCE_RATIO * distances.trace() < np.inf)


def _compute_distance(actual_set: FeatureSetInfo, expected_set: FeatureSetInfo) -> float:
    if not actual_set.statistics or len(actual_set.statistics) != len(expected_set.statistics):
        return np.inf
    return float(np.square(np.subtract(actual_set.statistics, expected_set.statistics)).mean())


def _format_sets(feature_sets: Sequence[FeatureSetInfo]) -> str:
    return ", ".join(
        f"{info.path or 'a set'} ({f'key {info.key!r}, ' if info.key else ''}dimension {info.feature_dim})"
        for info in feature_sets
    )
