import math

import pytest
import torch

import vgkern
from python_tests.utils.layouts import make_noncontiguous
from python_tests.utils.moment_detr import match_with_scipy
from python_tests.utils.profiling import record_op_names

COSTS = {"cost_class": 4, "cost_span": 10, "cost_giou": 1}


def make_batch(target_counts, num_queries=10, device="cpu"):
    spans, logits = torch.rand(len(target_counts), num_queries, 2), torch.randn(len(target_counts), num_queries, 2)
    outputs = {
        "pred_spans": make_noncontiguous(spans, device).requires_grad_(),
        "pred_logits": make_noncontiguous(logits, device),
    }
    return outputs, {"span_labels": [{"spans": torch.rand(count, 2).to(device)} for count in target_counts]}


@pytest.mark.parametrize(
    "num_queries, target_counts",
    [(10, [1, 3, 0, 10, 2]), (3, [5, 2, 9, 3]), (40, [4, 1]), (4, [0, 0]), (0, [2]), (4, [])],
    ids=str,
)
def test_pairs_match_scipy(extension_backend, num_queries, target_counts):
    outputs, targets = make_batch(target_counts, num_queries, extension_backend.device)
    actual = vgkern.nn.HungarianMatcher(**COSTS)(outputs, targets)
    expected = [
        match_with_scipy(spans, logits, label["spans"], **COSTS)
        for spans, logits, label in zip(*outputs.values(), targets["span_labels"], strict=True)
    ]
    torch.testing.assert_close(actual, expected, check_device=False)
    assert all(indices.device.type == extension_backend.device for pair in actual for indices in pair)


@pytest.mark.parametrize("name", ["pred_spans", "pred_logits"])
def test_nan_prediction_is_matched(extension_backend, name):
    outputs, targets = make_batch([1], device=extension_backend.device)
    outputs[name].detach()[0, 7, 1] = math.nan
    assert vgkern.nn.HungarianMatcher(**COSTS)(outputs, targets)[0][0].tolist() == [7]


def test_matcher_state_is_three_weights_and_runs_one_op():
    matcher = torch.nn.Module()
    vars(matcher).update(COSTS)
    matcher.__class__ = vgkern.nn.HungarianMatcher
    inputs = make_batch([2, 3])
    with record_op_names() as op_names:
        actual = matcher(*inputs)
    assert op_names == ["pair_spans"]
    torch.testing.assert_close(actual, vgkern.nn.HungarianMatcher(**COSTS, span_loss_type="l1", max_v_l=75)(*inputs))


def test_invalid_argument_raises():
    matcher, (outputs, targets) = vgkern.nn.HungarianMatcher(), make_batch([2, 3])
    with pytest.raises(ValueError, match="span_loss_type must be one of 'l1', got 'ce'"):
        vgkern.nn.HungarianMatcher(span_loss_type="ce")
    with pytest.raises(ValueError, match=r"pred_logits must be \(batch, queries, 2\).*got \(2, 10, 3\)"):
        matcher(outputs | {"pred_logits": torch.zeros(2, 10, 3)}, targets)
    with pytest.raises(ValueError, match="span_labels must have one entry for each of 2 samples, got 1"):
        matcher(outputs, {"span_labels": targets["span_labels"][:1]})
    for shapes in [(2, 2), (2, 3)], [(2,), (2,)]:
        with pytest.raises(ValueError, match=r"span_labels must contain \(count, 2\) spans"):
            matcher(outputs, {"span_labels": [{"spans": torch.zeros(shape)} for shape in shapes]})
