"""Text file reading and value parsing, with errors that give the location and the cause."""

import contextlib
import io
import itertools
import json
import math
import os
from collections.abc import Collection, Iterator
from typing import Any, TextIO

from vgkern.data import file_types

type FilePath = str | os.PathLike[str]
_TEXT_ADVICE = "expected JSON, CSV or text in a format listed in docs/training.md"


class InputError(ValueError):
    """An invalid input file or setting. The commands print its one-line message without a traceback."""


@contextlib.contextmanager
def open_text(path: FilePath, errors: str = "strict") -> Iterator[TextIO]:
    """Open a UTF-8 file, converting I/O errors, decoding errors and known binary types to InputError."""
    try:
        with (
            open(path, "rb") as binary_file,
            io.TextIOWrapper(binary_file, encoding="utf-8-sig", errors=errors) as file,
        ):
            if file_types.detect_file_type(header := binary_file.peek(file_types.HEADER_BYTES)):
                raise InputError(f"{path}: {file_types.describe_unsupported_type(header, _TEXT_ADVICE)}")
            yield file
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: not UTF-8 text ({error.reason}); save it as UTF-8") from error
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error


def read_text(path: FilePath) -> str:
    with open_text(path) as file:
        return file.read()


def format_names(names: Collection[Any], max_count: int = 10) -> str:
    """Format the first `max_count` of `names` for an error message, followed by the number omitted."""
    formatted_names = ", ".join(map(repr, itertools.islice(names, max_count)))
    return formatted_names if len(names) <= max_count else f"{formatted_names} and {len(names) - max_count} more"


def enumerate_lines(text: str) -> Iterator[tuple[int, str]]:
    """Yield (line number, stripped line) for each non-blank line.

    str.splitlines is not used, because a sentence may contain Unicode line separators.
    """
    return ((line_number, line.strip()) for line_number, line in enumerate(text.split("\n"), 1) if line.strip())


@contextlib.contextmanager
def wrap_parse_errors(location: str) -> Iterator[None]:
    """Convert a parsing error to an InputError that starts with `location`, such as "train.json, line 3"."""
    try:
        yield
    except InputError:
        raise
    except KeyError as error:
        raise InputError(f"{location}: missing field {error}") from error
    except json.JSONDecodeError as error:
        line = f"line {error.lineno}, " if "\n" in error.doc else ""
        raise InputError(f"{location}: invalid JSON at {line}column {error.colno}: {error.msg}") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{location}: {error}") from error


def parse_number(value: Any, name: str) -> float:
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not math.isfinite(number):
        raise ValueError(f"{name} must be a finite number, got {value!r:.60}")
    return number


def parse_positive_number(value: Any, name: str) -> float:
    if (number := parse_number(value, name)) <= 0:
        raise ValueError(f"{name} must be positive, got {value!r}")
    return number


def require_type(value: Any, expected_type: type, name: str) -> Any:
    """Return `value`, or raise ValueError if it is not an `expected_type`: dict, list or str."""
    if not isinstance(value, expected_type):
        description = "an object" if expected_type is dict else "a list" if expected_type is list else "a string"
        raise ValueError(f"{name} must be {description}, got {value!r:.60}")
    return value
