"""Reads the annotation files of grounding datasets. The format is detected from the content."""

import dataclasses
import os
from collections.abc import Mapping, Sequence

from vgkern.data.durations import read_duration_table
from vgkern.data.files import FilePath, InputError, read_text, wrap_parse_errors
from vgkern.data.json_annotations import parse_json_annotations, parse_json_durations
from vgkern.data.records import Annotation, get_duration, parse_video_id
from vgkern.data.text_formats import parse_text_annotations
from vgkern.data.video_ids import VideoIdIndex

type Durations = FilePath | Sequence[FilePath] | Mapping[str, float]


def read_annotations(
    path: FilePath, durations: Durations | None = None, *, subset: str | None = None
) -> list[Annotation]:
    """Read every sentence of an annotation file, in file order.

    Args:
        path: a file in one of the formats listed in docs/training.md.
        durations: for formats without durations, such as Charades-STA: CSV or JSON files, or {video id: seconds}.
        subset: the subset to keep if the file has several, such as YouCook2's "validation".
    """
    text = read_text(path)
    parse_annotations = parse_json_annotations if text.lstrip().startswith(("{", "[")) else parse_text_annotations
    records = list(parse_annotations(str(path), text))
    if not records:
        raise InputError(f"{path}: contains no sentences, expected at least one")
    if subset is not None:
        records = select_subset(path, records, subset)
    return records if durations is None else _attach_durations(path, records, _read_durations(durations))


def list_subsets(records: Sequence[Annotation]) -> list[str]:
    return sorted({record.subset for record in records if record.subset})


def select_subset(path: FilePath, records: Sequence[Annotation], subset: str | None) -> list[Annotation]:
    """Return the records of `subset`. If it is None or unknown, raise an InputError that lists the file's subsets."""
    if subset_records := [record for record in records if subset and record.subset == subset]:
        return subset_records
    expected_subset = (
        f"one of {', '.join(subsets)}" if (subsets := list_subsets(records)) else "None, as the file has none"
    )
    raise InputError(f"{path}: the subset option must be {expected_subset}, got {subset!r}")


def require_durations(path: FilePath, records: Sequence[Annotation]) -> None:
    with wrap_parse_errors(str(path)):
        for record in records:
            get_duration(record)  # raises ValueError if the duration is missing


def _read_durations(durations: Durations) -> Mapping[str, float]:
    if isinstance(durations, Mapping):
        return durations
    durations_by_id: dict[str, float] = {}
    for path in [durations] if isinstance(durations, str | os.PathLike) else durations:
        is_json = os.fspath(path).lower().endswith((".json", ".jsonl"))
        with wrap_parse_errors(str(path)):
            rows = parse_json_durations(str(path), read_text(path)) if is_json else read_duration_table(path)
            for video_id, duration in rows:
                if (first_duration := durations_by_id.setdefault(parse_video_id(video_id), duration)) != duration:
                    raise ValueError(f"video {video_id!r} has two durations, {first_duration} and {duration}")
    return durations_by_id


def _attach_durations(path: FilePath, records: list[Annotation], durations: Mapping[str, float]) -> list[Annotation]:
    index = VideoIdIndex(durations)
    video_ids = list(dict.fromkeys(record.video_id for record in records if record.duration is None))
    if missing_ids := [video_id for video_id in video_ids if video_id not in index]:
        raise InputError(
            f"{path}: durations has no entry for video {missing_ids[0]!r} ({len(missing_ids)} videos are missing)"
        )
    with wrap_parse_errors(f"{path}, durations"):
        index.require_distinct_keys(video_ids)
        return [
            dataclasses.replace(record, duration=record.duration or float(durations[index.find_key(record.video_id)]))
            for record in records
        ]
