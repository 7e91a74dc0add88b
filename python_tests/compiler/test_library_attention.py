"""Calls of torch's attention functions and modules are replaced."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import vgkern
from python_tests.utils.compilation import assert_rewrite_preserves

PADDING_MASK = torch.tensor([[False] * 5, [False, True, False, True, True]])
CAUSAL_MASK = torch.ones(5, 5, dtype=torch.bool).triu(1)


class AttentionModel(nn.Module):
    def __init__(self, call, **options):
        super().__init__()
        self.attention, self.call = nn.MultiheadAttention(8, 2, **options), call

    def forward(self, x, y):
        return self.call(self.attention, x, y)


MODULE_CALLS = {
    "self-attention": (lambda m, x, y: m(x, x, x, PADDING_MASK), {}),
    "shared query and key": (
        lambda m, x, y: m(x, x, y, PADDING_MASK, attn_mask=CAUSAL_MASK, average_attn_weights=False),
        {},
    ),
    "causal hint": (
        lambda m, x, y: m(x, y, y, attn_mask=CAUSAL_MASK, is_causal=True, need_weights=False),
        {"bias": False},
    ),
    "mask per head": (lambda m, x, y: m(x, y, y, attn_mask=y.view(4, 5, 4)[..., :1].expand(4, 5, 5)), {}),
    "separate weights": (lambda m, x, y: m(x, y[..., :3], y[..., 2:]), {"kdim": 3, "vdim": 6}),
    "batch first": (lambda m, x, y: m(x, y, y)[0].transpose(0, 1).view(-1), {"batch_first": True}),
    "unbatched": (lambda m, x, y: m(x[:, 0], y[:, 0], y[:, 1], PADDING_MASK[1]), {}),
}


@pytest.mark.parametrize("name", MODULE_CALLS)
def test_multi_head_attention_is_fused(name):
    call, options = MODULE_CALLS[name]
    backend = assert_rewrite_preserves(AttentionModel(call, **options), *torch.randn(2, 5, 2, 8), fullgraph=True)
    assert backend.get_reasons() == [None]


def test_add_zero_attn_is_not_fused():
    model = AttentionModel(lambda m, x, y: m(x, y, y), add_zero_attn=True)
    backend = assert_rewrite_preserves(model, *torch.randn(2, 5, 2, 8))
    assert backend.get_reasons() == ["multi_head_attention_forward is called with add_zero_attn"]


@pytest.mark.parametrize("is_swapped", [False, True])
def test_unused_weights_are_not_computed(is_swapped):
    model = AttentionModel(lambda m, x, y: m(x, y, y, need_weights=True)[0])
    backend = assert_rewrite_preserves(vgkern.swap(model) if is_swapped else model, *torch.randn(2, 5, 2, 8))
    assert backend.get_reasons() == [None]
    assert "'none'" in backend.get_code() and "'averaged'" not in backend.get_code()


def test_sdpa_is_fused():
    def compute_attention(query, key):
        return F.scaled_dot_product_attention(query, key, key, ~CAUSAL_MASK, scale=0.2, enable_gqa=True).view(-1)

    backend = assert_rewrite_preserves(compute_attention, torch.randn(2, 4, 5, 8), torch.randn(2, 2, 5, 8))
    assert backend.get_reasons() == [None]


def test_float64_is_not_fused():
    backend = assert_rewrite_preserves(lambda x: F.scaled_dot_product_attention(x, x, x), torch.randn(2, 5, 8).double())
    assert "got torch.float64" in backend.get_reasons()[0]
