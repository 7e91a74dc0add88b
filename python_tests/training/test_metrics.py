"""The expected scores are computed by hand, or by a naive implementation of the definition."""

from fractions import Fraction

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from vgkern.data import Annotation
from vgkern.training.metrics import PredictedSpan, score_ranked_spans, score_spans


def make_query(*windows):
    return Annotation("v", "", *(windows[0] if windows else (None, None)), 100, other_windows=windows[1:])


@pytest.mark.parametrize("inclusive, expected_r1_at_half", [(False, 25), (True, 50)])
def test_r1_and_miou_match_expected_values(inclusive, expected_r1_at_half):
    """The IoUs are 1/2, 1/5, 0 and, with the second window, 4/5. The last query has no span."""
    queries = [
        make_query((0, 10)),
        make_query((0, 30)),
        make_query((0, 10)),
        make_query((0, 5), (50, 60)),
        make_query(),
    ]
    spans = torch.tensor([[0.0, 5], [20, 50], [10, 20], [52, 60], [0, 1]])
    assert score_spans(queries, spans, inclusive) == pytest.approx(
        {"R1@0.1": 75, "R1@0.3": 50, "R1@0.5": expected_r1_at_half, "R1@0.7": 25, "mIoU": 37.5}
    )


def test_r5_and_map_match_expected_values():
    """Query 1 has a miss, a hit, a duplicate and an IoU of 0.6. Query 2 has a hit at rank 6."""
    queries = [make_query((0, 10), (20, 30)), make_query((0, 10)), make_query((0, 10))]
    first_predictions = [
        PredictedSpan(50, 60, 0.9),
        PredictedSpan(0, 10, 0.8),
        PredictedSpan(0, 10, 0.7),
        PredictedSpan(20, 26, 0.6),
    ]
    scores = score_ranked_spans(
        queries,
        [first_predictions, [PredictedSpan(50, 60, 0.5)] * 5 + [PredictedSpan(0, 10, 0.1)], []],
        inclusive=False,
    )
    ap_up_to_06, ap_above_06 = 100 * (1 / 2 + 1 / 6) / 3, 100 * (1 / 4 + 1 / 6) / 3
    assert [scores[name] for name in ("R1@0.1", "R5@0.7", "mAP@0.5", "mAP@0.75", "mAP")] == pytest.approx(
        [0, 100 / 3, ap_up_to_06, ap_above_06, 0.3 * ap_up_to_06 + 0.7 * ap_above_06]
    )


def test_empty_predictions_score_zero():
    assert set(score_ranked_spans([make_query((0, 10))], [[]], inclusive=True).values()) == {0}


def compute_exact_average_precision(predictions, true_windows, threshold):
    unmatched_windows, precisions, hits = list(true_windows), [], []
    for rank, (start, end, _) in enumerate(sorted(predictions[:10], key=lambda span: -span[2]), 1):
        ious = [
            Fraction(max(0, min(end, true_end) - max(start, true_start)), max(end, true_end) - min(start, true_start))
            for true_start, true_end in unmatched_windows
        ]
        hits.append(max(ious, default=0) >= threshold)
        if hits[-1]:
            del unmatched_windows[max(range(len(unmatched_windows)), key=lambda index: (ious[index], index))]
        precisions.append(Fraction(sum(hits), rank))
    return sum(max(precisions[rank:]) for rank, hit in enumerate(hits) if hit) / len(true_windows)


WINDOWS = st.builds(lambda start, length: (start, start + length), st.integers(0, 4), st.integers(3, 8))
PREDICTED_SPANS = st.builds(lambda window, confidence: PredictedSpan(*window, confidence), WINDOWS, st.integers(0, 5))


@given(
    st.lists(
        st.tuples(st.lists(PREDICTED_SPANS, min_size=2, max_size=13), st.lists(WINDOWS, min_size=1, max_size=4)),
        min_size=1,
        max_size=4,
    )
)
def test_map_matches_exact_reference(cases):
    scores = score_ranked_spans(
        [make_query(*true_windows) for _, true_windows in cases],
        [predictions for predictions, _ in cases],
        inclusive=False,
    )
    average_precisions = [
        compute_exact_average_precision(*case, Fraction(step, 20)) for case in cases for step in range(10, 20)
    ]
    assert scores["mAP"] == pytest.approx(100 * sum(average_precisions) / len(average_precisions))
