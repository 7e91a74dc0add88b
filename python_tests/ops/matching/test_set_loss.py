import functools
import math

import pytest
import torch

import vgkern
from python_tests.utils.accuracy import assert_accurate, compute_outputs_and_grads
from python_tests.utils.layouts import make_noncontiguous
from python_tests.utils.moment_detr import compute_scipy_losses
from python_tests.utils.op_cases import DEVICE
from python_tests.utils.profiling import record_op_names
from python_tests.utils.threads import use_num_threads


def make_inputs(device, num_layers=2, batch_size=3, num_queries=5, max_targets=3, dtype=torch.float32):
    """Return ([spans, logits, targets], valid). The spans are ordered in every format, and valid[0] is all True."""
    spans, targets = (
        torch.rand(*shape, 2).sort().values
        for shape in ((num_layers, batch_size, num_queries), (batch_size, max_targets))
    )
    valid = torch.rand(batch_size, max_targets) < 0.5
    valid[:1] = True
    float_inputs = spans, 3 * torch.randn(num_layers, batch_size, num_queries, 2), targets
    return [make_noncontiguous(tensor.to(dtype), device) for tensor in float_inputs], make_noncontiguous(valid, device)


def compute_losses_and_grads(inputs, valid, loss=vgkern.set_loss, **options):
    grad_outputs = torch.linspace(-1, 2, 3 * len(inputs[0]), device=valid.device).view(-1, 3).T
    return compute_outputs_and_grads(functools.partial(loss, valid=valid, **options), inputs, grad_outputs)


@pytest.mark.all_cpu_builds
@pytest.mark.parametrize(
    "sizes, options",
    [
        ({"num_queries": 10, "max_targets": 4}, {}),
        ({"num_queries": 3, "max_targets": 7}, {"fmt": "offsets", "eos_coef": 0.7}),
        ({"num_layers": 1, "num_queries": 37}, {"fmt": "start_end", "cost_span": 1, "cost_giou": 5, "cost_class": 0.5}),
        ({"num_layers": 1, "batch_size": 35, "num_queries": 2, "max_targets": 1}, {}),
    ],
    ids=["default", "more targets than queries", "two warps of queries", "two warps of samples"],
)
def test_losses_and_gradients_match_scipy(extension_backend, sizes, options):
    inputs, valid = make_inputs(extension_backend.device, **sizes)
    baseline, expected = (
        compute_losses_and_grads([x.to(dtype) for x in inputs], valid, compute_scipy_losses, **options)
        for dtype in (torch.float32, torch.float64)
    )
    assert_accurate(compute_losses_and_grads(inputs, valid, **options), baseline, expected, torch.float32)


@pytest.mark.all_cpu_builds
def test_float64_matches_scipy(extension_backend):
    inputs, valid = make_inputs(extension_backend.device, dtype=torch.float64)
    expected = compute_losses_and_grads(inputs, valid, compute_scipy_losses)
    torch.testing.assert_close(compute_losses_and_grads(inputs, valid), expected, rtol=1e-12, atol=1e-14)


def test_padded_targets_are_ignored(extension_backend):
    (spans, logits, targets), valid = make_inputs(extension_backend.device)
    actual = compute_losses_and_grads([spans, logits, targets.where(valid[..., None], math.nan)], valid)
    torch.testing.assert_close(actual, compute_losses_and_grads([spans, logits, targets], valid), rtol=0, atol=0)


@pytest.mark.parametrize(
    "sizes", [{}, {"max_targets": 0}, {"num_queries": 0}, {"batch_size": 0}, {"num_layers": 0}], ids=str
)
def test_no_pairs_gives_only_background_loss(extension_backend, sizes):
    inputs, valid = make_inputs(extension_backend.device, **sizes)
    span_loss, giou_loss, label_loss, grad_spans, _, grad_targets = compute_losses_and_grads(inputs, valid & False)
    assert not any(tensor.any() for tensor in (span_loss, giou_loss, grad_spans, grad_targets))
    torch.testing.assert_close(label_loss, (-0.1 * inputs[1].log_softmax(-1)[..., 1].mean((1, 2))).nan_to_num())


