import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import vgkern
from python_tests.utils.accuracy import assert_accurate, compute_outputs_and_grads


def make_tensor(backend_config, values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype, device=backend_config.device)


def compute_value_and_grads(function, a, b):
    return compute_outputs_and_grads(function, (a, b), torch.ones_like(function(a, b)))


def compute_naive_overlaps(a, b):
    """Return the IoU, GIoU and DIoU of ordered spans, from intersection, union and hull."""
    intersection = (torch.minimum(a[..., 1], b[..., 1]) - torch.maximum(a[..., 0], b[..., 0])).clamp(min=0)
    union = a[..., 1] - a[..., 0] + b[..., 1] - b[..., 0] - intersection
    hull = torch.maximum(a[..., 1], b[..., 1]) - torch.minimum(a[..., 0], b[..., 0])
    iou = intersection / union
    return iou, iou - (hull - union) / hull, iou - ((a.mean(-1) - b.mean(-1)) / hull) ** 2


@pytest.mark.all_cpu_builds
@pytest.mark.parametrize(
    "function, index", [(vgkern.iou_1d, 0), (vgkern.giou_1d, 1), (vgkern.diou_1d, 2)], ids=["iou", "giou", "diou"]
)
def test_ordered_spans_match_naive_formula(extension_backend, function, index):
    inputs = torch.rand(2, 1000, 2, device=extension_backend.device).sort().values.unbind()
    grad_output = torch.randn(1000, device=extension_backend.device)
    baseline, expected = (
        compute_outputs_and_grads(
            lambda a, b: compute_naive_overlaps(a, b)[index], [x.to(dtype) for x in inputs], grad_output
        )
        for dtype in (torch.float32, torch.float64)
    )
    assert_accurate(compute_outputs_and_grads(function, inputs, grad_output), baseline, expected, torch.float32)


@pytest.mark.all_cpu_builds
@pytest.mark.parametrize(
    "a, b, giou, grad_a, grad_b",
    [
        ([0.5, 0.5], [0.5, 0.5], 1, [0, 0], [0, 0]),
        ([1, 3], [1, 3], 1, [0, 0], [0, 0]),
        ([0, 1], [1, 2], 0, [0, 0.5], [-0.5, 0]),
        ([0, 1], [3, 4], -0.5, [-0.125, 0.25], [-0.25, 0.125]),
        ([0, 1], [0, 2], 0.5, [-0.125, 0.5], [-0.125, -0.25]),
        ([4, 0], [1, 3], -1, [0, 0], [0, 0]),
        ([3, 1], [0, 4], -0.5, [-0.25, 0.25], [-0.125, 0.125]),
        ([0, 0], [2, 2], -1, [-0.25, 0.25], [-0.25, 0.25]),
    ],
    ids=["point", "identical", "touching", "disjoint", "tied", "inverted around", "inverted inside", "two points"],
)
def test_giou_edge_cases(extension_backend, a, b, giou, grad_a, grad_b):
    a, b = make_tensor(extension_backend, a), make_tensor(extension_backend, b)
    torch.testing.assert_close(
        compute_value_and_grads(vgkern.giou_1d, a, b),
        [make_tensor(extension_backend, x) for x in (giou, grad_a, grad_b)],
    )
    assert vgkern.iou_1d(a, b) == max(giou, 0)
    assert vgkern.giou_loss_1d(a, b) == 1 - giou


@pytest.mark.all_cpu_builds
@pytest.mark.parametrize(
    "a, b, diou, grad_a, grad_b",
    [
        ([0.5, 0.5], [0.5, 0.5], 1, [0, 0], [0, 0]),
        ([1, 3], [1, 3], 1, [0, 0], [0, 0]),
        ([0, 1], [3, 4], -9 / 16, [-3 / 32, 3 / 16], [-3 / 16, 3 / 32]),
    ],
    ids=["point", "identical", "disjoint"],
)
def test_diou_edge_cases(extension_backend, a, b, diou, grad_a, grad_b):
    actual = compute_value_and_grads(
        vgkern.diou_1d, make_tensor(extension_backend, a), make_tensor(extension_backend, b)
    )
    torch.testing.assert_close(actual, [make_tensor(extension_backend, x) for x in (diou, grad_a, grad_b)])


def test_inverted_prediction_has_l1_gradient(extension_backend):
    _, grad, _ = compute_value_and_grads(
        vgkern.span_loss, make_tensor(extension_backend, [4, 0]), make_tensor(extension_backend, [1, 3])
    )
    assert grad.tolist() == [1, -1]


ENDPOINTS = st.floats(-1e6, 1e6, width=32, allow_subnormal=False)


@given(st.lists(st.tuples(ENDPOINTS, ENDPOINTS, ENDPOINTS, ENDPOINTS), min_size=1, max_size=40))
def test_bounds_and_symmetry(extension_backend, rows):
    a, b = make_tensor(extension_backend, rows).split(2, -1)
    giou = vgkern.giou_1d(a, b)
    assert (giou.abs() <= 1).all()
    assert (giou[a[:, 0] > a[:, 1]] <= 0).all()
    assert torch.equal(giou, vgkern.giou_1d(b, a))
    assert torch.equal(vgkern.iou_1d(a, b), giou.clamp(min=0))


