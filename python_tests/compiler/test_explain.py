"""vgkern.explain reports each attention, host sync and graph break with its source line."""

import linecache

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import vgkern


def get_source_code(entry):
    path, line = entry.source.rsplit(":", 1)
    return linecache.getline(path, int(line)).strip()


class Layer(nn.Module):
    def forward(self, x):
        return F.scaled_dot_product_attention(x, x, x)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.attention, self.call_count = nn.ModuleList([Layer(), Layer()]), nn.MultiheadAttention(8, 2), 0

    def forward(self, x, *, max_score):
        self.call_count += 1
        for layer in self.layers:
            x = layer(x)
        x = self.attention(x, x, x)[0]
        x = (x @ x.mT).clamp(max=max_score).softmax(-1) @ x
        if x.sum() > 0:
            x = -x
        return x[x > 0].cpu()


def test_report_lists_attention_calls_syncs_and_graph_breaks():
    model = Model()
    explanation = vgkern.explain(model, torch.randn(2, 5, 8), max_score=3)
    assert model.call_count == 1
    assert [(get_source_code(call), call.reason) for call in explanation.attention_calls] == [
        *[("return F.scaled_dot_product_attention(x, x, x)", None)] * 2,
        ("x = self.attention(x, x, x)[0]", None),
        ("x = (x @ x.mT).clamp(max=max_score).softmax(-1) @ x", "`clamp` is applied to the scores"),
    ]
    assert list(map(get_source_code, explanation.host_syncs)) == ["if x.sum() > 0:", *["return x[x > 0].cpu()"] * 2]
    assert get_source_code(explanation.graph_breaks[0]) == "if x.sum() > 0:"
    assert "Data-dependent" in explanation.graph_breaks[0].description
    assert str(explanation).startswith("Attention calls: 3 of 4 fused\n    2 x ")


def test_graph_break_in_a_loop():
    @torch.compiler.disable
    def run_eager_attention(x):
        return (x @ x.mT).softmax(-1) @ vgkern.attention(x, x, x)

    def forward(x):
        for layer in Layer(), Layer(), Layer():
            x = layer(x)
            assert x.isfinite().all().item() is True
        return run_eager_attention(x)

    explanation = vgkern.explain(forward, torch.randn(1, 2, 5, 8))
    calls = explanation.attention_calls
    assert [(call.implementation, call.is_fused) for call in calls] == [
        *[("scaled_dot_product_attention", True)] * 3,
        ("vgkern", True),
        ("softmax", False),
    ]
    assert "eagerly" in calls[-1].reason and get_source_code(calls[-1]).startswith("return (x @ x.mT)")
    assert len(explanation.host_syncs) == 3
    assert get_source_code(explanation.graph_breaks[0]).startswith("assert x.isfinite()")


def test_model_must_be_callable():
    with pytest.raises(TypeError, match="model must be a module or a function, got dict"):
        vgkern.explain({})
