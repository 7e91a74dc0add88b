import math

import pytest
import torch

import vgkern
from python_tests.utils.accuracy import (
    DTYPES,
    assert_accurate,
    check_attention,
    compute_outputs_and_grads,
    compute_torch_attention,
    make_random_qkv,
)

POSITIONS = torch.arange(200)
PADDING_PATTERNS = {
    "first tile": POSITIONS < 100,
    "middle tile": (POSITIONS >= 60) & (POSITIONS < 195),
    "last tiles": POSITIONS >= 5,
    "all but the last key": POSITIONS < 199,
    "every other key": POSITIONS % 2 == 0,
    "ViGT's joint sequence": torch.tensor([False] * 4 + [True] * 22 + [False] * 128),
}


def convert_to_additive(padding, dtype=torch.float32):
    return torch.zeros_like(padding, dtype=dtype).masked_fill(padding, -math.inf)


@pytest.mark.all_cpu_builds
@pytest.mark.parametrize("is_additive", [False, True], ids=["bool", "additive"])
@pytest.mark.parametrize("pattern", PADDING_PATTERNS)
def test_masked_key_equals_removed_key(backend_config, pattern, is_additive):
    padding_mask = PADDING_PATTERNS[pattern].to(backend_config.device)
    query, key, value = make_random_qkv(backend_config.device, torch.float32, 1, 1, 20, len(padding_mask))
    grad_output = torch.randn_like(query)
    mask = convert_to_additive(padding_mask[None]) if is_additive else padding_mask[None]
    output, grad_query, *grads = check_attention(query, key, value, grad_output, key_padding_mask=mask)
    expected = compute_outputs_and_grads(
        compute_torch_attention, (query, key[:, :, ~padding_mask], value[:, :, ~padding_mask]), grad_output
    )
    torch.testing.assert_close([output, grad_query, *(grad[:, :, ~padding_mask] for grad in grads)], expected)
    assert not any(grad[:, :, padding_mask].any() for grad in grads)


