"""The Annotation record, and parsers for the fields common to all formats."""

import dataclasses
import unicodedata
from typing import Any

from vgkern.data.files import parse_number, require_type

type Window = tuple[float, float]


@dataclasses.dataclass(frozen=True, slots=True)
class Annotation:
    """One sentence and its span in seconds, without clamping."""

    video_id: str
    sentence: str
    start: float | None  # start and end are None if the file gives no span, as in a test set
    end: float | None
    duration: float | None  # None if neither the file nor `durations` gives it
    query_id: int | str = 0  # the file's qid, or else the sentence's index in the file, from 0
    other_windows: tuple[Window, ...] = ()  # further ground-truth spans, as in QVHighlights
    subset: str | None = None
    paragraph: int | None = 0  # distinguishes descriptions of one video; None for a standalone sentence

    @property
    def windows(self) -> tuple[Window, ...]:
        """All ground-truth spans; empty if the file has none."""
        return () if self.start is None or self.end is None else ((self.start, self.end), *self.other_windows)


def make_annotation(video_id: Any, sentence: Any, windows: list[Window], **fields: Any) -> Annotation:
    """Validate a file's raw values and build an Annotation. `fields` are passed to its constructor."""
    start, end = windows[0] if windows else (None, None)
    sentence = unicodedata.normalize("NFC", require_type(sentence, str, "sentence").strip())
    return Annotation(parse_video_id(video_id), sentence, start, end, other_windows=tuple(windows[1:]), **fields)


def get_duration(record: Annotation) -> float:
    if record.duration is None:
        raise ValueError(f"video {record.video_id!r} has no duration; pass a CSV or JSON file as --durations")
    return record.duration


def parse_query_id(value: Any) -> int | str:
    if isinstance(value, float) and value.is_integer():  # pandas may write integer ids as floats
        return int(value)
    if isinstance(value, bool) or not isinstance(value, int | str):
        raise ValueError(f"qid must be an integer or a string, got {value!r:.60}")
    return value


def parse_video_id(value: Any) -> str:
    return unicodedata.normalize("NFC", require_type(value, str, "the video id").strip())


def parse_window(span: Any, units_per_second: float = 1.0) -> Window:
    if len(require_type(span, list, "a span")) != 2:
        raise ValueError(f"a span must be [start, end], got {span!r:.60}")
    return parse_number(span[0], "start") / units_per_second, parse_number(span[1], "end") / units_per_second
