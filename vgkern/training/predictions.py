"""Predictions files in Moment-DETR's format: JSON Lines of qid, query, vid and ranked pred_relevant_windows."""

import itertools
import json
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from vgkern.data.files import (
    FilePath,
    InputError,
    format_names,
    parse_number,
    read_text,
    require_type,
    wrap_parse_errors,
)
from vgkern.data.json_entries import QUERY_ID_FIELDS, describe_fields, get_required_field, iterate_json_entries
from vgkern.data.output_files import require_replaceable, wrap_write_errors, write_text
from vgkern.data.records import Annotation, get_duration, parse_query_id, parse_video_id
from vgkern.data.video_ids import normalize_video_id
from vgkern.training.metrics import PredictedSpan

MAX_NORMALIZED_END = 1.5  # center 1 plus half of width 1
_WINDOWS_FIELD = "pred_relevant_windows"
_MAX_LINE_BYTES = 2**20  # read from an existing file to identify its type


def write_predictions(path: Path, annotations: Sequence[Annotation], spans: Tensor) -> None:
    """Write one line per annotation. `spans` is (sentences, 2) in seconds; the models give no score, so it is 1."""
    require_replaceable_predictions(path)
    rows = (
        _get_query_fields(record) | {_WINDOWS_FIELD: [[*span, 1.0]]}
        for record, span in zip(annotations, spans.tolist(), strict=True)
    )
    write_text(path, "".join(json.dumps(row) + "\n" for row in rows))


def require_replaceable_predictions(path: Path) -> None:
    require_replaceable(path, _is_predictions_file, "a predictions file")


def reserve_predictions_path(
    directory: Path, stem: str, inputs: Mapping[str, Any], annotations: Sequence[Annotation]
) -> Path:
    """Return the first of STEM.predictions.jsonl, STEM-2.predictions.jsonl, ... not reserved for other `inputs`.

    A hidden file beside the predictions records their `inputs`. It is created exclusively, so concurrent commands
    never reserve the same path.
    """
    serialized_inputs = json.dumps(inputs) + "\n"
    for suffix_number in itertools.count(1):
        path = directory / f"{stem}{f'-{suffix_number}' if suffix_number > 1 else ''}.predictions.jsonl"
        inputs_path = path.with_name(f".{path.name}.inputs")
        with wrap_write_errors(path):
            if not inputs_path.exists() and path.exists() and not _has_same_queries(path, annotations):
                continue
            try:
                with inputs_path.open("x") as file:
                    file.write(serialized_inputs)
            except FileExistsError:
                if inputs_path.read_text() != serialized_inputs:
                    continue
        break
    return path


def read_predictions(path: FilePath, annotations: Sequence[Annotation]) -> list[list[PredictedSpan]]:
    """Return each annotation's predicted spans in file order. Each annotated query requires exactly one entry."""
    # Ids are compared as strings, since some tools write 7 where the annotations have "7".
    records = {str(record.query_id): record for record in annotations}
    predictions: dict[str, list[PredictedSpan]] = {}
    for entry in iterate_json_entries(str(path), read_text(path)):
        with wrap_parse_errors(f"{path}, {entry.location}"):
            fields = require_type(entry.value, dict, "a prediction")
            query_id = entry.key or str(parse_query_id(get_required_field(fields, QUERY_ID_FIELDS)))
            if query_id not in records:
                raise ValueError(f"qid {query_id} is not in the annotations, whose qids are {format_names(records, 3)}")
            if query_id in predictions:
                raise ValueError(f"duplicate prediction for qid {query_id}")
            video_id = records[query_id].video_id
            if normalize_video_id(parse_video_id(fields.get("vid", video_id))) != normalize_video_id(video_id):
                raise ValueError(f"qid {query_id} has vid {fields['vid']!r}, expected {video_id!r} as annotated")
            # Only keyed entries may use "timestamp": in a list of entries, that name denotes the ground truth.
            field_name = "timestamp" if entry.key and _WINDOWS_FIELD not in fields else _WINDOWS_FIELD
            if field_name not in fields:
                raise ValueError(f"expected a field {field_name!r}; {describe_fields(fields)}")
            predictions[query_id] = _parse_predicted_spans(fields[field_name], field_name)
    missing_ids = [query_id for query_id, record in records.items() if record.windows and query_id not in predictions]
    if missing_ids:
        raise InputError(
            f"{path}: no prediction for qid {missing_ids[0]} ({len(missing_ids)} of {len(records)} are missing); "
            f'to count a query as a miss, use "{_WINDOWS_FIELD}": []'
        )
    return [predictions.get(query_id, []) for query_id in records]


def is_likely_normalized(predictions: Sequence[Sequence[PredictedSpan]], annotations: Sequence[Annotation]) -> bool:
    """Return True if all predictions end near 1 or earlier, while most ground-truth spans end much later."""
    max_predicted_end = max((span.end for spans in predictions for span in spans), default=0)
    median_true_end = statistics.median(end for record in annotations for _, end in record.windows)
    return 0 < max_predicted_end <= MAX_NORMALIZED_END and median_true_end > 2 * MAX_NORMALIZED_END


def scale_to_seconds(
    predictions: Sequence[Sequence[PredictedSpan]], annotations: Sequence[Annotation]
) -> list[list[PredictedSpan]]:
    """Multiply normalized predictions by their videos' durations."""
    return [
        [span._replace(start=span.start * duration, end=span.end * duration) for span in spans]
        for spans, duration in zip(predictions, map(get_duration, annotations), strict=True)
    ]


def _get_query_fields(record: Annotation) -> dict[str, Any]:
    return {"qid": record.query_id, "query": record.sentence, "vid": record.video_id}


def _is_predictions_file(path: Path) -> bool:
    with path.open("rb") as file:
        first_row = json.loads(file.readline(_MAX_LINE_BYTES))
    return isinstance(first_row, dict) and _WINDOWS_FIELD in first_row


def _has_same_queries(path: Path, annotations: Sequence[Annotation]) -> bool:
    """Return True if `path` holds predictions for exactly the queries in `annotations`."""
    try:
        rows = [entry.value for entry in iterate_json_entries(str(path), read_text(path))]
    except InputError:
        return False
    return len(rows) == len(annotations) and all(
        isinstance(row, dict) and _WINDOWS_FIELD in row and _get_query_fields(record).items() <= row.items()
        for row, record in zip(rows, annotations, strict=True)
    )


def _parse_predicted_spans(windows: Any, field_name: str) -> list[PredictedSpan]:
    windows = [] if windows is None else require_type(windows, list, field_name)
    for window in windows:
        if not isinstance(window, list) or len(window) not in (2, 3) or len(window) != len(windows[0]):
            raise ValueError(
                f"the items of {field_name} must all be [start, end] or all be [start, end, score], got {window!r:.60}"
            )
    return [
        PredictedSpan(*(parse_number(value, f"each value in {field_name}") for value in window)) for window in windows
    ]
