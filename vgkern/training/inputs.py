"""Reads and validates annotations and features, so that invalid input is reported before the first step."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from vgkern.data.annotations import list_subsets, read_annotations, require_durations, select_subset
from vgkern.data.features import FeatureStore, validate_clips
from vgkern.data.files import FilePath, InputError
from vgkern.data.json_formats import SPAN_FIELDS
from vgkern.data.records import Annotation
from vgkern.training.feature_order import FeatureSetInfo, FeatureStatistics

NO_SPANS_MESSAGE = f"no sentence has a span (in a field such as {', '.join(SPAN_FIELDS[:-1])} or {SPAN_FIELDS[-1]})"


class FeatureSummary(NamedTuple):
    """The result of validate_features."""

    feature_sets: list[FeatureSetInfo]  # one per --features path
    digest: str  # SHA-256 of the values as float32, so it is independent of the file format


def read_split(
    path: FilePath,
    durations: Sequence[FilePath],
    subset: str | None,
    *,
    default_subsets: Sequence[str] = (),
    requires_durations: bool = True,
) -> list[Annotation]:
    """Read one split, such as the "validation" subset of YouCook2's file.

    Subsets are never mixed: if the file has several and `subset` is None, this selects the first of `default_subsets`
    that exists, or raises InputError.
    """
    annotations = read_annotations(path, durations or None, subset=subset)
    if len(subsets := list_subsets(annotations)) > 1:
        annotations = select_subset(path, annotations, next(filter(subsets.__contains__, default_subsets), None))
    if requires_durations:
        require_durations(path, annotations)
    return annotations


def count_scorable_queries(annotations: Sequence[Annotation]) -> int:
    """Count the annotations that have a ground-truth span."""
    return sum(bool(record.windows) for record in annotations)


def validate_features(
    features: FeatureStore, annotations: Sequence[Annotation], clip_dim: int | None, quiet: bool
) -> FeatureSummary:
    """Read and validate every annotated video. `clip_dim` is the checkpoint's, or None to use the first video's."""
    video_ids = list(dict.fromkeys(record.video_id for record in annotations))
    for feature_set in features.feature_sets:
        feature_set.require_videos(video_ids)
    dim_source = f"video {video_ids[0]!r}" if clip_dim is None else "the checkpoint"
    feature_dims = [feature_set[video_ids[0]].shape[1] for feature_set in features.feature_sets]
    digest, statistics, max_clip_count = hashlib.sha256(), FeatureStatistics(feature_dims), 0
    with tqdm(video_ids, "validating features", leave=False, disable=quiet or None, unit="video") as progress_bar:
        for video_id in progress_bar:
            clips = features[video_id]
            validate_clips(clips, clip_dim or sum(feature_dims), f"{features.name}, video {video_id!r}", dim_source)
            digest.update(repr(clips.shape).encode())
            digest.update(np.ascontiguousarray(clips, np.float32).data)
            statistics.add_clips(clips)
            max_clip_count = max(max_clip_count, len(clips))
    if max_clip_count == 1 and len(video_ids) > 1:
        raise InputError(
            f"{features.name}: every video has 1 clip, expected a temporal axis; use (clips, feature_dim) features "
            "that are not pooled over time"
        )
    sources = [(feature_set.path, feature_set.key) for feature_set in features.feature_sets]
    return FeatureSummary(statistics.describe_sets(sources), digest.hexdigest())
