"""Parses JSON and JSON Lines annotations according to the table in json_formats.py."""

import dataclasses
import re
import warnings
from collections.abc import Iterator
from typing import Any

from vgkern.data.files import format_names, parse_number, parse_positive_number, require_type, wrap_parse_errors
from vgkern.data.json_entries import JsonEntry, describe_fields, get_field, get_required_field, iterate_json_entries
from vgkern.data.json_formats import DURATIONS_ONLY_FORMAT, ENTRY_KEY, JSON_FORMATS, JsonFormat
from vgkern.data.records import Annotation, Window, make_annotation, parse_query_id, parse_video_id, parse_window

type Fields = dict[str, Any]

_ROW_FIELDS = ("video", "duration", "timestamp", "sentence")  # the items of an entry that is a list
_FRAME_FIELDS = ("fps", "num_frames")
_SPAN_LIKE_NAME = re.compile(
    r"start|begin|time|stamp|span|window|segment|moment|interval|(?<![a-z])(end|stop|from|to|gt|answer)s?(?![a-z])",
    re.IGNORECASE,
)


def parse_json_annotations(path: str, text: str) -> Iterator[Annotation]:
    """Yield the annotations in file order. If the file has no query ids, they are the indices in this order."""
    locations_by_query_id: dict[str, str] = {}
    file_has_query_ids, skipped_count = None, 0
    for entry_index, entry in enumerate(iterate_json_entries(path, text)):
        with wrap_parse_errors(f"{path}, {entry.location}"):
            for query_id, record in _parse_entry(entry, paragraph=entry_index if entry.key is None else 0):
                if record is None:
                    skipped_count += 1
                    continue
                if file_has_query_ids is None:
                    file_has_query_ids = query_id is not None
                elif file_has_query_ids != (query_id is not None):
                    raise ValueError(
                        f"expected a query id (qid) in all entries or in none, got {query_id!r} here and "
                        f"{'one' if file_has_query_ids else 'none'} in the first entry"
                    )
                query_id = len(locations_by_query_id) if query_id is None else query_id
                # Ids are compared as strings, as they are when predictions are matched to queries.
                if location := locations_by_query_id.get(str(query_id)):
                    raise ValueError(f"duplicate qid {query_id!r}, first used in {location}")
                locations_by_query_id[str(query_id)] = entry.location
                yield dataclasses.replace(record, query_id=query_id)
    if skipped_count:
        warnings.warn(f"{path}: skipped {skipped_count} queries that have no text", stacklevel=3)


def parse_json_durations(path: str, text: str) -> Iterator[tuple[str, float]]:
    """Yield (video id, seconds) for each video that has a duration. The file does not need to contain sentences."""
    for entry in iterate_json_entries(path, text):
        with wrap_parse_errors(f"{path}, {entry.location}"):
            if entry.key is not None and not isinstance(entry.value, dict):
                yield entry.key, parse_positive_number(entry.value, "duration")
                continue
            fields = _convert_to_fields(entry)
            json_format = _match_format(fields) or DURATIONS_ONLY_FORMAT
            for video in _iterate_nested_objects(fields, json_format.video_path):
                video_id = parse_video_id(get_required_field(video, json_format.video_id))
                if (duration := _parse_duration(video, json_format)) is not None:
                    yield video_id, duration


def _parse_entry(entry: JsonEntry, paragraph: int) -> Iterator[tuple[int | str | None, Annotation | None]]:
    """Yield (query id or None, annotation) for each sentence of `entry`, and (None, None) for a skipped query."""
    fields = _convert_to_fields(entry)
    if (json_format := _match_format(fields)) is None:
        raise ValueError(
            "expected a field 'sentences', 'query' or 'annotations', or another format listed in docs/training.md; "
            f"{describe_fields(entry.value)}"
        )
    for video in _iterate_nested_objects(fields, json_format.video_path):
        video_id = get_required_field(video, json_format.video_id)
        video_attributes = {
            "duration": _parse_duration(video, json_format),
            "subset": require_type(video["subset"], str, "subset") if "subset" in video else entry.split_name,
            "paragraph": paragraph if json_format.has_paragraphs else None,
        }
        for query in _iterate_nested_objects(video, json_format.query_path):
            if json_format.has_empty_queries and not get_field(query, json_format.sentence):
                yield None, None
                continue
            for sentence, span in _get_sentences_and_spans(query, json_format):
                windows = _parse_windows(span, video, json_format)
                query_id = _get_query_id(query, json_format)
                yield query_id, make_annotation(video_id, sentence, windows, **video_attributes)


def _convert_to_fields(entry: JsonEntry) -> Fields:
    if entry.key is not None:
        return require_type(entry.value, dict, "the entry") | {ENTRY_KEY: entry.key}
    if not isinstance(entry.value, list):
        return require_type(entry.value, dict, "the entry")
    if len(entry.value) < len(_ROW_FIELDS):
        raise ValueError(f"a row must be [video, duration, [start, end], sentence], got {entry.value!r:.60}")
    return dict(zip(_ROW_FIELDS, entry.value, strict=False))


