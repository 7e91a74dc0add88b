"""The PyTorch fallback of attention, on a device that the kernels do not support."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import vgkern
from python_tests.utils.accuracy import check_attention, compute_outputs_and_grads, make_random_qkv
from python_tests.utils.modules import assert_all_close, make_attention_pair, run_forward_backward
from python_tests.utils.op_cases import DEVICE, OP_CASES
from vgkern.ops import backends

pytestmark = pytest.mark.filterwarnings("ignore::vgkern.FallbackWarning")


@pytest.fixture(autouse=True)
def simulate_unsupported_device(monkeypatch):
    monkeypatch.setattr(
        backends, "_get_device_unsupported_reason", lambda name, device: "the compute capability is unsupported"
    )


@given(
    seed=st.integers(0, 2**16),
    padding=st.sampled_from([None, "bool", "float"]),
    mask=st.sampled_from([None, "bool", "float"]),
    is_causal=st.booleans(),
)
def test_fallback_masks_are_accurate(seed, padding, mask, is_causal):
    torch.manual_seed(seed)

    def make_mask(mask_type, is_masked, masked_value):
        if mask_type == "float":
            return torch.randn(is_masked.shape, device=DEVICE).masked_fill(is_masked, -math.inf)
        return None if mask_type is None else is_masked == masked_value

    padding_mask, exclusion_mask = (torch.rand(shape, device=DEVICE) < 0.3 for shape in ((2, 11), (9, 11)))
    padding_mask[1], exclusion_mask[4] = True, True
    masks = {
        "key_padding_mask": make_mask(padding, padding_mask, True),
        "attn_mask": make_mask(mask, exclusion_mask, False),
    }
    check_attention(*make_random_qkv(DEVICE), is_causal=is_causal, **masks)


def test_fallback_uses_fused_sdpa():
    padding = torch.rand(2, 11, device=DEVICE) < 0.3
    with torch.autograd.profiler.profile() as profile:
        vgkern.attention(*make_random_qkv(DEVICE), key_padding_mask=padding)
    op_names = {event.name for event in profile.function_events}
    assert "aten::scaled_dot_product_attention" in op_names
    assert "aten::_scaled_dot_product_attention_math" not in op_names


def test_nan_in_padding_does_not_propagate():
    query, key, value = make_random_qkv(DEVICE)
    padding = (torch.arange(11, device=DEVICE) % 3 == 0).repeat(2, 1)
    nan_key_value = [tokens.masked_fill(padding[:, None, :, None], math.nan) for tokens in (key, value)]
    actual, expected = (
        compute_outputs_and_grads(
            lambda *qkv: vgkern.attention(*qkv, key_padding_mask=padding), [query, *key_value], torch.ones_like(query)
        )
        for key_value in (nan_key_value, (key, value))
    )
    torch.testing.assert_close(actual, expected)


def test_large_finite_mask_has_accurate_gradients():
    check_attention(*make_random_qkv(DEVICE), attn_mask=torch.full((9, 11), -1e9, device=DEVICE))


@pytest.mark.parametrize("need_weights", [False, True])
def test_module_matches_torch(need_weights):
    fused, baseline = make_attention_pair(DEVICE, 16, 2)
    x, y = (torch.randn(7, 2, 16, device=DEVICE, requires_grad=True) for _ in range(2))
    kwargs = {"key_padding_mask": (torch.arange(7, device=DEVICE) > 4).repeat(2, 1), "need_weights": need_weights}
    assert_all_close(
        run_forward_backward(fused, (x, x, y), **kwargs), run_forward_backward(baseline, (x, x, y), **kwargs)
    )


@pytest.mark.parametrize("name", ["attention", "co_attention", "proposal_attention", "MultiheadAttention"])
def test_fallback_matches_reference_and_applies_dropout(name):
    op_case, inputs = OP_CASES[name](dropout_p=0.0)
    actual = op_case(*inputs)
    with vgkern.backend("reference"):
        torch.testing.assert_close(actual, op_case(*inputs))
    torch.manual_seed(0)
    assert not torch.allclose(OP_CASES[name](dropout_p=0.5)[0](*inputs), actual)
