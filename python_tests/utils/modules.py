"""Comparison of a vgkern module with its torch baseline."""

import functools
from unittest import mock

import torch

import vgkern


def make_attention_pair(device, *args, **options):
    baseline = torch.nn.MultiheadAttention(*args, **options, device=device)
    for parameter in baseline.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    fused = vgkern.nn.MultiheadAttention(*args, **options, device=device)
    fused.load_state_dict(baseline.state_dict())
    return fused, baseline


def run_forward_backward(module, inputs, **kwargs):
    """Return the module's outputs, followed by the gradients of a loss that depends on all of them."""
    torch.manual_seed(1)
    outputs = [tensor for tensor in module(*inputs, **kwargs) if tensor is not None]
    loss = sum(
        (tensor * torch.arange(tensor.numel(), device=tensor.device).sin().view(tensor.shape)).sum()
        for tensor in outputs
    )
    differentiable_inputs = [
        x for x in (*inputs, *kwargs.values(), *module.parameters()) if isinstance(x, torch.Tensor) and x.requires_grad
    ]
    return [*outputs, *torch.autograd.grad(loss, differentiable_inputs)]


def assert_all_close(actual_tensors, expected_tensors):
    for actual, expected in zip(actual_tensors, expected_tensors, strict=True):
        torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5 * max(1, expected.abs().max().item()))


def patch_with_scaling(owner, name):
    """Return a context manager in which `owner.name` doubles its first output."""
    original_function = getattr(owner, name)

    @functools.wraps(original_function)
    def scale_output(*args, **kwargs):
        result = original_function(*args, **kwargs)
        return (2 * result[0], *result[1:]) if isinstance(result, tuple) else 2 * result

    return mock.patch.object(owner, name, scale_output)
