"""vgkern.scaled_dot_product_attention matches the signature and the results of torch's function."""

import functools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right

import vgkern
from python_tests.utils.compilation import assert_same_results


@given(st.data(), st.lists(st.integers(2, 3), max_size=3), st.sampled_from(["none", "bool", "float", "causal"]))
def test_matches_torch(data, leading_shape, mask_type):
    def sample_broadcast_shape():
        return [data.draw(st.sampled_from([size, size, 1])) for size in leading_shape][data.draw(st.integers(0, 1)) :]

    torch.manual_seed(0)
    key_shape = sample_broadcast_shape()
    inputs = [torch.randn(*leading_shape, 5, 8), torch.randn(*key_shape, 7, 8), torch.randn(*key_shape, 7, 4)]
    if mask_type in ("bool", "float"):
        mask = torch.randn(*sample_broadcast_shape(), data.draw(st.sampled_from([1, 5])), 7)
        inputs.append(mask if mask_type == "float" else mask > 0)
    options = {"is_causal": mask_type == "causal", "scale": data.draw(st.sampled_from([None, 0.2]))}
    functions = vgkern.scaled_dot_product_attention, F.scaled_dot_product_attention
    with sdpa_kernel(SDPBackend.MATH):
        assert_same_results(*(functools.partial(function, **options) for function in functions), *inputs)


def test_grouped_query_attention():
    functions = vgkern.scaled_dot_product_attention, F.scaled_dot_product_attention
    inputs = torch.randn(2, 6, 5, 8), torch.randn(2, 2, 7, 8), torch.randn(2, 3, 7, 8)
    with sdpa_kernel(SDPBackend.MATH):
        assert_same_results(*(functools.partial(function, enable_gqa=True) for function in functions), *inputs)


def test_causal_bias_with_three_axes():
    query, key = torch.randn(2, 3, 8), torch.randn(2, 7, 8)
    expected = F.scaled_dot_product_attention(query, key, key, torch.ones(3, 7, dtype=torch.bool).tril(4))
    torch.testing.assert_close(vgkern.scaled_dot_product_attention(query, key, key, causal_lower_right(3, 7)), expected)


@pytest.mark.parametrize(
    "key_shape, options, message",
    [
        ((8,), {}, r"key must have at least 2 axes, got shape \(8,\)"),
        ((2, 2, 2, 5, 8), {}, "pass enable_gqa=True"),
        ((2, 2, 3, 5, 8), {"enable_gqa": True}, "head count of key must divide 4, got 3"),
        ((2, 2, 4, 5, 8), {"attn_mask": torch.zeros(3, 1, 5, 5)}, r"attn_mask must broadcast .* \(3, 1, 5, 5\)"),
    ],
)
def test_invalid_shapes_are_rejected(key_shape, options, message):
    key = torch.zeros(key_shape)
    with pytest.raises(ValueError, match=message):
        vgkern.scaled_dot_product_attention(torch.zeros(2, 2, 4, 5, 8), key, key, **options)