@pytest.mark.parametrize("input_index, value, loss", [(0, math.nan, 0), (1, math.nan, 2), (1, math.inf, 2)])
def test_nan_prediction_affects_only_its_layer(extension_backend, input_index, value, loss):
    inputs, valid = make_inputs(extension_backend.device)
    inputs[input_index][1, 0, 4, 1] = value
    actual = compute_losses_and_grads(inputs, valid)
    assert actual[loss][1].isnan()
    assert actual[3 + input_index][1, 0, 4].isnan().any()
    assert all(tensor[0].isfinite().all() for tensor in actual[:5])


def test_large_logits_give_finite_loss(extension_backend):
    (spans, logits, targets), valid = make_inputs(extension_backend.device)
    inputs = [spans, logits.sign() * 500, targets]
    torch.testing.assert_close(
        compute_losses_and_grads(inputs, valid), compute_losses_and_grads(inputs, valid, compute_scipy_losses)
    )


@pytest.mark.parametrize("loss_index", range(3))
def test_backward_of_single_loss(extension_backend, loss_index):
    inputs, valid = make_inputs(extension_backend.device)
    leaves = [x.requires_grad_() for x in inputs[:2]]
    actual, expected = (
        torch.autograd.grad(loss(*inputs, valid)[loss_index].sum(), leaves, materialize_grads=True)
        for loss in (vgkern.set_loss, compute_scipy_losses)
    )
    torch.testing.assert_close(actual, expected)


def test_result_is_independent_of_thread_count():
    inputs, valid = make_inputs(DEVICE, num_layers=3, batch_size=3000, dtype=torch.float64)
    actual = compute_losses_and_grads(inputs, valid)
    with vgkern.backend("reference"):
        torch.testing.assert_close(actual, compute_losses_and_grads(inputs, valid), rtol=1e-9, atol=1e-14)
    with use_num_threads(3):
        torch.testing.assert_close(actual, compute_losses_and_grads(inputs, valid), rtol=0, atol=0)


def test_autocast_computes_in_float32_with_one_op_per_pass():
    (spans, logits, targets), valid = make_inputs(DEVICE)
    inputs = [spans.bfloat16(), logits.bfloat16(), targets]
    with record_op_names() as op_names, torch.autocast(DEVICE, torch.bfloat16):
        actual = compute_losses_and_grads(inputs, valid)
    assert op_names == ["set_loss_forward", "set_loss_backward"]
    torch.testing.assert_close(
        actual[:3], compute_losses_and_grads([x.float() for x in inputs], valid)[:3], rtol=0, atol=0
    )


@pytest.mark.parametrize(
    "overrides, error, message",
    [
        ({"spans": torch.zeros(3, 5, 2)}, ValueError, r"spans must be \(layers, batch, queries, 2\), got \(3, 5, 2\)"),
        ({"logits": torch.zeros(2, 3, 5, 1)}, ValueError, r"logits must be .* = \(2, 3, 5, 2\).*got \(2, 3, 5, 1\)"),
        (
            {"targets": torch.zeros(4, 3, 2)},
            ValueError,
            r"targets must be \(batch = 3, max_targets, 2\), got \(4, 3, 2\)",
        ),
        ({"targets": [torch.zeros(3, 2)]}, TypeError, "targets must be a tensor, got list"),
        ({"targets": torch.zeros(3, 3, 2, device="meta")}, ValueError, "targets must be on cpu"),
        ({"valid": torch.ones(3, 3)}, TypeError, "valid must be bool"),
        ({"valid": torch.ones(3, 4).bool()}, ValueError, r"valid must broadcast to \(batch, max_targets\)"),
        ({"fmt": "cxw"}, ValueError, "fmt must be one of"),
        ({"eos_coef": None}, TypeError, "eos_coef must be a number, got NoneType"),
    ],
)
def test_invalid_argument_raises(overrides, error, message):
    (spans, logits, targets), valid = make_inputs("cpu")
    with pytest.raises(error, match=message):
        vgkern.set_loss(**{"spans": spans, "logits": logits, "targets": targets, "valid": valid} | overrides)
