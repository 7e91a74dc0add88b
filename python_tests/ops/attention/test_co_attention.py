import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import vgkern
from python_tests.utils.accuracy import (
    DTYPES,
    assert_accurate,
    compute_cancellation_magnitudes,
    compute_outputs_and_grads,
    compute_torch_attention,
)


def make_qkv_triples(device, dtype=torch.float32, x_length=70, y_length=20, batch_size=2, head_dims=(16, 16, 16, 16)):
    """Return the query, key and value of x, followed by those of y."""
    x_to_y_dim, x_to_y_dim_v, y_to_x_dim, y_to_x_dim_v = head_dims
    sizes = [(x_length, dim) for dim in (x_to_y_dim, y_to_x_dim, y_to_x_dim_v)]
    sizes += [(y_length, dim) for dim in (y_to_x_dim, x_to_y_dim, x_to_y_dim_v)]
    return [torch.randn(batch_size, 2, *size).to(device, dtype) for size in sizes]


def make_fused_function(**options):
    return lambda *qkv: vgkern.co_attention(qkv[:3], qkv[3:], **options)


def make_baseline_function(x_padding_mask=None, y_padding_mask=None):
    def compute_attention(query, key, value, query_padding, key_padding):
        output = compute_torch_attention(query, key, value, key_padding_mask=key_padding)
        return output if query_padding is None else output.masked_fill(query_padding[:, None, :, None], 0)

    return lambda xq, xk, xv, yq, yk, yv: (
        compute_attention(xq, yk, yv, x_padding_mask, y_padding_mask),
        compute_attention(yq, xk, xv, y_padding_mask, x_padding_mask),
    )


def make_grad_outputs(inputs):
    return [torch.randn(*query.shape[:3], value.shape[3]).to(query) for query, value in (inputs[0::5], inputs[3:1:-1])]


def make_random_padding(inputs, sequence_index):
    return torch.rand(inputs[3 * sequence_index].shape[::2], device=inputs[0].device) < 0.4


@pytest.mark.all_cpu_builds
@given(
    seed=st.integers(0, 2**16),
    dtype=st.sampled_from(DTYPES),
    lengths=st.tuples(st.integers(1, 135), st.integers(1, 70)),
    head_dims=st.sampled_from([(16, 16, 16, 16), (64, 64, 64, 64), (24, 8, 40, 100)]),
    has_padding=st.tuples(st.booleans(), st.booleans()),
)
def test_matches_two_attention_calls(backend_config, seed, dtype, lengths, head_dims, has_padding):
    torch.manual_seed(seed)
    inputs = make_qkv_triples(backend_config.device, dtype, *lengths, 1, head_dims)
    grad_outputs = make_grad_outputs(inputs)
    x_padding, y_padding = (
        make_random_padding(inputs, sequence_index) if has_padding[sequence_index] else None
        for sequence_index in range(2)
    )
    masks = {"x_padding_mask": x_padding, "y_padding_mask": y_padding}
    baseline, expected = (
        compute_outputs_and_grads(make_baseline_function(**masks), [x.to(baseline_dtype) for x in inputs], grad_outputs)
        for baseline_dtype in (dtype, torch.float64)
    )
    _, x_query, y_key, _ = compute_cancellation_magnitudes(
        inputs[0], *inputs[4:], grad_outputs[0], key_padding_mask=y_padding
    )
    _, y_query, x_key, _ = compute_cancellation_magnitudes(
        inputs[3], *inputs[1:3], grad_outputs[1], key_padding_mask=x_padding
    )
    magnitudes = [0, 0, x_query, x_key, 0, y_query, y_key, 0]
    assert_accurate(
        compute_outputs_and_grads(make_fused_function(**masks), inputs, grad_outputs),
        baseline,
        expected,
        dtype,
        magnitudes,
    )


