import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import vgkern
from python_tests.utils.accuracy import (
    DTYPES,
    check_attention,
    compute_outputs_and_grads,
    compute_torch_attention,
    make_random_qkv,
)


@pytest.mark.all_cpu_builds
@given(
    seed=st.integers(0, 2**16),
    dtype=st.sampled_from(DTYPES),
    seqlen_q=st.integers(1, 140),
    seqlen_k=st.integers(1, 140),
    head_dims=st.sampled_from([(8, 8), (24, 40), (64, 32), (64, 64), (100, 128)]),
    has_padding=st.booleans(),
    has_attn_mask=st.booleans(),
    is_causal=st.booleans(),
    scale=st.sampled_from([None, 0.05, -0.2]),
)
def test_random_configurations_are_accurate(
    backend_config, seed, dtype, seqlen_q, seqlen_k, head_dims, has_padding, has_attn_mask, is_causal, scale
):
    torch.manual_seed(seed)
    check_attention(
        *make_random_qkv(backend_config.device, dtype, 2, 1, seqlen_q, seqlen_k, *head_dims),
        key_padding_mask=torch.rand(2, seqlen_k, device=backend_config.device) < 0.3 if has_padding else None,
        attn_mask=torch.rand(seqlen_q, seqlen_k, device=backend_config.device) < 0.8 if has_attn_mask else None,
        is_causal=is_causal,
        scale=scale,
    )


@pytest.mark.all_cpu_builds
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("seqlen_q, seqlen_k", [(1, 1), (7, 7), (25, 33), (1, 257), (129, 25), (257, 129)])
def test_partial_tile_lengths_are_accurate(backend_config, dtype, seqlen_q, seqlen_k):
    check_attention(*make_random_qkv(backend_config.device, dtype, 1, 2, seqlen_q, seqlen_k, 32))


@pytest.mark.all_cpu_builds
@pytest.mark.parametrize("head_dim, head_dim_v", [(1, 3), (8, 8), (12, 20), (48, 48), (64, 32), (80, 96), (128, 128)])
def test_head_dims_are_accurate(backend_config, head_dim, head_dim_v):
    check_attention(*make_random_qkv(backend_config.device, torch.float32, 1, 2, 19, 37, head_dim, head_dim_v))


