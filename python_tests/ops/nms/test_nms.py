import math

import pytest
import torch

import vgkern
from python_tests.utils.layouts import make_noncontiguous
from python_tests.utils.op_cases import DEVICE
from python_tests.utils.threads import use_num_threads


def compute_iou(span, other_span):
    intersection = max(min(span[1], other_span[1]) - max(span[0], other_span[0]), 0)
    return intersection / (span[1] - span[0] + other_span[1] - other_span[0] - intersection)


def run_naive_nms(spans, scores, groups, update_score, max_spans=math.inf):
    """Return {index: score} of the kept spans. update_score(score, iou) returns None for a suppressed span."""
    spans, groups = spans.tolist(), [0] * len(spans) if groups is None else groups.tolist()
    remaining_scores, kept_scores = dict(enumerate(scores.tolist())), {}
    while remaining_scores and len(kept_scores) < max_spans:
        best_index = max(remaining_scores, key=remaining_scores.get)
        kept_scores[best_index] = remaining_scores.pop(best_index)
        for index in [index for index in remaining_scores if groups[index] == groups[best_index]]:
            remaining_scores[index] = update_score(
                remaining_scores[index], compute_iou(spans[index], spans[best_index])
            )
            if remaining_scores[index] is None:
                del remaining_scores[index]
    return kept_scores


def make_soft_update(sigma=0.5, min_score=0.001):
    def update_score(score, iou):
        score *= math.exp(-(iou**2) / sigma)
        return score if score >= min_score else None

    return update_score


def make_proposals(num_spans, device, has_groups, dtype=torch.float32):
    """Return spans, scores and groups with few distinct values, so that overlaps and scores often tie."""
    starts = torch.randint(16, (num_spans,))
    spans = torch.stack([starts, starts + torch.randint(1, 17, (num_spans,))], -1)
    scores, groups = torch.randint(1, 33, (num_spans,)) / 32, (torch.randint(3, (num_spans,)) - 1) * 2**40
    spans, scores, groups = (make_noncontiguous(x, device) for x in (spans.to(dtype), scores.to(dtype), groups))
    return spans, scores, groups if has_groups else None


parametrize_has_groups = pytest.mark.parametrize("has_groups", [False, True], ids=["ungrouped", "grouped"])


@pytest.mark.all_cpu_builds
@parametrize_has_groups
@pytest.mark.parametrize("num_spans, threshold", [(0, 0.5), (1, 0.5), (17, 1.0), (40, 0.5), (150, 0.25), (150, 0.0)])
def test_hard_nms_matches_naive_loop(extension_backend, has_groups, num_spans, threshold):
    spans, scores, groups = make_proposals(num_spans, extension_backend.device, has_groups)
    expected = run_naive_nms(spans, scores - 0.5, groups, lambda score, iou: None if iou > threshold else score)
    kept_indices = vgkern.nms_1d(spans, scores - 0.5, threshold, groups=groups)
    assert (kept_indices.tolist(), kept_indices.dtype, kept_indices.device) == (
        list(expected),
        torch.int64,
        spans.device,
    )


@pytest.mark.all_cpu_builds
@parametrize_has_groups
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    "num_spans, max_spans, options",
    [(0, None, {}), (33, None, {}), (9, 0, {}), (130, 12, {"sigma": 0.1, "min_score": 0.3})],
)
def test_soft_nms_matches_naive_loop(extension_backend, has_groups, dtype, num_spans, max_spans, options):
    spans, scores, groups = make_proposals(num_spans, extension_backend.device, has_groups, dtype)
    scores += torch.rand(num_spans).to(scores) / 32  # avoids ties that rounding could break
    expected = run_naive_nms(
        spans, scores, groups, make_soft_update(**options), math.inf if max_spans is None else max_spans
    )
    kept_indices, decayed_scores = vgkern.soft_nms_1d(
        spans, scores.requires_grad_(), max_spans=max_spans, groups=groups, **options
    )
    assert kept_indices.tolist() == list(expected)
    assert not decayed_scores.requires_grad
    torch.testing.assert_close(
        decayed_scores, scores.new_tensor([*expected.values()]), rtol=16 * torch.finfo(dtype).eps, atol=0
    )


@pytest.mark.parametrize("num_spans", [2944, 2945], ids=["shared memory", "global memory"])
def test_span_count_at_shared_memory_limit(extension_backend, num_spans):
    spans, scores, _ = make_proposals(num_spans, extension_backend.device, has_groups=False)
    scores[-1] = 2
    kept_indices, _ = vgkern.soft_nms_1d(spans, scores, max_spans=3)
    assert kept_indices.tolist() == list(run_naive_nms(spans, scores, None, make_soft_update(), max_spans=3))


