"""Accuracy criterion of the ops, with torch's attention as the baseline."""

import math

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import vgkern

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
# In units of the dtype's epsilon times the magnitude of the values. Half precision rounds the weights and the output;
# float32 also accumulates head_dim products at its own precision.
ROUNDING_FLOOR = {torch.float32: 8, torch.float16: 1, torch.bfloat16: 1}


def make_random_qkv(
    device, dtype=torch.float32, batch_size=2, num_heads=2, seqlen_q=9, seqlen_k=11, head_dim=16, head_dim_v=None
):
    sizes = (seqlen_q, head_dim), (seqlen_k, head_dim), (seqlen_k, head_dim_v or head_dim)
    return [torch.randn(batch_size, num_heads, *size).to(device, dtype) for size in sizes]


def compute_outputs_and_grads(function, inputs, grad_outputs):
    """Return the outputs of function(*inputs), followed by the gradient of each input."""
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    outputs = function(*inputs)
    if isinstance(outputs, torch.Tensor):
        outputs, grad_outputs = [outputs], [grad_outputs]
    grad_outputs = [grad.to(output.dtype) for grad, output in zip(grad_outputs, outputs, strict=True)]
    return [*(output.detach() for output in outputs), *torch.autograd.grad(outputs, inputs, grad_outputs)]


def assert_accurate(actual_values, baseline_values, expected_values, dtype, magnitudes=None):
    """Assert that the error against float64 is at most twice the baseline's error plus a rounding floor."""
    for index, (actual, baseline, expected) in enumerate(
        zip(actual_values, baseline_values, expected_values, strict=True)
    ):
        assert (actual.shape, actual.dtype) == (baseline.shape, baseline.dtype)
        if actual.numel() == 0:
            continue
        error, baseline_error = ((tensor.double() - expected).abs().max().item() for tensor in (actual, baseline))
        magnitude = max(expected.abs().max().item(), magnitudes[index] if magnitudes else 0)
        tolerance = 2 * baseline_error + ROUNDING_FLOOR[dtype] * torch.finfo(dtype).eps * magnitude
        assert error <= tolerance, f"tensor {index} has error {error:.3g}, expected at most {tolerance:.3g}"


def make_additive_mask(query, key, attn_mask=None, is_causal=False, key_padding_mask=None, window_size=None):
    """Combine the masks into one additive mask [batch, heads, seqlen_q, seqlen_k]."""
    additive_mask = query.new_zeros(
        *query.shape[:3], key.shape[2], dtype=torch.promote_types(query.dtype, torch.float32)
    )
    masks = [attn_mask, torch.ones_like(additive_mask, dtype=torch.bool).tril() if is_causal else None]
    if key_padding_mask is not None:
        masks.append((~key_padding_mask if key_padding_mask.dtype == torch.bool else key_padding_mask)[:, None, None])
    if window_size is not None:
        left, right = (math.inf if side in (None, -1) else side for side in window_size)
        distance = (
            torch.arange(key.shape[2], device=key.device) - torch.arange(query.shape[2], device=key.device)[:, None]
        )
        masks.append((distance >= -left) & (distance <= right))
    for mask in masks:
        if mask is not None:
            additive_mask = (
                additive_mask.masked_fill(~mask, -math.inf)
                if mask.dtype == torch.bool
                else additive_mask + mask.to(additive_mask.dtype)
            )
    return additive_mask


def compute_torch_attention(query, key, value, scale=None, **masks):
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(query, key, value, make_additive_mask(query, key, **masks), scale=scale)


def compute_cancellation_magnitudes(query, key, value, grad_output, scale=None, **masks):
    """Return the magnitudes at which (output, grad_query, grad_key, grad_value) are rounded, for assert_accurate.

    A score's gradient is the difference of two sums of grad_output * value, so its error scales with those sums.
    grad_query accumulates these errors along a row of weights, and grad_key along a column.
    """
    if 0 in (grad_output.numel(), value.numel()):
        return None
    query_rms, key_rms, value_rms, grad_output_rms = (
        x.double().square().mean((0, 1, 2)).sqrt() for x in (query, key, value, grad_output)
    )
    scale = scale or query.shape[3] ** -0.5
    grad_score_magnitude = (value_rms * grad_output_rms).norm().item() * abs(scale)
    weights = (
        (query.double() @ key.double().mT * scale + make_additive_mask(query, key, **masks)).softmax(-1).nan_to_num()
    )
    max_row_norm, max_column_norm = (weights.norm(dim=axis).max().item() for axis in (3, 2))
    return [
        0,
        grad_score_magnitude * max_row_norm * key_rms.max().item(),
        grad_score_magnitude * max_column_norm * query_rms.max().item(),
        0,
    ]


def check_attention(query, key, value, grad_output=None, **options):
    """Assert that vgkern.attention's output and gradients are accurate, and return them."""
    inputs = query, key, value
    if grad_output is None:
        grad_output = torch.randn(*query.shape[:3], value.shape[3]).to(query)
    actual = compute_outputs_and_grads(lambda *qkv: vgkern.attention(*qkv, **options), inputs, grad_output)
    baseline, expected = (
        compute_outputs_and_grads(
            lambda *qkv: compute_torch_attention(*qkv, **options), [tensor.to(dtype) for tensor in inputs], grad_output
        )
        for dtype in (query.dtype, torch.float64)
    )
    assert_accurate(
        actual, baseline, expected, query.dtype, compute_cancellation_magnitudes(*inputs, grad_output, **options)
    )
    return actual
