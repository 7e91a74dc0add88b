"""swap on nn.PReLU."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import vgkern
from vgkern.nn.prelu import MIN_NUMEL

SHAPE = (MIN_NUMEL // 256, 4, 64)


def make_module_pair(*args, **options):
    baseline = nn.PReLU(*args, **options)
    return vgkern.swap(copy.deepcopy(baseline), verbose=False), baseline


def compute_grads(module, x, grad_output, **options):
    return torch.autograd.grad(module(x), [x, module.weight], grad_output, **options)


def uses_custom_backward(module, x):
    return "SingleSlopePReLU" in type(module(x).grad_fn).__name__


@given(slope=st.sampled_from([0.0, 0.25, 0.5, 1.0]) | st.floats(-3, 3, width=32), is_transposed=st.booleans())
def test_output_and_grads_match_torch(slope, is_transposed):
    fused, baseline = make_module_pair(init=slope)
    x, grad_output = torch.randn(SHAPE).round(decimals=1).requires_grad_(), torch.randn(SHAPE)  # some are exactly 0
    x, grad_output = (x.mT, grad_output.mT) if is_transposed else (x, grad_output)
    assert uses_custom_backward(fused, x)
    assert torch.equal(fused(x), baseline(x))
    assert fused(x).stride() == baseline(x).stride()
    torch.testing.assert_close(compute_grads(fused, x, grad_output), compute_grads(baseline, x, grad_output))


def test_batched_and_non_finite_gradients():
    x, grad_output = torch.randn(SHAPE), torch.randn(2, *SHAPE)
    x[0, 0, 0], grad_output[0, 0, 0, 0] = 1, torch.inf
    x.requires_grad_()
    torch.testing.assert_close(*(compute_grads(module, x, grad_output[0]) for module in make_module_pair()))
    torch.testing.assert_close(
        *(compute_grads(module, x, grad_output, is_grads_batched=True) for module in make_module_pair())
    )


def test_double_backward():
    x, grad_output = torch.randn(SHAPE, requires_grad=True), torch.randn(SHAPE, requires_grad=True)

    def compute_second_grads(module):
        grad_x, grad_slope = compute_grads(module, x, grad_output, create_graph=True)
        return torch.autograd.grad(grad_x.square().mean() + grad_slope.sum(), [x, grad_output, module.weight])

    torch.testing.assert_close(*map(compute_second_grads, make_module_pair()))


@pytest.mark.parametrize("case", ["per-channel slope", "bfloat16", "autocast", "small"])
def test_unsupported_inputs_use_torch_backward(case):
    dtype = torch.bfloat16 if case == "bfloat16" else torch.float32
    fused, baseline = make_module_pair(4 if case == "per-channel slope" else 1, dtype=dtype)
    x = torch.randn((2, 4) if case == "small" else SHAPE, dtype=dtype)
    with torch.autocast("cpu", enabled=case == "autocast"):
        assert not uses_custom_backward(fused, x)
        assert torch.equal(fused(x), baseline(x))


def test_tracing_vmap_and_unswap():
    (fused, baseline), x = make_module_pair(), torch.randn(2, *SHAPE)
    for transformed_module in (
        torch.fx.symbolic_trace(nn.Sequential(fused)),
        torch.export.export(fused, (x,)).module(),
        torch.compile(fused, fullgraph=True, backend="aot_eager"),
        torch.vmap(fused),
    ):
        assert torch.equal(transformed_module(x), baseline(x))
    assert type(vgkern.unswap(fused)) is nn.PReLU
