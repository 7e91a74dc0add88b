"""Parses the line-based annotation formats, Charades-STA and TALL, which have no paragraphs."""

import re
from collections.abc import Iterator

from vgkern.data.files import enumerate_lines, wrap_parse_errors
from vgkern.data.records import Annotation, make_annotation, parse_window

TALL_FPS = 29.4  # the frame rate of all TACoS videos, which the TALL files omit
_TALL_LINE = re.compile(r"(?P<video>\S+?)_(?P<start>\d+)_(?P<end>\d+)\s*:(?P<sentences>.*)")


def parse_text_annotations(path: str, text: str) -> Iterator[Annotation]:
    query_id = 0
    for line_number, line in enumerate_lines(text):
        with wrap_parse_errors(f"{path}, line {line_number}"):
            prefix, separator, sentence = line.partition("##")
            if tall_match := _TALL_LINE.fullmatch(line):
                video_id, window = tall_match["video"], parse_window([tall_match["start"], tall_match["end"]], TALL_FPS)
                sentences = list(filter(str.strip, tall_match["sentences"].split("#")))
            elif separator and len(fields := prefix.split()) == 3:
                video_id, window, sentences = fields[0], parse_window(fields[1:]), [sentence]
            else:
                raise ValueError(
                    f"expected JSON, 'video start end##sentence' or 'video_start_end:sentence', got {line!r:.60}"
                )
            for sentence in sentences:
                yield make_annotation(video_id, sentence, [window], duration=None, query_id=query_id, paragraph=None)
                query_id += 1
