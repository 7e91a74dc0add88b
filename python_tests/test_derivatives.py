"""Second derivatives, forward-mode AD and torch.func, for every op and module."""

import copy

import pytest
import torch
from torch.autograd import forward_ad

import vgkern
from python_tests.utils.op_cases import DEVICE, OP_CASES, make_float64_reference, parametrize_op_cases
from python_tests.utils.profiling import record_op_names

TOLERANCES = {"rtol": 1e-3, "atol": 1e-4}


def make_scalar_loss(op_case):
    return lambda *inputs: op_case(*inputs).sin().sum()


def compute_finite_difference(function, inputs, directions, step=1e-6):
    """Return the directional derivative by a central difference in float64, without autograd."""
    upper_value, lower_value = (
        function(*(x.double() + sign * step * v.double() for x, v in zip(inputs, directions, strict=True)))
        for sign in (1, -1)
    )
    return ((upper_value - lower_value) / (2 * step)).float()


def compute_flat_grad(function, inputs, create_graph=False):
    leaves = [x if x.requires_grad else x.detach().requires_grad_() for x in inputs]
    return torch.cat(
        [grad.flatten() for grad in torch.autograd.grad(function(*leaves), leaves, create_graph=create_graph)]
    )


@parametrize_op_cases
@pytest.mark.parametrize("api", ["torch.func.jvp", "dual tensors"])
def test_jvp_matches_finite_difference(name, api):
    op_case, inputs = OP_CASES[name]()
    directions = tuple(map(torch.randn_like, inputs))
    if api == "torch.func.jvp":
        tangent = torch.func.jvp(op_case, inputs, directions)[1]
    else:
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(op_case(*map(forward_ad.make_dual, inputs, directions))).tangent
    assert tangent.any()
    torch.testing.assert_close(
        tangent, compute_finite_difference(make_float64_reference(op_case), inputs, directions), **TOLERANCES
    )


@parametrize_op_cases
def test_vmap_grad_matches_per_sample_gradients(name):
    op_case, inputs = OP_CASES[name](dropout_p=0.0)
    samples = [torch.stack([x, x * 0.9]) for x in inputs]
    actual = torch.func.vmap(torch.func.grad(make_scalar_loss(op_case)))(*samples)
    for index, sample_grad in enumerate(actual):
        expected = compute_flat_grad(make_scalar_loss(op_case), [x[index] for x in samples])[: sample_grad.numel()]
        torch.testing.assert_close(sample_grad.flatten(), expected, **TOLERANCES)


@parametrize_op_cases
def test_double_backward_matches_finite_difference(name):
    op_case, inputs = OP_CASES[name]()
    leaves, directions = [x.requires_grad_() for x in inputs], list(map(torch.randn_like, inputs))
    with record_op_names() as op_names:
        first_order_grad = compute_flat_grad(make_scalar_loss(op_case), leaves, create_graph=True)
    assert any(op.endswith("_forward") for op in op_names)
    torch.testing.assert_close(first_order_grad, compute_flat_grad(make_scalar_loss(op_case), leaves), **TOLERANCES)
    actual = compute_flat_grad(lambda *_: first_order_grad @ torch.cat([v.flatten() for v in directions]), leaves)
    expected = compute_finite_difference(
        lambda *xs: compute_flat_grad(make_scalar_loss(make_float64_reference(op_case)), xs),
        [x.detach() for x in inputs],
        directions,
    )
    torch.testing.assert_close(actual, expected, **TOLERANCES)


@parametrize_op_cases
def test_batched_gradients_match_loop(name):
    op_case, inputs = OP_CASES[name]()
    output = op_case(inputs[0].requires_grad_(), *inputs[1:])
    grad_outputs = torch.randn(3, *output.shape, device=DEVICE)
    (actual,) = torch.autograd.grad(output, inputs[0], grad_outputs, retain_graph=True, is_grads_batched=True)
    expected = [
        torch.autograd.grad(output, inputs[0], grad_output, retain_graph=True)[0] for grad_output in grad_outputs
    ]
    torch.testing.assert_close(actual, torch.stack(expected), **TOLERANCES)


@parametrize_op_cases
def test_explicit_backend_rejects_higher_order_ad(name):
    op_case, inputs = OP_CASES[name]()
    with vgkern.backend("cpu" if DEVICE == "cpu" else "triton"):
        with pytest.raises(RuntimeError, match="does not support forward-mode AD"):
            torch.func.jvp(op_case, inputs, inputs)
        with forward_ad.dual_level(), pytest.raises(RuntimeError, match="does not support forward-mode AD"):
            op_case(*map(forward_ad.make_dual, inputs, inputs))
        leaves = [x.requires_grad_() for x in inputs]
        first_order_grad = compute_flat_grad(lambda *xs: op_case(*xs).sum(), leaves, create_graph=True)
    with pytest.raises(RuntimeError, match="double backward"):
        (first_order_grad.sum() + leaves[0].sum()).backward()


@pytest.mark.parametrize("shared_inputs", ["q=k=v", "q=k", "q=v"])
def test_gradient_penalty_after_swap_matches_torch(shared_inputs):
    baseline = torch.nn.MultiheadAttention(16, 2, device=DEVICE)
    x, y = torch.randn(2, 7, 2, 16, device=DEVICE)
    x.requires_grad_()

    def compute_penalty_grads(module):
        output, weights = module(*{"q=k=v": (x, x, x), "q=k": (x, x, y), "q=v": (x, y, x)}[shared_inputs])
        (grad,) = torch.autograd.grad(output.sin().sum() + weights.square().sum(), x, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), [x, *module.parameters()])

    swapped_module = vgkern.swap(copy.deepcopy(baseline), verbose=False)
    torch.testing.assert_close(
        compute_penalty_grads(swapped_module), compute_penalty_grads(baseline), rtol=1e-4, atol=1e-4
    )


@pytest.mark.slow
def test_compiled_jvp_matches_eager():
    op_case, inputs = OP_CASES["attention"](dropout_p=0.0)

    def compute_tangent(*inputs):
        return torch.func.jvp(op_case, inputs, inputs)[1]

    torch.testing.assert_close(torch.compile(compute_tangent, backend="aot_eager")(*inputs), compute_tangent(*inputs))
