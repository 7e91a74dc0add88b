import pytest
import torch

from vgkern.ops.attention import fallback
from vgkern.ops.attention.api import ATTENTION
from vgkern.ops.attention.params import Inputs, Options

DROPOUT_OPTIONS = Options(dropout_p=0.4, weights="averaged")


@pytest.mark.all_cpu_builds
def test_weights_before_dropout(backend_config):
    tokens = [torch.randn(2, 2, length, 16, device=backend_config.device, requires_grad=True) for length in (5, 9, 9)]
    inputs = Inputs(*tokens, padding=torch.rand(2, 9, device=backend_config.device) < 0.3)

    def run_attention(options):
        torch.manual_seed(1)
        results = ATTENTION(options, inputs)
        return results.output, results.weights, torch.autograd.grad(results.weights.square().sum(), tokens[:2])

    output, *weights_and_gradients = run_attention(DROPOUT_OPTIONS._replace(weights_before_dropout=True))
    assert torch.equal(output, run_attention(DROPOUT_OPTIONS)[0])
    torch.testing.assert_close(tuple(weights_and_gradients), run_attention(DROPOUT_OPTIONS._replace(dropout_p=0.0))[1:])


def test_fallback_returns_weights_before_dropout():
    inputs = Inputs(*torch.randn(3, 2, 2, 9, 16))
    actual = fallback.compute_fallback(DROPOUT_OPTIONS._replace(weights_before_dropout=True), None, inputs)
    no_dropout_results = ATTENTION(DROPOUT_OPTIONS._replace(dropout_p=0.0), inputs)
    torch.testing.assert_close(actual.weights, no_dropout_results.weights)
    assert not torch.allclose(actual.output, no_dropout_results.output)