@pytest.mark.parametrize(
    "group_sizes, max_spans",
    [([3000, 1, 2], 4), ([1] * 100 + [40] * 4, None), ([30] * 10, 25)],
    ids=["unbalanced", "many groups", "truncated"],
)
def test_groups_are_merged_by_descending_score(extension_backend, group_sizes, max_spans):
    spans, scores, _ = make_proposals(sum(group_sizes), extension_backend.device, has_groups=False)
    groups = (
        torch.repeat_interleave(torch.tensor(group_sizes))[torch.randperm(sum(group_sizes))].to(
            extension_backend.device
        )
        + 1
    )
    # With sigma=1e-6 any overlap suppresses a span, so the kept scores are exact and tie across groups.
    expected = run_naive_nms(spans, scores, groups, make_soft_update(sigma=1e-6), max_spans or math.inf)
    kept_indices, decayed_scores = vgkern.soft_nms_1d(spans, scores, sigma=1e-6, max_spans=max_spans, groups=groups)
    assert list(zip(kept_indices.tolist(), decayed_scores.tolist(), strict=True)) == list(expected.items())


def test_result_is_independent_of_thread_count():
    spans, scores, groups = make_proposals(3000, DEVICE, has_groups=True)
    actual = vgkern.soft_nms_1d(spans, scores, groups=groups)
    with use_num_threads(3):
        torch.testing.assert_close(actual, vgkern.soft_nms_1d(spans, scores, groups=groups), rtol=0, atol=0)


@pytest.mark.all_cpu_builds
def test_non_finite_spans_and_scores(extension_backend):
    spans = [[0, 1], [0, 1], [0, 1], [math.nan, 1], [5, 6], [-math.inf, math.inf], [8, 8], [8, 8], [1, 0]]
    scores = [math.nan, 0.5, math.inf, 0.9, -math.inf, 0.8, 0.7, 0.7, 0.6]
    spans, scores = (torch.tensor(values, device=extension_backend.device) for values in (spans, scores))
    assert vgkern.nms_1d(spans, scores, 0.5).tolist() == [2, 3, 5, 6, 8, 4]
    kept_indices, decayed_scores = vgkern.soft_nms_1d(spans, scores)
    assert kept_indices.tolist() == [2, 3, 5, 6, 8, 7, 1]
    assert decayed_scores.tolist() == pytest.approx([math.inf, 0.9, 0.8, 0.7, 0.6, 0.7 / math.e**2, 0.5 / math.e**2])
    assert vgkern.nms_1d(spans, scores * math.nan, 0.5).tolist() == []


def test_best_span_of_group_ignores_min_score(extension_backend):
    spans, groups = (
        torch.arange(6, device=extension_backend.device).view(3, 2),
        torch.tensor([0, 0, 1], dtype=torch.uint8),
    )
    scores = torch.tensor([0.25, 0.5, 0.125], dtype=torch.bfloat16, device=extension_backend.device)
    kept_indices, decayed_scores = vgkern.soft_nms_1d(
        spans, scores, min_score=0.75, groups=groups.to(extension_backend.device)
    )
    assert (kept_indices.tolist(), decayed_scores.tolist(), decayed_scores.dtype) == (
        [1, 2],
        [0.5, 0.125],
        torch.float32,
    )


def test_nms_under_torch_func_grad():
    spans, scores, _ = make_proposals(20, DEVICE, has_groups=False)
    grad = torch.func.grad(lambda scores: scores[vgkern.nms_1d(spans, scores, 0.5)].sum())(scores)
    assert grad.nonzero()[:, 0].tolist() == sorted(vgkern.nms_1d(spans, scores, 0.5).tolist())


@pytest.mark.parametrize(
    "overrides, error, message",
    [
        ({"spans": torch.zeros(1, 4, 2)}, ValueError, r"spans must be \(count, 2\), got \(1, 4, 2\)"),
        ({"scores": torch.zeros(3)}, ValueError, r"scores must be \(count,\) = \(4,\), got \(3,\)"),
        ({"scores": torch.zeros(4, device="meta")}, ValueError, "scores must be on cpu"),
        ({"groups": torch.zeros(4)}, TypeError, "groups must have an integer dtype, got torch.float32"),
        ({"groups": torch.zeros(4, 1).long()}, ValueError, r"groups must be \(count,\)"),
        ({"sigma": 0}, ValueError, "sigma must be above 0"),
        ({"min_score": -1}, ValueError, "min_score must be 0 or more"),
        ({"max_spans": -1}, ValueError, "max_spans must be 0 or more, or None, got -1"),
        ({"max_spans": 2.5}, TypeError, "max_spans must be an integer or None, got float"),
        ({"iou_threshold": 50}, ValueError, "iou_threshold must be from 0 to 1, got 50"),
    ],
)
def test_invalid_argument_raises(overrides, error, message):
    op = vgkern.nms_1d if "iou_threshold" in overrides else vgkern.soft_nms_1d
    with pytest.raises(error, match=message):
        op(**{"spans": torch.zeros(4, 2), "scores": torch.zeros(4)} | overrides)


def test_integer_inputs_beyond_float32_precision(extension_backend):
    spans = 2**40 + torch.tensor([[0, 10], [1, 10], [20, 30]], device=extension_backend.device)
    scores = 2**40 + torch.tensor([1, 2, 3], device=extension_backend.device)
    assert vgkern.nms_1d(spans, scores, 0.5).tolist() == [2, 1]
