"""Splits a JSON or JSON Lines file into entries, and reads fields that have several possible names."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from vgkern.data.files import enumerate_lines, format_names, require_type, wrap_parse_errors

type FieldNames = tuple[str, ...]  # alternative names of one field, in order of precedence

QUERY_ID_FIELDS = ("qid", "desc_id", "query_id")
VIDEO_ID_FIELDS = ("vid", "vid_name", "video_id", "video")


class JsonEntry(NamedTuple):
    """One line of a JSON Lines file, or one item of a JSON document."""

    location: str  # for error messages, such as "line 3"
    value: Any
    key: str | None = None  # the entry's key, if it is stored in an object
    split_name: str | None = None  # the enclosing key in {split name: {key: entry}}


def iterate_json_entries(path: str, text: str) -> Iterator[JsonEntry]:
    """Yield the entries of JSON Lines, a list, an object, {"database": object}, {"videos": list} or named splits."""
    lines = list(enumerate_lines(text))
    if lines and _is_json_lines(lines):
        for line_number, line in lines:
            with wrap_parse_errors(f"{path}, line {line_number}"):
                yield JsonEntry(f"line {line_number}", _parse_json(line))
        return
    with wrap_parse_errors(path):
        document = _parse_json(text)
        if not isinstance(document, list):
            require_type(document, dict, "the JSON document")
            if isinstance(document.get("database"), dict):
                document = document["database"]
            elif isinstance(document.get("videos"), list):
                document = document["videos"]
    if isinstance(document, list):
        yield from (JsonEntry(f"entry {entry_number}", value) for entry_number, value in enumerate(document, 1))
        return
    for key, value in document.items():
        if isinstance(value, dict) and all(isinstance(child, dict) for child in value.values()):
            yield from (JsonEntry(f"split {key!r}, key {name!r}", child, name, key) for name, child in value.items())
        else:
            yield JsonEntry(f"key {key!r}", value, key)


def get_field(fields: Mapping[str, Any], names: FieldNames) -> Any:
    """Return the first non-null value among `names`, or None."""
    return next((fields[name] for name in names if fields.get(name) is not None), None)


def get_required_field(fields: Mapping[str, Any], names: FieldNames) -> Any:
    """Return the first non-null value among `names`, or raise ValueError."""
    if (value := get_field(fields, names)) is None:
        raise ValueError(f"expected a non-null field {' or '.join(map(repr, names))}; {describe_fields(fields)}")
    return value


def describe_fields(fields: Mapping[str, Any]) -> str:
    return f"fields found: {format_names(fields, 30) or 'none'}"


def _is_json_lines(lines: list[tuple[int, str]]) -> bool:
    _, first_line = lines[0]
    try:
        first_value = json.loads(first_line)
    except (ValueError, RecursionError):
        # Either a multi-line JSON document, or JSON Lines with a corrupt first entry, which starts with its query id.
        return any(first_line.startswith(f'{{"{name}":') for name in QUERY_ID_FIELDS)
    if len(lines) > 1:
        return True
    # A single line is an entry if it has a video id or a query id.
    if isinstance(first_value, dict):
        has_video_id = isinstance(get_field(first_value, VIDEO_ID_FIELDS), str)
        return has_video_id or any(name in first_value for name in QUERY_ID_FIELDS)
    return isinstance(first_value, list) and bool(first_value) and isinstance(first_value[0], str)


def _parse_json(text: str) -> Any:
    return json.loads(text, object_pairs_hook=_reject_duplicate_keys)


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build a dict from `pairs`. By default, json keeps only the last of two entries for one video."""
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields:
            raise ValueError(f"key {key!r} appears twice in one object; expected unique keys")
        fields[key] = value
    return fields
