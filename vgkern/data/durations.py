"""Reads video durations from a CSV file, such as Charades' metadata or a spreadsheet export."""

import csv
import re

from vgkern.data.files import FilePath, InputError, open_text, parse_positive_number, wrap_parse_errors

ID_COLUMNS = ("id", "video_id", "video id", "video", "vid")
DURATION_COLUMNS = ("length", "duration")
_THOUSANDS_PATTERNS = {decimal_mark: re.compile(rf"[1-9]\d{{0,2}}(\{decimal_mark}\d{{3}})+") for decimal_mark in ",."}


def read_duration_table(path: FilePath) -> list[tuple[str, float]]:
    """Return (video id, seconds) for each row after the header. The delimiter is a comma, a semicolon or a tab."""
    # Only two columns are used, so invalid UTF-8 in other columns is ignored.
    with open_text(path, errors="replace") as file:
        lines = file.readlines()
    for delimiter in ",;\t":
        if (cells := _read_id_and_duration_cells(path, lines, delimiter)) is not None:
            break
    else:
        first_line = lines[0].strip() if lines else ""
        raise InputError(
            f"{path}: expected a UTF-8 CSV header row with an id column and a length or duration column, "
            f"got the first line {first_line!r:.60}"
        )
    decimal_mark = _detect_decimal_mark([text for _, _, text in cells])
    durations = []
    for line_number, video_id, text in cells:
        with wrap_parse_errors(f"{path}, line {line_number}"):
            durations.append(
                (
                    video_id,
                    parse_positive_number(_normalize_decimal_mark(text, decimal_mark), f"the duration of {video_id!r}"),
                )
            )
    return durations


def _read_id_and_duration_cells(path: FilePath, lines: list[str], delimiter: str) -> list[tuple[int, str, str]] | None:
    """Return (line number, video id, duration text) per row, or None if `delimiter` gives no valid header."""
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    try:
        for header in rows:
            names = [name.strip().lower() for name in header]
            column_indices = [
                [names.index(name) for name in candidate_names if name in names]
                for candidate_names in (ID_COLUMNS, DURATION_COLUMNS)
            ]
            if all(column_indices):
                break
        else:
            return None
        cells = []
        for row in rows:
            if any(cell.strip() for cell in row[len(header) :]):
                raise InputError(f"{path}, line {rows.line_num}: got {len(row)} fields, expected {len(header)}")
            video_id, text = (row[indices[0]].strip() if indices[0] < len(row) else "" for indices in column_indices)
            if video_id and text and row != header:
                cells.append((rows.line_num, video_id, text))
        return cells
    except csv.Error as error:
        raise InputError(f"{path}, line {rows.line_num}: {error}") from error


def _detect_decimal_mark(texts: list[str]) -> str | None:
    """Return the decimal mark, "." or ",", or None if no value in `texts` determines it, as with "1,234"."""
    for text in texts:
        separators = re.findall("[,.]", text)
        if separators and not _THOUSANDS_PATTERNS[separators[-1]].fullmatch(text):
            return separators[-1]
    return None


def _normalize_decimal_mark(text: str, decimal_mark: str | None) -> str:
    if decimal_mark is None:
        if "," in text:
            raise ValueError(f"duration {text!r} has a decimal comma or a thousands separator; use a decimal point")
        return text
    thousands_separator = "," if decimal_mark == "." else "."
    integer_part, *fractional_parts = text.split(decimal_mark)
    if thousands_separator in integer_part and not _THOUSANDS_PATTERNS[thousands_separator].fullmatch(integer_part):
        raise ValueError(
            f"duration {text!r} has decimal mark {thousands_separator!r}, expected {decimal_mark!r} as in other rows"
        )
    return ".".join([integer_part.replace(thousands_separator, ""), *fractional_parts])