@pytest.mark.all_cpu_builds
@pytest.mark.parametrize("seqlen_q", [1, 2, 3, 5, 8])
@pytest.mark.parametrize("head_dims", [(32, 16), (20, 48)], ids=str)
def test_small_seqlen_q_is_accurate(backend_config, seqlen_q, head_dims):
    """The CPU kernel reads long runs of keys in place. The samples have one padded range, many, and no valid key."""
    padding = torch.stack([torch.arange(130) // 10 == 2, torch.rand(130) < 0.5, torch.ones(130).bool()])
    inputs = make_random_qkv(backend_config.device, torch.float32, 3, 1, seqlen_q, 130, *head_dims)
    check_attention(*inputs, key_padding_mask=padding.to(backend_config.device))


@pytest.mark.all_cpu_builds
def test_single_key_row_has_zero_gradient(kernel_backend):
    inputs = make_random_qkv(kernel_backend.device, seqlen_q=70, seqlen_k=70)
    _, grad_query, grad_key, _ = check_attention(*inputs, window_size=(0, 0))
    assert not grad_query.any()
    assert not grad_key.any()


@pytest.mark.all_cpu_builds
def test_long_seqlen_k_is_accurate(backend_config):
    padding = torch.arange(3000, device=backend_config.device)[None] % 700 > 500
    check_attention(*make_random_qkv(backend_config.device, torch.bfloat16, 1, 1, 5, 3000), key_padding_mask=padding)


@pytest.mark.parametrize("empty_dim", ["batch_size", "num_heads", "seqlen_q", "seqlen_k"])
def test_empty_inputs_return_zeros(backend_config, empty_dim):
    inputs = make_random_qkv(backend_config.device, **{empty_dim: 0})
    padding = torch.zeros(inputs[1].shape[0], inputs[1].shape[2], dtype=torch.bool, device=backend_config.device)
    actual = compute_outputs_and_grads(
        lambda *qkv: vgkern.attention(*qkv, dropout_p=0.5, key_padding_mask=padding), inputs, torch.ones_like(inputs[0])
    )
    assert [tensor.shape for tensor in actual] == [tensor.shape for tensor in (inputs[0], *inputs)]
    assert not any(tensor.any() for tensor in actual)


def test_head_count_above_grid_y_limit(backend_config):
    if backend_config.is_interpreted:
        pytest.skip("too slow for the interpreter; tools.compile_check asserts the grid limits")
    check_attention(*make_random_qkv(backend_config.device, torch.float32, 8200, 8, 2, 3, 8))


@pytest.mark.all_cpu_builds
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("query_value", [-100.0, 100.0])
@pytest.mark.parametrize("seqlen_q", [1, 70])
def test_large_scores_are_accurate(backend_config, dtype, query_value, seqlen_q):
    # Small integers and a power-of-two scale: the scores are near 2,500 and exact in float32.
    query, key, value = make_random_qkv(backend_config.device, dtype, 1, 2, seqlen_q, 70)
    query, key = query.round(), key.round()
    query[..., 0], key[..., 0] = query_value, 100.0
    check_attention(query, key, value)


@pytest.mark.all_cpu_builds
@pytest.mark.parametrize("magnitude", [1e4, 1e12])
def test_extreme_scores_give_finite_results(backend_config, magnitude):
    query, key, value = make_random_qkv(backend_config.device, torch.float32, 1, 1, 33, 70)
    inputs, grad_output = (query * magnitude, key * magnitude, value), torch.randn_like(query)
    actual, expected = (
        compute_outputs_and_grads(vgkern.attention, inputs, grad_output),
        compute_outputs_and_grads(compute_torch_attention, inputs, grad_output),
    )
    assert all(tensor.isfinite().all() for tensor in actual)
    torch.testing.assert_close(actual[0], expected[0])
    torch.testing.assert_close(actual[3], expected[3])


@pytest.mark.all_cpu_builds
@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_all_half_precision_values_are_preserved(backend_config, dtype):
    all_values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).to(backend_config.device)
    if dtype == torch.bfloat16:
        all_values = all_values.masked_fill(all_values.abs() < torch.finfo(dtype).tiny, 0)  # subnormal in float32 too
    value = all_values[:: 31 if backend_config.is_interpreted else 1].contiguous()
    value = value[: len(value) // 128 * 128].view(-1, 1, 1, 128)
    query = torch.zeros_like(value[..., :8])
    torch.testing.assert_close(vgkern.attention(query, query, value), value, rtol=0, atol=0, equal_nan=True)


@pytest.mark.all_cpu_builds
@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
@pytest.mark.parametrize("magnitude", [1e-6, 1.0, 1e4])
def test_half_precision_output_rounds_to_nearest(backend_config, dtype, magnitude):
    value = (torch.randn(4, 1, 2, 128) * magnitude).to(backend_config.device, dtype)
    key = torch.zeros_like(value[..., :8])
    assert torch.equal(vgkern.attention(key[:, :, :1], key, value), value.float().mean(2, keepdim=True).to(dtype))


@pytest.mark.all_cpu_builds
@pytest.mark.parametrize("nan_input_index", range(3))
def test_nan_in_valid_token_propagates(backend_config, nan_input_index):
    inputs = make_random_qkv(backend_config.device)
    inputs[nan_input_index][0, 0, 3, 2] = torch.nan
    output = vgkern.attention(*inputs)
    assert output[0, 0, 3, 2].isnan()
    assert output[1].isfinite().all()


def test_tf32_follows_torch_matmul_precision(kernel_backend):
    if kernel_backend.backend != "triton":
        pytest.skip("TF32 is a GPU format")
    inputs = make_random_qkv(kernel_backend.device, head_dim=64)
    float32_output = check_attention(*inputs)[0]
    torch.set_float32_matmul_precision("high")
    try:
        error = (vgkern.attention(*inputs) - float32_output).abs().max()
    finally:
        torch.set_float32_matmul_precision("highest")
    assert 1e-5 < error < 1e-2
