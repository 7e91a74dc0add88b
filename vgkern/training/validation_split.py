"""Holds out validation videos, and measures the overlap between the training and validation splits."""

import hashlib
import math
from collections.abc import Sequence
from typing import NamedTuple

from vgkern.data.records import Annotation
from vgkern.data.video_ids import normalize_video_id

HELD_OUT_PERCENT = 10


class SplitOverlap(NamedTuple):
    """The size of the validation split, and how much of it is also in the training split."""

    sentences: int
    sentences_in_train: int  # same video and same text
    videos: int
    videos_in_train: int


def hold_out_videos(annotations: Sequence[Annotation]) -> tuple[list[Annotation], list[Annotation]]:
    """Split `annotations` into (train, val) by video.

    The choice depends only on the ids of the annotated videos, so runs with different seeds share a validation split.
    """
    video_ids = {normalize_video_id(record.video_id) for record in annotations if record.windows}
    if len(video_ids) < 2:
        raise ValueError(f"without --val, --train must have at least 2 videos with spans, got {len(video_ids)}")
    shuffled_ids = sorted(video_ids, key=lambda video_id: hashlib.sha256(video_id.encode()).digest())
    held_out_ids = set(shuffled_ids[: math.ceil(len(video_ids) * HELD_OUT_PERCENT / 100)])
    train_annotations: list[Annotation] = []
    val_annotations: list[Annotation] = []
    for record in annotations:
        (val_annotations if normalize_video_id(record.video_id) in held_out_ids else train_annotations).append(record)
    return train_annotations, val_annotations


def measure_overlap(train_annotations: Sequence[Annotation], val_annotations: Sequence[Annotation]) -> SplitOverlap:
    train_rows = {(normalize_video_id(record.video_id), record.sentence) for record in train_annotations}
    val_rows = [(normalize_video_id(record.video_id), record.sentence) for record in val_annotations]
    train_ids, val_ids = ({video_id for video_id, _ in rows} for rows in (train_rows, val_rows))
    return SplitOverlap(
        len(val_annotations), sum(row in train_rows for row in val_rows), len(val_ids), len(val_ids & train_ids)
    )
