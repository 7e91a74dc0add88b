import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import vgkern
from python_tests.utils.accuracy import assert_accurate, compute_outputs_and_grads

LOSSES = [vgkern.proposal_attention_loss, vgkern.positionwise_attention_loss]
parametrize_losses = pytest.mark.parametrize("loss", LOSSES, ids=["proposal", "positionwise"])
parametrize_from_logits = pytest.mark.parametrize("from_logits", [False, True], ids=["weights", "logits"])


def compute_naive_loss(loss, attention, windows, from_logits, reduction):
    """Compute PRVG's eq. 7 or 8 with a loop over the sentences."""
    weights = attention.softmax(-1) if from_logits else attention
    weights = weights.mean(1) if weights.dim() == 4 else weights
    losses, valid_count = [], 0
    for row, (start, end) in zip(weights.flatten(0, 1), windows.flatten(0, 1).tolist(), strict=True):
        window_weights = row[max(start, 0) : max(end, 0)]
        valid_count += len(window_weights) > 0
        losses.append(
            window_weights.sum()
            if len(window_weights) == 0
            else -(window_weights.sum() if loss is LOSSES[0] else window_weights).log().mean()
        )
    losses = torch.stack(losses).view(windows.shape[:2])
    return losses if reduction == "none" else losses.sum() / (max(valid_count, 1) if reduction == "mean" else 1)


@pytest.mark.all_cpu_builds
@parametrize_losses
@parametrize_from_logits
@given(
    seed=st.integers(0, 2**16),
    head_shape=st.sampled_from([(), (1,), (3,)]),
    num_clips=st.integers(1, 90),
    is_transposed=st.booleans(),
    reduction=st.sampled_from(["none", "sum", "mean"]),
)
def test_loss_matches_naive_formula(
    extension_backend, loss, from_logits, seed, head_shape, num_clips, is_transposed, reduction
):
    torch.manual_seed(seed)
    attention = 2 * torch.randn(2, *head_shape, 5, num_clips, device=extension_backend.device)
    attention = attention if from_logits else attention.softmax(-1)
    windows = torch.randint(-3, num_clips + 4, (2, 5, 2), device=extension_backend.device)
    windows[0] = windows[0].sort().values
    grad_output = torch.randn((2, 5) if reduction == "none" else (), device=extension_backend.device)
    if is_transposed:
        attention, windows, grad_output = (
            attention.mT.contiguous().mT,
            windows.mT.contiguous().mT,
            grad_output.t().contiguous().t(),
        )
    actual = compute_outputs_and_grads(
        lambda x: loss(x, windows, from_logits=from_logits, reduction=reduction), [attention], grad_output
    )
    baseline, expected = (
        compute_outputs_and_grads(
            lambda x: compute_naive_loss(loss, x, windows, from_logits, reduction), [attention.to(dtype)], grad_output
        )
        for dtype in (torch.float32, torch.float64)
    )
    # The loss is the log of a sum near 1, and its gradient is a difference of such sums.
    assert_accurate(actual, baseline, expected, torch.float32, [1, grad_output.abs().max().item() * from_logits])


@pytest.mark.all_cpu_builds
@parametrize_losses
@parametrize_from_logits
def test_gradcheck(extension_backend, loss, from_logits):
    attention = torch.rand(1, 2, 3, 6, dtype=torch.float64, device=extension_backend.device).add(0.1).requires_grad_()
    windows = torch.tensor([[[1, 4], [2, 2], [5, 9]]], device=extension_backend.device)
    assert torch.autograd.gradcheck(lambda x: loss(x, windows, from_logits=from_logits), attention)


@parametrize_losses
def test_window_with_negligible_weight_is_accurate(extension_backend, loss):
    logits = torch.zeros(1, 2, 1, 2, device=extension_backend.device)
    logits[..., 1] = -120
    windows = torch.tensor([[[1, 2]]], device=extension_backend.device)
    value, grad = compute_outputs_and_grads(lambda x: loss(x, windows, from_logits=True), [logits], logits.new_ones(()))
    assert value.item() == pytest.approx(120)
    torch.testing.assert_close(grad, logits.new_tensor([0.5, -0.5]).expand_as(grad))


