import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import vgkern
from python_tests.utils.accuracy import (
    DTYPES,
    assert_accurate,
    compute_cancellation_magnitudes,
    compute_outputs_and_grads,
    compute_torch_attention,
    make_additive_mask,
    make_random_qkv,
)


def make_unfused_function(windows, padding=None):
    """Return PRVG's eq. 4 and 8 as a function. Like SDPA's math backend, it computes half precision in float32."""

    def compute_attention(query, key, value):
        compute_dtype = torch.promote_types(query.dtype, torch.float32)
        scores = query.to(compute_dtype) @ key.to(compute_dtype).mT * query.shape[3] ** -0.5 + make_additive_mask(
            query, key, key_padding_mask=padding
        )
        clips = torch.arange(key.shape[2], device=key.device)
        window_mask = (clips >= windows[..., :1]) & (clips < windows[..., 1:])
        window_prob = (scores.softmax(-1).mean(1) * window_mask).sum(-1)
        loss = -window_prob.clamp(min=1e-10).log() * window_mask.any(-1)
        return compute_torch_attention(query, key, value, key_padding_mask=padding), loss

    return compute_attention


def make_grad_outputs(query):
    return torch.randn_like(query), torch.randn(query.shape[::2], device=query.device)


@pytest.mark.all_cpu_builds
@given(
    seed=st.integers(0, 2**16),
    dtype=st.sampled_from(DTYPES),
    seqlen_q=st.sampled_from([1, 8, 70]),
    seqlen_k=st.integers(2, 200),
    has_padding=st.booleans(),
)
def test_matches_unfused_formula(backend_config, seed, dtype, seqlen_q, seqlen_k, has_padding):
    torch.manual_seed(seed)
    inputs = make_random_qkv(backend_config.device, dtype, 2, 2, seqlen_q, seqlen_k, 32)
    windows = torch.randint(-3, seqlen_k + 4, (2, seqlen_q, 2), device=backend_config.device)
    windows[0] = windows[0].sort().values
    padding = (
        (torch.rand(2, seqlen_k, device=backend_config.device) < 0.3).index_fill(1, windows.new_zeros(1), False)
        if has_padding
        else None
    )
    grad_outputs = make_grad_outputs(inputs[0])
    actual = compute_outputs_and_grads(
        lambda *qkv: vgkern.proposal_attention(*qkv, windows, key_padding_mask=padding), inputs, grad_outputs
    )
    baseline, expected = (
        compute_outputs_and_grads(
            make_unfused_function(windows, padding), [x.to(baseline_dtype) for x in inputs], grad_outputs
        )
        for baseline_dtype in (dtype, torch.float64)
    )
    magnitudes = compute_cancellation_magnitudes(*inputs, grad_outputs[0], key_padding_mask=padding)
    # The loss is the log of a sum near 1, so its rounding error has a magnitude of 1.
    assert_accurate(actual, baseline, expected, dtype, [0, 1, *magnitudes[1:]])


@pytest.mark.all_cpu_builds
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("score_gap", [120.0, 10_000.0])
def test_window_with_negligible_weight_is_accurate(backend_config, dtype, score_gap):
    query, key, value = make_random_qkv(backend_config.device, dtype, 1, 2, 3, 150)
    query, key = torch.zeros_like(query), torch.zeros_like(key)
    query[..., 0], key[:, :, 100:110, 0] = 1, -score_gap
    windows = torch.tensor([100, 110], device=backend_config.device).expand(1, 3, 2)
    grad_outputs = torch.zeros_like(query), torch.ones(1, 3, device=backend_config.device)
    _, loss, grad_query, *_ = compute_outputs_and_grads(
        lambda *qkv: vgkern.proposal_attention(*qkv, windows, scale=1), (query, key, value), grad_outputs
    )
    score_gap = -key[0, 0, 100, 0].item()
    torch.testing.assert_close(loss, torch.full_like(loss, score_gap + math.log(14)))
    torch.testing.assert_close(grad_query[..., 0], torch.full_like(query[..., 0], score_gap / 2), rtol=1e-2, atol=0)


def test_empty_and_out_of_range_windows(backend_config):
    inputs = [
        tensor * (index == 2)
        for index, tensor in enumerate(make_random_qkv(backend_config.device, batch_size=1, seqlen_q=8, seqlen_k=10))
    ]
    rows = [[4, 4], [6, 2], [3, 4], [9, 10], [-5, 2], [8, 2**40], [10, 12], [-(2**62), 2**62]]
    _, loss = vgkern.proposal_attention(*inputs, torch.tensor([rows], device=backend_config.device))
    expected = [0, 0, math.log(10), math.log(10), math.log(5), math.log(5), 0, 0]
    torch.testing.assert_close(loss[0], torch.tensor(expected, device=backend_config.device))


def test_fully_padded_window_has_finite_loss(backend_config):
    query, key, value = make_random_qkv(backend_config.device, seqlen_q=2, seqlen_k=70)
    padding = torch.arange(70, device=backend_config.device) >= torch.tensor([[30], [0]], device=backend_config.device)
    key, value = (tensor.masked_fill(padding[:, None, :, None], math.nan) for tensor in (key, value))
    windows = torch.tensor([40, 60], dtype=torch.int32, device=backend_config.device).expand(2, 2, 2)
    grad_outputs = torch.zeros_like(query), torch.ones(2, 2, device=backend_config.device)
    function = lambda *qkv: vgkern.proposal_attention(*qkv, windows, key_padding_mask=padding)  # noqa: E731
    _, loss, *grads = compute_outputs_and_grads(function, (query, key, value), grad_outputs)
    torch.testing.assert_close(loss, torch.full_like(loss, -math.log(1e-10)))
    assert not any(grad.any() for grad in grads)


def test_loss_uses_weights_before_dropout(backend_config):
    inputs = make_random_qkv(backend_config.device, seqlen_q=8, seqlen_k=100)
    windows = vgkern.spans_to_windows(torch.rand(2, 8, 2, device=backend_config.device).sort().values, 100)
    grad_outputs = make_grad_outputs(inputs[0])
    torch.manual_seed(1)
    actual = compute_outputs_and_grads(
        lambda *qkv: vgkern.proposal_attention(*qkv, windows, dropout_p=0.4), inputs, grad_outputs
    )
    torch.manual_seed(1)
    expected = compute_outputs_and_grads(
        lambda *qkv: (vgkern.attention(*qkv, dropout_p=0.4), make_unfused_function(windows)(*qkv)[1]),
        inputs,
        grad_outputs,
    )
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("empty_dim", ["batch_size", "seqlen_q", "seqlen_k"])
def test_empty_inputs_return_zeros(backend_config, empty_dim):
    inputs = make_random_qkv(backend_config.device, **{empty_dim: 0})
    windows = torch.tensor([0, 3], device=backend_config.device).expand(*inputs[0].shape[::2], 2)
    actual = compute_outputs_and_grads(
        lambda *qkv: vgkern.proposal_attention(*qkv, windows), inputs, make_grad_outputs(inputs[0])
    )
    assert not any(tensor.any() for tensor in actual)


@pytest.mark.parametrize(
    "windows, error, message",
    [
        (None, TypeError, "windows must be a tensor"),
        (torch.zeros(2, 9, 2), TypeError, "windows must be integer"),
        (torch.zeros(2, 8, 2).long(), ValueError, r"windows must be .*\(2, 9, 2\), got \(2, 8, 2\)"),
    ],
)
def test_invalid_argument_raises(windows, error, message):
    with pytest.raises(error, match=message):
        vgkern.proposal_attention(*make_random_qkv("cpu"), windows)
