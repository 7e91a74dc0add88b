"""Dropout, inside attention and outside it, keeps its rate and uses the same mask in backward."""

import pytest
import torch
import torch.nn.functional as F

from python_tests.utils.compilation import compile_with_rewrite

DROPOUT_P = 0.25


@pytest.mark.parametrize("returns_dropped_weights", [False, True])
def test_attention_dropout(returns_dropped_weights):
    def compute_attention(query, value):
        weights = (query @ query.mT).softmax(-1)
        dropped_weights = F.dropout(weights, DROPOUT_P)
        return dropped_weights @ value, dropped_weights if returns_dropped_weights else weights

    query, value = torch.randn(4, 32, 8) / 4, torch.eye(32).repeat(4, 1, 1).requires_grad_()
    compiled_function, backend = compile_with_rewrite(compute_attention, "aot_eager")
    output, weights = compiled_function(query, value)
    assert backend.get_reasons() == [None]
    softmax_weights = (query @ query.mT).softmax(-1)
    assert (output == 0).float().mean().item() == pytest.approx(DROPOUT_P, abs=0.03)
    torch.testing.assert_close(output, softmax_weights * (output != 0) / (1 - DROPOUT_P))
    torch.testing.assert_close(weights, output if returns_dropped_weights else softmax_weights)
    torch.testing.assert_close(torch.autograd.grad(output.sum(), value)[0][..., 0], output.sum(1))


@pytest.mark.parametrize(
    "activation, name", [(F.relu, "relu"), (F.gelu, "gelu"), (lambda x: F.gelu(x, approximate="tanh"), "none")]
)
def test_activation_and_dropout(activation, name):
    x = torch.randn(8, 16, 32).permute(1, 2, 0).requires_grad_()
    compiled_function, backend = compile_with_rewrite(lambda x: F.dropout(activation(x), DROPOUT_P))
    actual = compiled_function(x)
    assert "run_dropout(" in backend.get_code() and f"'{name}'" in backend.get_code()
    assert actual.stride() == x.stride()
    assert (actual[x > 0] == 0).float().mean().item() == pytest.approx(DROPOUT_P, abs=0.04)
    expected = activation(x) * (actual != 0) / (1 - DROPOUT_P)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (actual, expected)))


def test_dropout_add_layer_norm():
    def apply_add_norm(x, residual, weight):
        return F.layer_norm(residual + F.dropout(x, DROPOUT_P), (32,), weight, eps=0.1)

    x, residual, weight = torch.randn(64, 32, requires_grad=True), torch.randn(64, 32), torch.randn(32)
    compiled_function, backend = compile_with_rewrite(apply_add_norm)
    actual = compiled_function(x, residual, weight)
    assert "dropout_add_layer_norm(" in backend.get_code()
    keep_mask = torch.autograd.grad(actual.sin().sum(), x)[0] != 0
    assert keep_mask.float().mean().item() == pytest.approx(1 - DROPOUT_P, abs=0.04)
    torch.testing.assert_close(actual, F.layer_norm(residual + x * keep_mask / (1 - DROPOUT_P), (32,), weight, eps=0.1))