def _match_format(fields: Fields) -> JsonFormat | None:
    for json_format in JSON_FORMATS:
        has_required_fields = all(not fields.keys().isdisjoint(names) for names in json_format.required_fields)
        if has_required_fields and get_field(fields, json_format.excluded_fields) is None:
            return json_format
    return None


def _iterate_nested_objects(fields: Fields, path: tuple[str, ...]) -> Iterator[Fields]:
    if not path:
        yield fields
        return
    for child in require_type(get_required_field(fields, path[:1]), list, path[0]):
        yield from _iterate_nested_objects(require_type(child, dict, f"each item of {path[0]}"), path[1:])


def _get_query_id(query: Fields, json_format: JsonFormat) -> int | str | None:
    if (value := get_field(query, json_format.query_id)) is not None:
        return parse_query_id(value)
    for name in json_format.query_id:
        if name in query:
            raise ValueError(f"{name!r} must be an integer or a string, got null")
    return None


def _get_sentences_and_spans(query: Fields, json_format: JsonFormat) -> list[tuple[Any, Any]]:
    """Return the unvalidated (sentence, span or None) pairs of a query object."""
    sentence = get_required_field(query, json_format.sentence)
    if query.keys().isdisjoint(json_format.span_bounds or json_format.span):
        _require_no_unknown_span_field(query, json_format)
    if json_format.span_bounds is None:
        span = get_field(query, json_format.span)
    elif get_field(query, json_format.span_bounds) is None:
        span = None
    else:
        span = [parse_number(query.get(name), name) for name in json_format.span_bounds]
    if not json_format.has_parallel_lists:
        return [(sentence, span)]
    sentences = require_type(sentence, list, json_format.sentence[0])
    spans = [None] * len(sentences) if span is None else require_type(span, list, "the span field")
    if len(spans) != len(sentences):
        raise ValueError(f"expected one span per sentence, got {len(spans)} spans and {len(sentences)} sentences")
    return list(zip(sentences, spans, strict=True))


def _require_no_unknown_span_field(query: Fields, json_format: JsonFormat) -> None:
    """Raise ValueError unless `query`, which has no span field, is unambiguously a test-set query."""
    known_names = {"id", *_FRAME_FIELDS, *json_format.duration, *json_format.query_id}
    unknown_fields = {name: value for name, value in query.items() if name not in known_names and value is not None}
    suspect_names = [
        name for name, value in unknown_fields.items() if _SPAN_LIKE_NAME.search(name) or _contains_number_pair(value)
    ]
    numeric_names = [name for name, value in unknown_fields.items() if _is_number(value)]
    if suspect_names or len(numeric_names) >= 2:
        raise ValueError(
            f"no span field of the {json_format.name} format "
            f"({format_names(json_format.span_bounds or json_format.span)}), but "
            f"{format_names(suspect_names or numeric_names)} may hold a span; rename the field, or remove it for a "
            f"test set; {describe_fields({name: query[name] for name in query if name != ENTRY_KEY})}"
        )


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _contains_number_pair(value: Any) -> bool:
    if isinstance(value, dict):
        return sum(map(_is_number, value.values())) >= 2 or any(map(_contains_number_pair, value.values()))
    if isinstance(value, list):
        return (len(value) == 2 and all(map(_is_number, value))) or any(map(_contains_number_pair, value))
    return False


def _parse_windows(span: Any, video: Fields, json_format: JsonFormat) -> list[Window]:
    """Convert [start, end], a list of such pairs, or None to windows in seconds."""
    if span is None or not require_type(span, list, "a span"):
        return []
    pairs = span if all(isinstance(item, list) for item in span) else [span]
    units_per_second = _get_units_per_second(video, json_format)
    return [parse_window(pair, units_per_second) for pair in pairs]


def _get_units_per_second(video: Fields, json_format: JsonFormat) -> float:
    if json_format.unit == "frames":
        return parse_positive_number(video["fps"], "fps")
    if json_format.unit == "generic" and (names := [name for name in _FRAME_FIELDS if video.get(name) is not None]):
        has_duration = get_field(video, json_format.duration) is not None
        if len(names) == len(_FRAME_FIELDS) or not has_duration:
            raise ValueError(
                f"the span's unit is ambiguous, because the entry has {format_names(names)} and "
                f"{'a' if has_duration else 'no'} duration; for seconds, remove {format_names(names)}; for frames, use "
                "the TACoS format: sentences, timestamps, fps and num_frames, without duration"
            )
    return 1.0


def _parse_duration(video: Fields, json_format: JsonFormat) -> float | None:
    if json_format.duration_bounds:
        start, end = (parse_number(video[name], name) for name in json_format.duration_bounds)
        return parse_positive_number(end - start, " - ".join(reversed(json_format.duration_bounds)))
    if (duration := get_field(video, json_format.duration)) is not None:
        return parse_positive_number(duration, "duration")
    if video.get("num_frames") is None:
        return None
    return parse_positive_number(video["num_frames"], "num_frames") / parse_positive_number(video["fps"], "fps")
