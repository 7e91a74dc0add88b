"""The table of JSON annotation formats. To support another format, add a row to JSON_FORMATS."""

from dataclasses import dataclass
from typing import Literal

from vgkern.data.json_entries import QUERY_ID_FIELDS, VIDEO_ID_FIELDS, FieldNames

ENTRY_KEY = "<key>"  # a pseudo-field that holds the key under which an entry is stored
SENTENCE_FIELDS = ("query", "desc", "sentence")
DURATION_FIELDS = ("duration", "video_duration")
SPAN_FIELDS = ("relevant_windows", "timestamps", "ts", "timestamp", "segment")


@dataclass(frozen=True)
class JsonFormat:
    """Describes how to recognize an entry, and which fields hold its values.

    An entry contains video objects, and a video object contains query objects. With an empty path, the inner object is
    the outer one. The video id, duration and subset are read from the video object; the sentence, span and query id
    from the query object.
    """

    name: str
    required_fields: tuple[FieldNames, ...]  # a matching entry has one name of each group
    excluded_fields: FieldNames = ()  # a matching entry has a value for none of these
    video_path: tuple[str, ...] = ()  # nested list fields from the entry to its video objects
    query_path: tuple[str, ...] = ()  # nested list fields from a video object to its query objects
    video_id: FieldNames = (ENTRY_KEY, *VIDEO_ID_FIELDS)
    duration: FieldNames = DURATION_FIELDS  # in seconds; if missing, num_frames / fps
    duration_bounds: tuple[str, str] | None = None  # start and end fields, used instead of `duration`
    query_id: FieldNames = ()  # if missing, the sentence's index in the file
    sentence: FieldNames = SENTENCE_FIELDS
    span: FieldNames = SPAN_FIELDS  # [start, end], or a list of such pairs
    span_bounds: tuple[str, str] | None = None  # start and end fields, used instead of `span`
    # "generic" is seconds, under field names that other formats use for frames: frame metadata makes it ambiguous.
    unit: Literal["seconds", "frames", "generic"] = "seconds"
    has_parallel_lists: bool = False  # the sentence and span fields are lists with one item per query
    has_paragraphs: bool = False  # a video object's sentences form one paragraph
    has_empty_queries: bool = False  # query objects without text are unused form slots, and are skipped


# The first matching row applies.
JSON_FORMATS = (
    JsonFormat(
        "Ego4D for VSLNet",
        required_fields=(("sentences",), ("exact_times",)),
        sentence=("sentences",),
        span=("exact_times",),  # its timestamps are truncated feature indices
        has_parallel_lists=True,
        has_paragraphs=True,
    ),
    JsonFormat(
        "TACoS",
        required_fields=(("sentences",), ("fps",), ("num_frames",)),
        excluded_fields=DURATION_FIELDS,
        sentence=("sentences",),
        unit="frames",
        has_parallel_lists=True,
        has_paragraphs=True,
    ),
    JsonFormat(
        "ActivityNet",
        required_fields=(("sentences",),),
        sentence=("sentences",),
        unit="generic",
        has_parallel_lists=True,
        has_paragraphs=True,
    ),
    JsonFormat(
        "MAD",
        required_fields=(("movie",), ("movie_duration",)),
        video_id=("movie",),
        duration=("movie_duration",),
        query_id=(ENTRY_KEY,),
        span=("ext_timestamps",),
    ),
    JsonFormat(
        "Moment-DETR",
        required_fields=(SENTENCE_FIELDS, ("relevant_windows",)),
        video_id=VIDEO_ID_FIELDS,
        query_id=(*QUERY_ID_FIELDS, ENTRY_KEY),
    ),
    JsonFormat(
        "start and end times",
        required_fields=(SENTENCE_FIELDS, ("start_time",), ("end_time",)),
        excluded_fields=SPAN_FIELDS,
        video_id=VIDEO_ID_FIELDS,
        query_id=(*QUERY_ID_FIELDS, "id", ENTRY_KEY),
        span_bounds=("start_time", "end_time"),
    ),
    JsonFormat(
        "single queries",
        required_fields=(SENTENCE_FIELDS,),
        video_id=VIDEO_ID_FIELDS,
        query_id=(*QUERY_ID_FIELDS, ENTRY_KEY),
        unit="generic",
    ),
    JsonFormat(
        "TimeLens",
        required_fields=(("queries",),),
        sentence=("queries",),
        span=("spans",),
        has_parallel_lists=True,
        has_paragraphs=True,
    ),
    JsonFormat(
        "YouCook2 or SnAG",
        required_fields=(("annotations",),),
        query_path=("annotations",),
        span=("segment",),
        has_paragraphs=True,
    ),
    JsonFormat(
        "Ego4D NLQ",
        required_fields=(("video_uid",), ("clips",)),
        video_path=("clips",),
        query_path=("annotations", "language_queries"),
        video_id=("clip_uid",),
        duration_bounds=("video_start_sec", "video_end_sec"),
        span_bounds=("clip_start_sec", "clip_end_sec"),
        has_empty_queries=True,
    ),
)

# Entries of a durations file may have no sentences, and then match no row above.
DURATIONS_ONLY_FORMAT = JsonFormat("durations", required_fields=())
