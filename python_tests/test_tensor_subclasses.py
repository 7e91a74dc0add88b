"""Tensor subclasses, views and layouts whose storage differs from their values: correct results or a clear error."""

import functools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.utils._pytree import tree_map_only

import vgkern
from python_tests.utils.accuracy import make_random_qkv
from python_tests.utils.op_cases import DEVICE, OP_CASES, parametrize_op_cases


class Tagged(torch.Tensor):
    """A subclass that overrides nothing."""


class Doubled(torch.Tensor):
    """A subclass whose storage holds half of each value."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            args, kwargs = tree_map_only(cls, lambda tensor: tensor * 2, (args, kwargs or {}))
            return function(*args, **kwargs)


class Wrapper(torch.Tensor):
    """A wrapper subclass, which has no storage."""

    @staticmethod
    def __new__(cls, inner_tensor):
        wrapper = torch.Tensor._make_wrapper_subclass(
            cls, inner_tensor.shape, dtype=inner_tensor.dtype, device=inner_tensor.device
        )
        wrapper.inner = inner_tensor
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(cls, lambda tensor: tensor.inner, (args, kwargs or {}))
        return function(*args, **kwargs)


TENSOR_CONVERSIONS = {
    "negated view": lambda tensor: torch._neg_view(-tensor),
    "subclass": lambda tensor: tensor.as_subclass(Tagged),
    "__torch_function__ subclass": lambda tensor: (tensor / 2).as_subclass(Doubled),
    "wrapper": Wrapper,
}


@parametrize_op_cases
@pytest.mark.parametrize("conversion", TENSOR_CONVERSIONS)
@pytest.mark.filterwarnings("ignore::vgkern.FallbackWarning")
def test_non_standard_input_matches_dense(name, conversion):
    op_case, inputs = OP_CASES[name](dropout_p=0.0)
    expected = op_case(*inputs)  # also fills the dispatch cache, which the next call must not hit
    with torch.no_grad():
        actual = op_case(TENSOR_CONVERSIONS[conversion](inputs[0]), *inputs[1:])
    torch.testing.assert_close(actual.as_subclass(torch.Tensor), expected)


@parametrize_op_cases
def test_negated_grad_output_matches_dense(name):
    op_case, inputs = OP_CASES[name]()
    output = op_case(inputs[0].requires_grad_(), *inputs[1:])
    grad_output = torch.randn_like(output)
    actual, expected = (
        torch.autograd.grad(output, inputs[0], grad, retain_graph=True)
        for grad in (TENSOR_CONVERSIONS["negated view"](grad_output), grad_output)
    )
    torch.testing.assert_close(actual, expected)


def test_efficient_zero_tensor_input():
    query, key, value = make_random_qkv(DEVICE)
    zeros = torch._efficientzerotensor(query.shape, device=DEVICE)
    torch.testing.assert_close(vgkern.attention(zeros, key, value), value.mean(2, keepdim=True).expand_as(query))


def test_freed_storage_raises():
    spans = torch.rand(4, 2, device=DEVICE)
    spans.untyped_storage().resize_(0)
    with pytest.raises((TypeError, RuntimeError), match="storage"):
        vgkern.giou_1d(spans, torch.rand(4, 2, device=DEVICE))


@pytest.mark.parametrize(
    "name", ["attention", "proposal_attention", "MultiheadAttention", "proposal_attention_loss", "span_loss"]
)
def test_sparse_tensor_raises(name):
    op_case, inputs = OP_CASES[name]()
    with pytest.raises(TypeError, match=r"(query|weights|pred) must be a dense tensor"):
        op_case(inputs[0].to_sparse(), *inputs[1:])


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged], ids=str)
def test_nested_tensor_raises(layout):
    nested_tensor = torch.nested.nested_tensor([torch.rand(2, 2), torch.rand(3, 2)], layout=layout)
    for op, name in (vgkern.giou_1d, "a"), (vgkern.proposal_attention_loss, "weights"):
        with pytest.raises(TypeError, match=f"{name} must be a dense tensor, got a nested tensor"):
            op(nested_tensor, nested_tensor)
    with pytest.raises(TypeError, match="query must be a dense tensor, got a nested tensor"):
        vgkern.attention(nested_tensor, nested_tensor, nested_tensor)


@pytest.mark.parametrize("bias", [causal_upper_left, causal_lower_right])
@pytest.mark.parametrize("seqlen_q, seqlen_k", [(3, 7), (7, 7)])
def test_causal_bias_matches_sdpa(backend_config, bias, seqlen_q, seqlen_k):
    qkv = make_random_qkv(backend_config.device, seqlen_q=seqlen_q, seqlen_k=seqlen_k)
    expected = F.scaled_dot_product_attention(*qkv, bias(seqlen_q, seqlen_k))
    torch.testing.assert_close(vgkern.attention(*qkv, bias(seqlen_q, seqlen_k)), expected)


def test_module_accepts_causal_bias():
    module, x, y = vgkern.nn.MultiheadAttention(16, 2), torch.randn(3, 2, 16), torch.randn(7, 2, 16)
    causal_mask = torch.ones(3, 7, dtype=torch.bool).triu(5)
    torch.testing.assert_close(
        module(x, y, y, attn_mask=causal_lower_right(3, 7)), module(x, y, y, attn_mask=causal_mask)
    )


def test_causal_bias_as_padding_mask_raises():
    with pytest.raises(TypeError, match="key_padding_mask must be an ordinary tensor, got a CausalBias"):
        vgkern.attention(*make_random_qkv("cpu"), key_padding_mask=causal_upper_left(2, 11))


def test_mask_subclass_with_torch_function_raises():
    with pytest.raises(TypeError, match=r"attn_mask must be an ordinary tensor.*got a Doubled"):
        vgkern.attention(*make_random_qkv("cpu"), torch.zeros(9, 11).as_subclass(Doubled))


def test_explicit_backend_rejects_subclass():
    with vgkern.backend("cpu"), pytest.raises(RuntimeError, match="is a Wrapper"):
        vgkern.giou_1d(Wrapper(torch.rand(3, 2)), torch.rand(3, 2))


def _generate_scalar_options():
    qkv, spans, windows = make_random_qkv("cpu"), torch.rand(2, 4, 2), torch.zeros(2, 9, 2).long()
    for name in "scale", "dropout_p":
        yield functools.partial(vgkern.attention, *qkv), name
        yield functools.partial(vgkern.co_attention, qkv[:1] * 3, qkv[1:2] * 3), name
        yield functools.partial(vgkern.proposal_attention, *qkv, windows), name
    for name in "l1_weight", "beta", "overlap_weight":
        yield functools.partial(vgkern.span_loss, *spans), name


@pytest.mark.parametrize("op, name", list(_generate_scalar_options()))
def test_scalar_option_requiring_grad_raises(op, name):
    with pytest.raises(TypeError, match=f"{name} must be a number, got a tensor that requires a gradient"):
        op(**{name: torch.tensor(0.5, requires_grad=True)})
    with pytest.raises(TypeError, match=f"{name} must be a number, got a tensor that requires a gradient"):
        torch.func.jvp(lambda number: op(**{name: number}), (torch.tensor(0.5),), (torch.ones(()),))
    with pytest.raises(TypeError, match=f"{name} must be a number, got list"):
        op(**{name: [0.5]})


@pytest.mark.parametrize("make_scalar", [torch.tensor, np.array])
def test_mutated_scalar_option_is_not_cached(make_scalar):
    qkv, scale = make_random_qkv("cpu"), make_scalar(0.5)
    vgkern.attention(*qkv, scale=scale)
    scale *= 2
    assert torch.equal(vgkern.attention(*qkv, scale=scale), vgkern.attention(*qkv, scale=1.0))
