"""Report formatting shared by `vgkern eval` and `vgkern score`."""

from collections.abc import Sequence
from typing import Any

from vgkern.data.records import Annotation
from vgkern.training import metrics
from vgkern.training.inputs import NO_SPANS_MESSAGE, count_scorable_queries


def make_report(annotations: Sequence[Annotation], scores: metrics.Scores, inclusive: bool) -> dict[str, Any]:
    """Return the object that --json prints."""
    scorable_count = count_scorable_queries(annotations)
    return {
        **scores,
        "queries": scorable_count,
        "without_span": len(annotations) - scorable_count,
        "rule": metrics.describe_iou_comparison(inclusive),
    }


def describe_unscored_queries(path: str, annotations: Sequence[Annotation]) -> str:
    if scorable_count := count_scorable_queries(annotations):
        unscored_count = len(annotations) - scorable_count
        return f"{path}: {unscored_count} of {len(annotations)} queries have no span, and are not scored"
    return f"{path}: {NO_SPANS_MESSAGE}, so there is nothing to score"
