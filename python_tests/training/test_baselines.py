import pytest
import torch

from python_tests.utils.datasets import PUBLIC_DATA_DIRECTORY, requires_public_data
from vgkern.data import Annotation, read_annotations
from vgkern.training import metrics
from vgkern.training.baselines import LocationPrior
from vgkern.training.evaluation import convert_to_seconds


def make_paragraph(video_id, duration, *spans, **fields):
    return [Annotation(video_id, "", *span, duration, **fields) for span in spans]


# Normalized, (0.6, 1) occurs three times and (0, 0.2) twice. The paragraphs are not in temporal order.
TRAIN_ANNOTATIONS = (
    make_paragraph("a", 10, (6, 10), (0, 2))
    + make_paragraph("b", 50, (30, 50), (0, 10))
    + make_paragraph("c", 5, (3, 5))
)


def test_constant_span_maximizes_mean_iou():
    """(0.6, 1) scores 3/5. The whole video scores 1.6/5, and (0, 0.2) scores 2/5."""
    spans = LocationPrior.fit(TRAIN_ANNOTATIONS).predict_constant_spans(TRAIN_ANNOTATIONS[:2])
    torch.testing.assert_close(spans, torch.tensor([[0.6, 1.0]] * 2))


def test_position_prior_uses_file_order():
    val_annotations = make_paragraph("x", 9, (0, 1), (8, 9)) + make_paragraph("y", 9, *[(0, 1)] * 4)
    val_annotations += make_paragraph("z", 9, (0, 1), (8, 9), paragraph=None)
    uniform_spans = [[0, 0.25], [0.25, 0.5], [0.5, 0.75], [0.75, 1]]  # training had no paragraph of 4 sentences
    expected = torch.tensor([[0.6, 1], [0, 0.2], *uniform_spans, [0.6, 1], [0.6, 1]])
    torch.testing.assert_close(
        LocationPrior.fit(TRAIN_ANNOTATIONS).predict_spans_by_position(val_annotations), expected
    )


@requires_public_data
def test_location_priors_match_activitynet_scores():
    prior = LocationPrior.fit(read_annotations(PUBLIC_DATA_DIRECTORY / "activitynet/train.json"))
    val_annotations = read_annotations(PUBLIC_DATA_DIRECTORY / "activitynet/val_2.json")
    mious = [
        metrics.score_spans(val_annotations, convert_to_seconds(predict_spans(val_annotations), val_annotations))[
            "mIoU"
        ]
        for predict_spans in (prior.predict_constant_spans, prior.predict_spans_by_position)
    ]
    assert mious == pytest.approx([34.6, 53.3], abs=0.3)