@pytest.mark.parametrize("is_additive", [False, True])
def test_nan_in_padding_does_not_propagate(backend_config, is_additive):
    inputs = make_qkv_triples(backend_config.device)
    grad_outputs = make_grad_outputs(inputs)
    paddings = [make_random_padding(inputs, sequence_index) for sequence_index in range(2)]
    paddings[1][0] = True  # every token of y is padding in sample 0
    row_masks = [padding[:, None, :, None] for padding in paddings]
    masks = [torch.where(padding, -math.inf, 0) if is_additive else padding for padding in paddings]
    nan_inputs = [tensor.masked_fill(row_masks[index // 3], math.nan) for index, tensor in enumerate(inputs)]
    nan_grad_outputs = [
        tensor.masked_fill(row_mask, math.nan) for tensor, row_mask in zip(grad_outputs, row_masks, strict=True)
    ]
    actual = compute_outputs_and_grads(
        make_fused_function(x_padding_mask=masks[0], y_padding_mask=masks[1]), nan_inputs, nan_grad_outputs
    )
    torch.testing.assert_close(
        actual, compute_outputs_and_grads(make_baseline_function(*paddings), inputs, grad_outputs)
    )


@pytest.mark.parametrize("output_index", [0, 1])
def test_backward_with_one_unused_output(backend_config, output_index):
    def compute_grads(function):
        leaves = [tensor.clone().requires_grad_() for tensor in inputs]
        return torch.autograd.grad(
            function(*leaves)[output_index].sum(), leaves, allow_unused=True, materialize_grads=True
        )

    inputs = make_qkv_triples(backend_config.device)
    torch.testing.assert_close(compute_grads(make_fused_function()), compute_grads(make_baseline_function()))


def test_dropout_matches_reference(kernel_backend):
    inputs = make_qkv_triples(kernel_backend.device, x_length=130, y_length=40)
    grad_outputs = make_grad_outputs(inputs)
    function = make_fused_function(
        dropout_p=0.3, x_padding_mask=make_random_padding(inputs, 0), y_padding_mask=make_random_padding(inputs, 1)
    )
    torch.manual_seed(1)
    actual = compute_outputs_and_grads(function, inputs, grad_outputs)
    torch.manual_seed(1)
    with vgkern.backend("reference"):
        torch.testing.assert_close(actual, compute_outputs_and_grads(function, inputs, grad_outputs))


def test_directions_have_independent_dropout(backend_config):
    zeros, identity = (
        torch.zeros(2, 2, 64, 8, device=backend_config.device),
        torch.eye(64, device=backend_config.device).expand(2, 2, 64, 64),
    )
    x_to_y, y_to_x = (
        (weights > 0).float() - 0.5 for weights in vgkern.co_attention(*[(zeros, zeros, identity)] * 2, dropout_p=0.5)
    )
    for products in x_to_y, y_to_x, 2 * x_to_y * y_to_x, 2 * x_to_y * y_to_x.mT:
        assert abs(products.mean()) < 4.5 * 0.5 / products.numel() ** 0.5


def test_padding_mask_gradients_match_reference(kernel_backend):
    inputs = make_qkv_triples(kernel_backend.device)
    grad_outputs = make_grad_outputs(inputs)
    inputs += [torch.randn(2, length, device=kernel_backend.device) for length in (70, 20)]

    def run_masked_co_attention(*tensors):
        return make_fused_function(x_padding_mask=tensors[6], y_padding_mask=tensors[7])(*tensors[:6])

    actual = compute_outputs_and_grads(run_masked_co_attention, inputs, grad_outputs)
    with vgkern.backend("reference"):
        torch.testing.assert_close(actual, compute_outputs_and_grads(run_masked_co_attention, inputs, grad_outputs))


@pytest.mark.parametrize("empty_dim", ["x_length", "y_length", "batch_size"])
def test_empty_inputs_return_zeros(backend_config, empty_dim):
    inputs = make_qkv_triples(backend_config.device, **{empty_dim: 0})
    assert not any(
        tensor.any()
        for tensor in compute_outputs_and_grads(make_fused_function(dropout_p=0.1), inputs, make_grad_outputs(inputs))
    )


def test_invalid_argument_raises():
    inputs = make_qkv_triples("cpu")
    with pytest.raises(TypeError, match=r"y_qkv must be a \(query, key, value\) triple"):
        vgkern.co_attention(inputs[:3], inputs[3:5])
    with pytest.raises(ValueError, match="x_qkv's query and key must share batch, heads and length"):
        vgkern.co_attention([inputs[0][:, :, :5], *inputs[1:3]], inputs[3:])
    with pytest.raises(ValueError, match=r"x_padding_mask must be .*\(2, 70\), got \(2, 20\)"):
        vgkern.co_attention(inputs[:3], inputs[3:], x_padding_mask=make_random_padding(inputs, 1))