@pytest.mark.all_cpu_builds
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("mask_format", ["bool", "additive", "attn_mask"])
def test_nan_and_inf_in_padding_do_not_propagate(backend_config, dtype, mask_format):
    query, key, value = make_random_qkv(backend_config.device, dtype, 2, 1, 20, 70)
    padding = torch.rand(2, 70, device=backend_config.device) < 0.4
    options = {
        "bool": {"key_padding_mask": padding},
        "additive": {"key_padding_mask": convert_to_additive(padding, dtype)},
        "attn_mask": {"attn_mask": ~padding[:, None, None]},
    }[mask_format]
    grad_output = torch.randn_like(query)

    def run_with_padding_values(key_fill, value_fill):
        row_mask = padding[:, None, :, None]
        inputs = query, key.masked_fill(row_mask, key_fill), value.masked_fill(row_mask, value_fill)
        return compute_outputs_and_grads(lambda *qkv: vgkern.attention(*qkv, **options), inputs, grad_output)

    expected = run_with_padding_values(0, 0)
    torch.testing.assert_close(run_with_padding_values(math.nan, math.inf), expected, rtol=0, atol=0)
    torch.testing.assert_close(run_with_padding_values(-math.inf, math.nan), expected, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_fully_padded_sample_returns_zeros(backend_config, dtype):
    padding = torch.tensor([[False], [True], [False]], device=backend_config.device).expand(3, 70)
    actual = check_attention(*make_random_qkv(backend_config.device, dtype, 3, 1, 9, 70), key_padding_mask=padding)
    assert not any(tensor[1].any() for tensor in actual)


@pytest.mark.parametrize("is_additive", [False, True], ids=["bool", "additive"])
def test_fully_masked_row_returns_zeros(backend_config, is_additive):
    bool_mask = torch.rand(9, 110, device=backend_config.device) < 0.5
    bool_mask[4] = False
    mask = convert_to_additive(~bool_mask) if is_additive else bool_mask
    output, grad_query, *_ = check_attention(*make_random_qkv(backend_config.device, seqlen_k=110), attn_mask=mask)
    assert not output[:, :, 4].any()
    assert not grad_query[:, :, 4].any()


@pytest.mark.parametrize(
    "shape", [(), (35,), (20, 1), (20, 35), (3, 20, 35), (2, 1, 1, 35), (1, 3, 1, 35), (2, 3, 20, 35)]
)
@pytest.mark.parametrize("dtype", [torch.bool, torch.float32, torch.bfloat16, torch.float64], ids=str)
def test_broadcast_masks_are_accurate(backend_config, shape, dtype):
    mask = torch.randn(shape, device=backend_config.device)
    mask = mask > -0.8 if dtype == torch.bool else mask.to(dtype)
    check_attention(*make_random_qkv(backend_config.device, torch.float32, 2, 3, 20, 35), attn_mask=mask)


@pytest.mark.all_cpu_builds
def test_strided_masks_are_accurate(backend_config):
    attn_mask = torch.randn(2, 1, 75, 50, device=backend_config.device)[:, :, 3:73:2, 1:41:2].mT.expand(2, 2, 20, 35)
    padding = (torch.rand(71, 3, device=backend_config.device) < 0.3).T[1:, 1::2]
    check_attention(
        *make_random_qkv(backend_config.device, seqlen_q=20, seqlen_k=35), attn_mask=attn_mask, key_padding_mask=padding
    )


@pytest.mark.all_cpu_builds
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("mask_name", ["attn_mask", "key_padding_mask"])
@pytest.mark.parametrize("fill", ["-inf", "-1e9", "lowest"])
def test_float_masks_match_sdpa_math_backend(backend_config, dtype, mask_name, fill):
    """In a row of -1e9, float32 rounds the scores away and the softmax is uniform, so the reference is float32 too."""
    mask_dtype = torch.float32 if fill == "-1e9" else dtype
    mask = torch.zeros(2, 70, dtype=mask_dtype, device=backend_config.device)
    mask[0, 10:50] = mask[1] = torch.finfo(dtype).min if fill == "lowest" else float(fill)
    options = {mask_name: mask[:, None, None].expand(2, 1, 9, 70) if mask_name == "attn_mask" else mask}
    inputs = make_random_qkv(backend_config.device, dtype, seqlen_k=70)
    grad_output = torch.randn_like(inputs[0])
    actual = compute_outputs_and_grads(lambda *qkv: vgkern.attention(*qkv, **options), inputs, grad_output)
    baseline = compute_outputs_and_grads(lambda *qkv: compute_torch_attention(*qkv, **options), inputs, grad_output)
    expected = compute_outputs_and_grads(
        lambda *qkv: compute_torch_attention(*qkv, **options), [tensor.float() for tensor in inputs], grad_output
    )
    assert_accurate(actual, baseline, expected, dtype)


@pytest.mark.all_cpu_builds
@pytest.mark.parametrize("seqlen_q, seqlen_k", [(130, 130), (20, 140), (140, 20)])
def test_causal_with_padding_is_accurate(backend_config, seqlen_q, seqlen_k):
    padding = torch.rand(1, seqlen_k, device=backend_config.device) < 0.3
    padding[0, :2] = True
    check_attention(
        *make_random_qkv(backend_config.device, torch.float32, 1, 1, seqlen_q, seqlen_k),
        is_causal=True,
        key_padding_mask=padding,
    )


@pytest.mark.all_cpu_builds
@pytest.mark.parametrize("shape", [(70, 100), (2, 1, 100), (2, 1, 1, 100)])
def test_mask_gradients_are_accurate(backend_config, shape):
    padding = torch.randn(2, 100, device=backend_config.device)
    padding[:, 20:30] = padding[:, 60:] = -math.inf
    inputs = (
        *make_random_qkv(backend_config.device, seqlen_q=70, seqlen_k=100),
        torch.randn(shape, device=backend_config.device),
        padding,
    )
    grad_output = torch.randn_like(inputs[0])

    def compute_results(function, dtype):
        return compute_outputs_and_grads(
            lambda q, k, v, mask, padding_mask: function(q, k, v, attn_mask=mask, key_padding_mask=padding_mask),
            [tensor.to(dtype) for tensor in inputs],
            grad_output,
        )

    references = (
        compute_results(compute_torch_attention, torch.float32),
        compute_results(compute_torch_attention, torch.float64),
    )
    assert_accurate(compute_results(vgkern.attention, torch.float32), *references, torch.float32)
