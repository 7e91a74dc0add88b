"""R@1 and mIoU and, for ranked predictions, R@5 and QVHighlights' mAP. All range from 0 to 100.

Sentences without a ground-truth span, as in a test set, are excluded.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from vgkern.data.records import Annotation
from vgkern.ops.spans.api import iou_1d

RECALL_THRESHOLDS = (0.1, 0.3, 0.5, 0.7)
MAP_THRESHOLDS = tuple(percent / 100 for percent in range(50, 100, 5))
MAP_MAX_SPANS = 10  # mAP uses each query's first 10 predicted windows

type Scores = dict[str, float]


class PredictedSpan(NamedTuple):
    """A predicted span and its ranking score."""

    start: float  # seconds
    end: float
    confidence: float = 0.0


def score_spans(annotations: Sequence[Annotation], spans: Tensor, inclusive: bool = False) -> Scores:
    """Score (sentences, 2) `spans` in seconds, each against the ground-truth window with the highest IoU."""
    return score_ranked_spans(annotations, [[PredictedSpan(*span)] for span in spans.tolist()], inclusive)


def score_ranked_spans(
    annotations: Sequence[Annotation], predictions: Sequence[Sequence[PredictedSpan]], inclusive: bool
) -> Scores:
    """Score `predictions`, which holds each sentence's spans in rank order. An empty list counts as a miss."""
    ranked_spans = [
        spans[:MAP_MAX_SPANS] for record, spans in zip(annotations, predictions, strict=True) if record.windows
    ]
    ground_truth = [record.windows for record in annotations if record.windows]
    ious = _compute_ious(ranked_spans, ground_truth)
    best_ious = ious.amax(2)
    per_query_scores = _compute_recalls(best_ious, 1, inclusive) | {"mIoU": best_ious[:, 0]}
    if any(len(spans) > 1 for spans in ranked_spans):
        average_precisions = _compute_average_precisions(
            _compute_ious([*map(sort_by_confidence, ranked_spans)], ground_truth),
            torch.tensor([*map(len, ground_truth)]),
        )
        per_query_scores |= _compute_recalls(best_ious, 5, inclusive) | {"mAP": average_precisions}
        per_query_scores |= {
            f"mAP@{threshold}": average_precisions[MAP_THRESHOLDS.index(threshold)] for threshold in (0.5, 0.75)
        }
    return {name: 100 * value.double().mean().item() for name, value in per_query_scores.items()}


def sort_by_confidence(spans: Sequence[PredictedSpan]) -> list[PredictedSpan]:
    return sorted(spans, key=lambda span: -span.confidence)


def describe_iou_comparison(inclusive: bool) -> str:
    return f"IoU {'at or above' if inclusive else 'above'} the threshold"


def format_table(rows: Mapping[str, Scores], inclusive: bool = False) -> str:
    label_width, names = max(map(len, rows)), next(iter(rows.values()))
    lines = [" " * label_width + "".join(f"{name:>9}" for name in names)]
    lines += [
        label.ljust(label_width) + "".join(f"{value:9.2f}" for value in scores.values())
        for label, scores in rows.items()
    ]
    comparison = describe_iou_comparison(inclusive)
    if "mAP" in names:
        lines.append(f"R1 and R5 count {comparison}. mAP always counts {describe_iou_comparison(inclusive=True)}.")
    else:
        lines.append(f"R1 counts {comparison}.")
    return "\n".join(lines)


def _compute_ious(
    ranked_spans: Sequence[Sequence[PredictedSpan]], ground_truth: Sequence[Sequence[tuple[float, float]]]
) -> Tensor:
    """Return IoUs of shape (sentences, predicted spans, ground-truth windows), padded with zeros."""
    pairs = [
        (sentence_index, rank, window_index, span.start, span.end, *window)
        for sentence_index, (spans, windows) in enumerate(zip(ranked_spans, ground_truth, strict=True))
        for rank, span in enumerate(spans)
        for window_index, window in enumerate(windows)
    ]
    indices, predicted_spans, true_spans = torch.tensor(pairs, dtype=torch.float64).view(-1, 7).split([3, 2, 2], 1)
    ious = torch.zeros(
        len(ground_truth), max(1, *map(len, ranked_spans)), max(map(len, ground_truth)), dtype=torch.float64
    )
    return ious.index_put(indices.long().unbind(1), iou_1d(predicted_spans, true_spans))


def _compute_recalls(ious: Tensor, top_k: int, inclusive: bool) -> dict[str, Tensor]:
    best_ious = ious[:, :top_k].amax(1)
    return {
        f"R{top_k}@{threshold}": best_ious >= threshold if inclusive else best_ious > threshold
        for threshold in RECALL_THRESHOLDS
    }


def _compute_average_precisions(ious: Tensor, window_counts: Tensor) -> Tensor:
    """Return the average precisions, of shape (thresholds, sentences).

    In rank order, each prediction is matched to the unmatched ground-truth window with the highest IoU, if that IoU
    reaches the threshold.
    """
    thresholds = torch.tensor(MAP_THRESHOLDS, dtype=torch.float64)[:, None]
    is_matched = torch.zeros(len(thresholds), ious.shape[0], ious.shape[2], dtype=torch.bool)
    hits = []
    for rank_ious in ious.flip(2).unbind(1):  # on a tie, QVHighlights' script takes the later window
        best_ious, window_index = rank_ious.where(~is_matched, 0).max(2)
        hits.append(best_ious >= thresholds)
        is_matched |= torch.zeros_like(is_matched).scatter(2, window_index[..., None], hits[-1][..., None])
    is_hit = torch.stack(hits, 2).double()
    precision = is_hit.cumsum(2) / torch.arange(1, is_hit.shape[2] + 1)
    interpolated_precision = precision.flip(2).cummax(2).values.flip(2)
    return (interpolated_precision * is_hit).sum(2) / window_counts
