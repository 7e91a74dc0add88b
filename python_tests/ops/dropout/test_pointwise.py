"""activation_dropout and dropout_add_layer_norm."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.memory import measure_saved_bytes
from python_tests.utils.accuracy import DTYPES, assert_accurate, compute_outputs_and_grads
from python_tests.utils.threads import use_num_threads
from vgkern import activation_dropout, backend, dropout_add_layer_norm
from vgkern.ops.dropout import rng
from vgkern.ops.seeds import generate_device_seed

ACTIVATIONS = {"none": torch.clone, "relu": F.relu, "gelu": F.gelu}
DROPOUT_PROBABILITIES = st.sampled_from([0.0, 0.1, 0.6])


def make_seeded_function(function):
    def call_with_seed(*inputs):
        torch.manual_seed(1)
        return function(*inputs)

    return call_with_seed


def compute_reference_keep_mask(apply_dropout, shape, device):
    """Return the reference's keep mask, from apply_dropout(ones), so that the baselines need only torch functions."""
    with backend("reference"):
        return make_seeded_function(apply_dropout)(torch.ones(shape, device=device)) != 0


def assert_matches_baseline(run_fused, run_baseline, inputs):
    grad_output = torch.randn_like(inputs[0])
    baseline, expected = (
        compute_outputs_and_grads(run_baseline, inputs, grad_output),
        compute_outputs_and_grads(run_baseline, [x.double() for x in inputs], grad_output),
    )
    assert_accurate(
        compute_outputs_and_grads(make_seeded_function(run_fused), inputs, grad_output),
        baseline,
        expected,
        inputs[0].dtype,
    )


@pytest.mark.all_cpu_builds
@given(
    shape=st.sampled_from([(), (0, 3), (5,), (3, 7, 33), (70, 256), (2, 1, 2, 1, 3, 1, 1, 9)]),
    dtype=st.sampled_from(DTYPES),
    activation=st.sampled_from(list(ACTIVATIONS)),
    dropout_p=DROPOUT_PROBABILITIES,
    is_transposed=st.booleans(),
)
def test_activation_dropout_is_accurate(backend_config, shape, dtype, activation, dropout_p, is_transposed):
    x = 3 * torch.randn(shape).to(backend_config.device, dtype)
    x = x.transpose(0, -1) if is_transposed else x
    keep_mask = compute_reference_keep_mask(lambda ones: activation_dropout(ones, dropout_p, "none"), x.shape, x.device)
    assert_matches_baseline(
        lambda x: activation_dropout(x, dropout_p, activation),
        lambda x: ACTIVATIONS[activation](x) * keep_mask / (1 - dropout_p),
        [x],
    )


@pytest.mark.all_cpu_builds
@settings(max_examples=15)
@given(
    batch_shape=st.sampled_from([(), (0,), (1,), (3, 7), (300,)]),
    hidden_size=st.sampled_from([5, 16, 100, 256, 1030]),
    dtype=st.sampled_from(DTYPES),
    dropout_p=DROPOUT_PROBABILITIES,
    parameter_count=st.integers(0, 2),
    is_transposed=st.booleans(),
)
def test_dropout_add_layer_norm_is_accurate(
    backend_config, batch_shape, hidden_size, dtype, dropout_p, parameter_count, is_transposed
):
    x, residual, *parameters = (
        torch.randn(shape).to(backend_config.device, dtype)
        for shape in [(*batch_shape, hidden_size)] * 2 + [(hidden_size,)] * parameter_count
    )
    x = x.transpose(0, -1).contiguous().transpose(0, -1) if is_transposed else x
    keep_mask = compute_reference_keep_mask(
        lambda ones: rng.apply_row_dropout(ones, generate_device_seed(ones.device), dropout_p, hidden_size),
        x.shape,
        x.device,
    )

    def run_fused(x, residual, weight=None, bias=None):
        return dropout_add_layer_norm(x, residual, weight, bias, dropout_p, eps=1e-3)

    def run_baseline(x, residual, weight=None, bias=None):
        return F.layer_norm(residual + x * keep_mask / (1 - dropout_p), [hidden_size], weight, bias, eps=1e-3)

    assert_matches_baseline(run_fused, run_baseline, [x, residual + 3, *parameters])


@pytest.mark.all_cpu_builds
@pytest.mark.parametrize("hidden_size", [7, 768, 1030])
@pytest.mark.parametrize("mean", [1234.567, -7.654321e9, 3e38])
def test_layer_norm_of_constant_row_returns_bias(backend_config, hidden_size, mean):
    weight, bias = torch.randn(2, hidden_size, device=backend_config.device)
    residual = torch.full((2, hidden_size), mean, device=backend_config.device)
    output = dropout_add_layer_norm(torch.zeros_like(residual), residual, weight, bias)
    torch.testing.assert_close(output, bias.expand_as(output), rtol=0, atol=0)


