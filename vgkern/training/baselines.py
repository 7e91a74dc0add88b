"""Blind baselines, which use neither the video nor the text."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from vgkern.data.paragraphs import group_by_paragraph
from vgkern.data.records import Annotation, get_duration
from vgkern.ops.spans.api import iou_1d

GRID_SIZE = 50  # candidate endpoints are multiples of 1 / GRID_SIZE
_SPANS_PER_CHUNK = 2048


class LocationPrior(NamedTuple):
    """The normalized spans with the highest mean IoU on the training set."""

    constant_span: list[float]
    spans_by_position: dict[tuple[int, int], list[float]]  # keyed by (k, K), for sentence k of K

    @classmethod
    def fit(cls, annotations: Sequence[Annotation]) -> "LocationPrior":
        spans = torch.tensor([[time / get_duration(record) for time in record.windows[0]] for record in annotations])
        indices_by_position: dict[tuple[int, int], list[int]] = {}
        for index, position in _enumerate_positions(annotations):
            indices_by_position.setdefault(position, []).append(index)
        return cls(
            _find_best_span(spans),
            {position: _find_best_span(spans[indices]) for position, indices in indices_by_position.items()},
        )

    def predict_constant_spans(self, annotations: Sequence[Annotation]) -> Tensor:
        return torch.tensor(self.constant_span).expand(len(annotations), 2)

    def predict_spans_by_position(self, annotations: Sequence[Annotation]) -> Tensor:
        """Predict a span from each sentence's position in its paragraph.

        If no training paragraph had K sentences, sentence k of K gets the k-th of K equal segments of the video.
        """
        positions = dict(_enumerate_positions(annotations))
        return torch.tensor(
            [
                self.spans_by_position.get((k, sentence_count), [k / sentence_count, (k + 1) / sentence_count])
                for _, (k, sentence_count) in sorted(positions.items())
            ]
        )


def _enumerate_positions(annotations: Sequence[Annotation]) -> Iterator[tuple[int, tuple[int, int]]]:
    """Yield (annotation index, (k, K)) for sentence k of each paragraph of K sentences."""
    for paragraph in group_by_paragraph(annotations):
        for k, index in enumerate(paragraph):
            yield index, (k, len(paragraph))


def _find_best_span(spans: Tensor) -> list[float]:
    candidates = torch.combinations(torch.linspace(0, 1, GRID_SIZE + 1))
    iou_sums = torch.stack([iou_1d(candidates[:, None], chunk).sum(1) for chunk in spans.split(_SPANS_PER_CHUNK)]).sum(
        0
    )
    return candidates[iou_sums.argmax()].tolist()
