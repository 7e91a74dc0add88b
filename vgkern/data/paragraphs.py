"""Groups sentences into samples. A sample is a tuple of indices into a list of annotations.

Grouping and order depend only on the file. PRVG encodes each sentence's position in its paragraph, so using the
ground-truth spans here would leak the labels.
"""

import dataclasses
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from vgkern.data.records import Annotation, get_duration

type Sample = tuple[int, ...]


class ClampResult(NamedTuple):
    """The annotations that can be trained on, and the numbers of sentences that were clamped and dropped."""

    annotations: list[Annotation]
    clamped_count: int
    dropped_count: int


def clamp_to_videos(annotations: Sequence[Annotation]) -> ClampResult:
    """Clamp each training span to its video, and drop sentences whose span is then empty or missing."""
    clamped_records, clamped_count = [], 0
    for record in annotations:
        for window in record.windows[:1]:
            start, end = max(window[0], 0.0), min(window[1], get_duration(record))
            if start < end:
                clamped_count += (start, end) != window
                clamped_records.append(dataclasses.replace(record, start=start, end=end))
    return ClampResult(clamped_records, clamped_count, len(annotations) - len(clamped_records))


def group_by_paragraph(annotations: Sequence[Annotation]) -> list[Sample]:
    """Return one sample per paragraph, in file order. A sentence without a paragraph is a separate sample."""
    return _group_indices(
        index if record.paragraph is None else (record.video_id, record.paragraph)
        for index, record in enumerate(annotations)
    )


def group_by_video(annotations: Sequence[Annotation]) -> list[Sample]:
    """Return one sample per video, for a model that processes sentences independently."""
    return _group_indices(record.video_id for record in annotations)


def split_paragraphs(paragraphs: Sequence[Sample], max_sentences: int) -> list[Sample]:
    """Split `paragraphs` into consecutive chunks of at most `max_sentences` sentences."""
    return [
        paragraph[start_index : start_index + max_sentences]
        for paragraph in paragraphs
        for start_index in range(0, len(paragraph), max_sentences)
    ]


def sample_sentences(paragraphs: Sequence[Sample], max_sentences: int, rng: np.random.Generator) -> list[Sample]:
    """Return one epoch's training samples: 2 or more random sentences, in order, from each chunk.

    A single-sentence chunk is extended with the preceding sentence of its paragraph, if there is one.
    """
    if max_sentences == 1:
        return split_paragraphs(paragraphs, 1)
    samples = []
    for paragraph in paragraphs:
        for chunk in split_paragraphs([paragraph], max_sentences):
            if len(chunk) <= 2:
                samples.append(paragraph[-2:] if len(chunk) == 1 else chunk)
            else:
                sentence_count = rng.integers(2, len(chunk), endpoint=True)
                samples.append(tuple(chunk[index] for index in sorted(rng.permutation(len(chunk))[:sentence_count])))
    return samples


def shuffle_sentence_order(samples: Sequence[Sample], rng: np.random.Generator) -> list[Sample]:
    return [tuple(rng.permutation(sample).tolist()) for sample in samples]


def _group_indices(keys: Iterable[Hashable]) -> list[Sample]:
    groups: dict[Hashable, list[int]] = {}
    for index, key in enumerate(keys):
        groups.setdefault(key, []).append(index)
    return [tuple(group) for group in groups.values()]