@pytest.mark.all_cpu_builds
@pytest.mark.parametrize("noise_scale", [0.0, 1e-4, 1e-2])
def test_layer_norm_is_accurate_with_large_mean(backend_config, noise_scale):
    """The tolerance does not scale with the mean: residual + x is exact, since x is 0."""
    residual = 1234.567 + noise_scale * torch.randn(3, 768, device=backend_config.device)
    inputs = [torch.zeros_like(residual), residual, *torch.randn(2, 768, device=backend_config.device)]
    grad_output = torch.randn_like(residual)
    actual = compute_outputs_and_grads(dropout_add_layer_norm, inputs, grad_output)
    expected = compute_outputs_and_grads(
        lambda x, residual, weight, bias: F.layer_norm(x + residual, [768], weight, bias),
        [tensor.double() for tensor in inputs],
        grad_output,
    )
    for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
        tolerance = 1e-6 * max(expected_tensor.abs().max().item(), 1)
        torch.testing.assert_close(actual_tensor.double(), expected_tensor, rtol=0, atol=tolerance)


def test_bfloat16_x_with_float32_residual(backend_config):
    x, residual, weight = (torch.randn(shape, device=backend_config.device) for shape in [(9, 40), (9, 40), (40,)])
    actual = compute_outputs_and_grads(
        lambda *inputs: dropout_add_layer_norm(*inputs, None), [x.bfloat16(), residual, weight], x
    )
    expected = compute_outputs_and_grads(
        lambda x, residual, w: F.layer_norm(x + residual, [40], w), [x.bfloat16(), residual, weight], x
    )
    torch.testing.assert_close(actual, expected)


def test_autocast_output_dtype_matches_torch(kernel_backend):
    x, weight = torch.randn(3, 8, device=kernel_backend.device).bfloat16(), torch.ones(8, device=kernel_backend.device)
    with torch.autocast(kernel_backend.device, torch.bfloat16):
        assert dropout_add_layer_norm(x, x, weight, weight).dtype == F.layer_norm(x + x, [8], weight, weight).dtype


@pytest.mark.parametrize("dropout_p", [0.1, 0.5])
def test_mask_is_uniform_and_uncorrelated(dropout_p):
    drop_mask = (activation_dropout(torch.ones(1024, 1024), dropout_p) == 0).double()
    standard_deviation = (dropout_p * (1 - dropout_p)) ** 0.5
    assert abs(drop_mask.mean() - dropout_p) < 5 * standard_deviation / 1024
    for dim in 0, 1:
        assert (drop_mask.mean(dim) - dropout_p).abs().max() < 5 * standard_deviation / 32
    # The autocorrelation at every 2D shift.
    correlations = (
        torch.fft.irfft2(torch.fft.rfft2((drop_mask - dropout_p) / standard_deviation).abs() ** 2) / drop_mask.numel()
    )
    assert correlations.flatten()[1:].abs().max() < 6 / 1024


@pytest.mark.all_cpu_builds
def test_nan_propagates_through_dropout(backend_config):
    x = torch.tensor([1.0, torch.nan, -2.0], device=backend_config.device)
    torch.testing.assert_close(activation_dropout(x, 1.0), x * 0, equal_nan=True)
    assert dropout_add_layer_norm(x, torch.ones_like(x), None, None).isnan().all()


def test_result_is_independent_of_thread_count():
    inputs, results = [*torch.randn(2, 3000, 96), *torch.randn(2, 96)], []
    function = make_seeded_function(lambda *inputs: dropout_add_layer_norm(*inputs, 0.1))
    for num_threads in 1, 3:
        with use_num_threads(num_threads):
            results.append(compute_outputs_and_grads(function, inputs, inputs[0]))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("activation, saved_tensor_count", [("none", 0), ("relu", 1), ("gelu", 1)])
def test_backward_saves_no_mask(activation, saved_tensor_count):
    x = torch.randn(100, 100, requires_grad=True)
    assert measure_saved_bytes(lambda: activation_dropout(x, 0.1, activation)) // x.nbytes == saved_tensor_count


def test_identity_activation_allows_inplace_updates():
    leaf = torch.ones(50, requires_grad=True)
    x = leaf * 1
    output = activation_dropout(x, 0.5, "none")
    expected = output.detach() + 1
    x += output.add_(1)
    torch.testing.assert_close(torch.autograd.grad(x.sum(), leaf)[0], expected)


@pytest.mark.parametrize(
    "overrides, error, message",
    [
        ({"x": torch.ones(2, 4).long()}, TypeError, "x must be floating point"),
        ({"x": torch.ones(())}, ValueError, r"x must be \(..., width\)"),
        ({"residual": torch.ones(4)}, ValueError, "residual must have x's shape"),
        ({"bias": torch.ones(3)}, ValueError, r"bias must be \(width,\)"),
        ({"dropout_p": 2}, ValueError, "dropout_p must be from 0 to 1"),
    ],
)
def test_invalid_argument_raises(overrides, error, message):
    with pytest.raises(error, match=message):
        dropout_add_layer_norm(
            **{"x": torch.ones(2, 4), "residual": torch.ones(2, 4), "weight": None, "bias": None} | overrides
        )


def test_unknown_activation_raises():
    with pytest.raises(ValueError, match="activation must be one of"):
        activation_dropout(torch.ones(3), activation="swish")
