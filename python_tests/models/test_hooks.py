"""Fast paths do not bypass a module that is hooked, wrapped or parametrized."""

import copy

import pytest
import torch
from torch import nn

from python_tests.utils.workloads import PRVG, ViGT
from vgkern.models.layers import FeedForward


def get_called_layers(model):
    """Return the submodules whose forward runs. Attention reads out_proj's parameters without calling it."""
    containers = nn.ModuleList, nn.modules.linear.NonDynamicallyQuantizableLinear
    return {name: module for name, module in model.named_modules() if name and not isinstance(module, containers)}


@pytest.mark.parametrize("workload_class", [ViGT, PRVG])
@pytest.mark.parametrize("training", [False, True])
def test_forward_hook_runs_on_each_layer(workload_class, training):
    workload = workload_class(0.1).train(training)
    inputs = workload.make_inputs(6)
    uses_predict = workload_class is ViGT and not training
    for name, layer in get_called_layers(workload.model).items():
        calls = []
        with layer.register_forward_hook(lambda *_, calls=calls: calls.append(1)):
            workload.model.predict(*inputs[:3]) if uses_predict else workload(*inputs)
        assert calls or (uses_predict and name in ("foreground_head", "span_loss")), name


def test_hooks_do_not_change_predictions():
    workload = ViGT(0.1).eval()
    inputs = workload.make_inputs(6)[:3]
    expected = workload.model.predict(*inputs)
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        torch.testing.assert_close(workload.model.predict(*inputs), expected)


class LowRankAdapter(nn.Module):
    """A LoRA wrapper that exposes its base layer's parameters, as common implementations do."""

    def __init__(self, base_layer):
        super().__init__()
        self.base, self.weight, self.bias = base_layer, base_layer.weight, base_layer.bias
        self.down, self.up = nn.Linear(base_layer.in_features, 2), nn.Linear(2, base_layer.out_features)

    def forward(self, rows):
        return self.base(rows) + self.up(self.down(rows))


@pytest.mark.parametrize("layer", ["expand", "contract"])
def test_adapter_receives_gradients(layer):
    block = FeedForward(8, 16, dropout=0.2)
    adapter = LowRankAdapter(getattr(block, layer))
    setattr(block, layer, adapter)
    block(torch.randn(3, 5, 8)).sum().backward()
    assert adapter.down.weight.grad.any()


def test_hooked_output_is_not_modified_in_place():
    block, tokens, hook_outputs = FeedForward(8, 16, dropout=0.2), torch.randn(3, 5, 8), []
    expected = copy.deepcopy(block.expand)(tokens)
    block.expand.register_forward_hook(lambda module, inputs, output: hook_outputs.append(output))
    block(tokens)
    torch.testing.assert_close(hook_outputs, [expected])