@parametrize_losses
def test_window_under_finite_mask_has_gradient(extension_backend, loss):
    logits = torch.randn(1, 2, 1, 20, device=extension_backend.device)
    logits[..., 3:8] -= 1e9
    windows = torch.tensor([[[3, 8]]], device=extension_backend.device)
    _, grad = compute_outputs_and_grads(lambda x: loss(x, windows, from_logits=True), [logits], logits.new_ones(()))
    assert grad[..., 3:8].sum().item() == pytest.approx(-1)


@parametrize_losses
@pytest.mark.parametrize("offset", [1e4, -1e9, torch.finfo(torch.float32).min])
def test_loss_is_invariant_to_logit_offset(extension_backend, loss, offset):
    logits = torch.full((1, 2, 1, 20), offset, device=extension_backend.device)
    windows = torch.tensor([[[3, 8]]], device=extension_backend.device)
    function = lambda x: loss(x, windows, from_logits=True)  # noqa: E731
    torch.testing.assert_close(
        *(compute_outputs_and_grads(function, [x], logits.new_ones(())) for x in (logits, torch.zeros_like(logits)))
    )


@pytest.mark.all_cpu_builds
@parametrize_losses
@parametrize_from_logits
@pytest.mark.parametrize("outside_value", [0.05, None], ids=["weight outside the window", "no weight"])
def test_zero_weight_window_has_finite_loss(extension_backend, loss, from_logits, outside_value):
    zero_weight = -math.inf if from_logits else 0.0
    attention = torch.full(
        (1, 2, 1, 40), zero_weight if outside_value is None else outside_value, device=extension_backend.device
    )
    attention[..., 10:30] = zero_weight
    windows = torch.tensor([[[12, 29]]], device=extension_backend.device)
    value, grad = compute_outputs_and_grads(
        lambda x: loss(x, windows, from_logits=from_logits), [attention], attention.new_ones(())
    )
    assert value.item() == pytest.approx(-math.log(1e-10))
    assert not grad.any()


@pytest.mark.all_cpu_builds
@parametrize_losses
@parametrize_from_logits
def test_nan_propagates_for_valid_sentences_only(extension_backend, loss, from_logits):
    attention = torch.rand(1, 2, 3, 20, device=extension_backend.device)
    attention[:, 0, :2, 5] = math.nan
    windows = torch.tensor([[[2, 9], [5, 5], [2, 9]]], device=extension_backend.device)
    value, grad = compute_outputs_and_grads(
        lambda x: loss(x, windows, from_logits=from_logits, reduction="none"), [attention], attention.new_ones(1, 3)
    )
    assert value.isnan().tolist() == [[True, False, False]]
    assert value[0, 1] == 0
    assert not grad[:, :, 1].any()
    assert grad[:, :, 2].isfinite().all()


@parametrize_from_logits
@pytest.mark.parametrize("shape", [(0, 2, 3, 5), (2, 2, 0, 5), (2, 2, 3, 0)])
def test_empty_inputs_return_zero(extension_backend, from_logits, shape):
    attention = torch.rand(shape, device=extension_backend.device)
    windows = torch.tensor([0, 3], device=extension_backend.device).expand(*shape[::2], 2)
    value, grad = compute_outputs_and_grads(
        lambda x: LOSSES[0](x, windows, from_logits=from_logits), [attention], attention.new_ones(())
    )
    assert (value, grad.shape) == (0, shape)


def test_large_bfloat16_input_matches_reference(extension_backend):
    weights = torch.rand(30, 300, 7, device=extension_backend.device).bfloat16()
    windows = torch.randint(8, (30, 300, 2), dtype=torch.int32, device=extension_backend.device)
    actual = vgkern.nn.ProposalAttentionLoss()(weights, windows)
    with vgkern.backend("reference"):
        torch.testing.assert_close(actual, vgkern.proposal_attention_loss(weights.double(), windows).float())


def test_invalid_argument_raises():
    windows = torch.zeros(2, 3, 2).long()
    with pytest.raises(ValueError, match=r"weights must be \(batch, queries, clips\) or .*got \(3, 5\)"):
        vgkern.proposal_attention_loss(torch.zeros(3, 5), windows)
    with pytest.raises(ValueError, match=r"windows must be .*\(2, 4, 2\), got \(2, 3, 2\)"):
        vgkern.proposal_attention_loss(torch.zeros(2, 4, 5), windows)
    with pytest.raises(TypeError, match="weights must be floating point"):
        vgkern.proposal_attention_loss(torch.zeros(2, 3, 5).long(), windows)