@pytest.mark.all_cpu_builds
@pytest.mark.parametrize(
    "function", [vgkern.iou_1d, vgkern.giou_1d, vgkern.diou_1d, vgkern.giou_loss_1d, vgkern.span_loss]
)
@pytest.mark.parametrize("position", range(4))
@pytest.mark.parametrize("endpoints", [[0.1, 0.6, 0.3, 0.9], [0.5] * 4])
def test_nan_input_propagates(extension_backend, function, position, endpoints):
    row = make_tensor(extension_backend, [endpoints])
    row[0, position] = math.nan
    value, *grads = compute_value_and_grads(function, *row.split(2, -1))
    assert value.isnan().all()
    assert torch.cat(grads, -1)[0, position].isnan()


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_invalid_rows_are_ignored(extension_backend, reduction):
    pred, target = torch.rand(2, 50, 2, device=extension_backend.device)
    valid_mask = torch.rand(50, device=extension_backend.device) < 0.6
    pred[~valid_mask], target[~valid_mask] = math.nan, math.inf
    value, *grads = compute_value_and_grads(
        lambda a, b: vgkern.span_loss(a, b, valid=valid_mask, reduction=reduction), pred, target
    )
    expected = compute_value_and_grads(
        lambda a, b: vgkern.span_loss(a, b, reduction=reduction), pred[valid_mask], target[valid_mask]
    )
    torch.testing.assert_close(
        [value[valid_mask] if value.dim() else value, *(grad[valid_mask] for grad in grads)], expected
    )
    assert not any(tensor[~valid_mask].any() for tensor in (value, *grads) if tensor.dim())


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("row_count, has_valid_mask", [(0, False), (0, True), (3, True)])
def test_no_valid_rows_return_zero(extension_backend, reduction, row_count, has_valid_mask):
    inputs = torch.rand(2, row_count, 2, device=extension_backend.device)
    valid_mask = torch.zeros(row_count, dtype=torch.bool, device=extension_backend.device) if has_valid_mask else None
    actual = compute_value_and_grads(
        lambda a, b: vgkern.span_loss(a, b, valid=valid_mask, reduction=reduction), *inputs
    )
    assert actual[0].shape == ((row_count,) if reduction == "none" else ())
    assert not any(tensor.any() for tensor in actual)


@pytest.mark.parametrize("beta", [0.0, 0.2])
def test_span_loss_matches_naive_formula(extension_backend, beta):
    pred, target = torch.rand(2, 300, 2, device=extension_backend.device).sort().values
    l1 = torch.nn.functional.smooth_l1_loss(pred, target, beta=beta, reduction="none").sum(-1)
    options = {"l1_weight": 0.5, "beta": beta, "overlap_weight": 2.0}
    for iou_type, values in zip(["iou", "giou", "diou"], compute_naive_overlaps(pred, target), strict=True):
        expected = (0.5 * l1 + 2 * (1 - values)).mean()
        torch.testing.assert_close(vgkern.span_loss(pred, target, overlap=iou_type, **options), expected)
        center_width_spans = [torch.stack([x.mean(-1), x[:, 1] - x[:, 0]], -1) for x in (pred, target)]
        torch.testing.assert_close(
            vgkern.span_loss(*center_width_spans, fmt="center_width", overlap=iou_type, **options), expected
        )
        offsets = [torch.stack([0.5 - x[:, 0], x[:, 1] - 0.5], -1) for x in (pred, target)]
        torch.testing.assert_close(vgkern.span_loss(*offsets, fmt="offsets", overlap=iou_type, **options), expected)


@pytest.mark.parametrize("fmt", ["start_end", "center_width", "offsets"])
@pytest.mark.parametrize(
    "function",
    [
        vgkern.iou_1d,
        vgkern.giou_1d,
        vgkern.diou_1d,
        vgkern.pairwise_giou_1d,
        vgkern.giou_loss_1d,
        lambda a, b, fmt: vgkern.span_loss(a, b, fmt=fmt, beta=0.3, l1_weight=0.5, reduction="none"),
    ],
)
def test_gradcheck(extension_backend, function, fmt):
    inputs = [torch.rand(*shape, 2, dtype=torch.float64, device=extension_backend.device) for shape in ((2, 4), (1, 4))]
    assert torch.autograd.gradcheck(lambda a, b: function(a, b, fmt=fmt), [x.requires_grad_() for x in inputs])


def test_half_precision_is_computed_in_float32(extension_backend):
    # A two-second span late in a ten-minute video, whose length rounds to 0 in bfloat16.
    target = make_tensor(extension_backend, [[0.8990, 0.9020]])
    pred = make_tensor(extension_backend, [[0.8984375, 0.90234375]], torch.bfloat16).requires_grad_()
    with torch.autocast(extension_backend.device, torch.bfloat16):
        iou = vgkern.iou_1d(pred, target)
    iou.backward()
    assert (iou.dtype, pred.grad.dtype) == (torch.float32, torch.bfloat16)
    assert iou.item() == pytest.approx(0.003 / 0.00390625, rel=1e-4)
