"""Tracers and dispatch modes observe vgkern's ops, and traced programs are differentiable."""

import io
import subprocess
import sys

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import vgkern
from python_tests.utils.op_cases import DEVICE, OP_CASES, parametrize_op_cases


def export_and_reload(case, inputs):
    buffer = io.BytesIO()
    torch.export.save(torch.export.export(case, inputs), buffer)
    buffer.seek(0)
    return torch.export.load(buffer).module()


TRACERS = {
    "export": export_and_reload,
    "make_fx": lambda case, inputs: make_fx(case, pre_dispatch=True)(*inputs),
}


def compute_output_and_grads(module, inputs):
    torch.manual_seed(3)
    leaves = [x.detach().requires_grad_() for x in inputs]
    output = module(*leaves)
    grads = torch.autograd.grad(output.sin().sum(), [*leaves, *module.parameters()])
    # A traced program may list the parameters in a different order.
    return output, grads[: len(leaves)], sorted(grads[len(leaves) :], key=torch.linalg.vector_norm)


@parametrize_op_cases
@pytest.mark.parametrize("tracer", TRACERS)
def test_traced_program_matches_eager_output_and_grads(name, tracer):
    case, inputs = OP_CASES[name]()
    case.reseeds = False
    case(*inputs)  # the op must be traced even when its plan is cached
    program = TRACERS[tracer](case, inputs)
    assert "vgkern" in str(program.graph)
    new_inputs = [x * 0.95 for x in inputs]
    torch.testing.assert_close(
        compute_output_and_grads(program, new_inputs), compute_output_and_grads(case, new_inputs)
    )


def test_exported_program_supports_forward_ad():
    case, inputs = OP_CASES["span_loss"]()
    program = export_and_reload(case, inputs)
    with forward_ad.dual_level():
        duals = [forward_ad.make_dual(x, torch.randn_like(x)) for x in inputs]
        torch.testing.assert_close(*(forward_ad.unpack_dual(run(*duals)).tangent for run in (program, case)))


@pytest.mark.parametrize(
    "padding_mask, error, message",
    [
        (torch.zeros(2, 3), ValueError, r"key_padding_mask must be \(batch, length\)"),
        (torch.zeros(2, 5).long(), TypeError, "key_padding_mask must be bool or floating point"),
    ],
)
def test_traced_program_validates_inputs(padding_mask, error, message):
    tokens = torch.randn(2, 2, 5, 8)
    program = make_fx(lambda x, mask: vgkern.attention(x, x, x, key_padding_mask=mask))(tokens, torch.zeros(2, 5))
    with pytest.raises(error, match=message):
        program(tokens, padding_mask)


def count_flops(function):
    with FlopCounterMode(display=False) as counter:
        function()
    return counter.get_total_flops()


def test_attention_flop_count_matches_torch():
    baseline, x = torch.nn.MultiheadAttention(16, 2, device=DEVICE), torch.randn(7, 3, 16, device=DEVICE)
    fused = vgkern.nn.MultiheadAttention(16, 2, device=DEVICE)
    assert count_flops(lambda: fused(x, x, x)) == count_flops(lambda: baseline(x, x, x)) > 0


def test_backward_flop_count_includes_score_recomputation():
    qkv = [torch.randn(2, 3, *size, device=DEVICE, requires_grad=True) for size in ((5, 8), (7, 8), (7, 4))]
    with sdpa_kernel(SDPBackend.MATH):
        unfused_flops = count_flops(lambda: torch.nn.functional.scaled_dot_product_attention(*qkv).sum().backward())
    assert count_flops(lambda: vgkern.attention(*qkv).sum().backward()) == unfused_flops + count_flops(
        lambda: qkv[0] @ qkv[1].mT
    )


def test_flop_counter_created_before_op_import():
    script = """
import torch, torch.utils.flop_counter, vgkern
with torch.utils.flop_counter.FlopCounterMode(display=False) as counter:
    vgkern.attention(*torch.ones(3, 1, 1, 2, 4))
print(counter.get_total_flops())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "64"


@parametrize_op_cases
def test_dispatch_mode_in_backward_only(name):
    case, inputs = OP_CASES[name]()
    output = case(inputs[0].requires_grad_(), *inputs[1:]).sum()
    expected = torch.autograd.grad(output, inputs[0], retain_graph=True)
    with FlopCounterMode(display=False):
        torch.testing.assert_close(torch.autograd.grad(output, inputs[0]), expected)
