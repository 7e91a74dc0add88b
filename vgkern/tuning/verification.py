"""Comparison of the configured kernels with float64. Each feature compiles to its own kernel, so each is checked."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from vgkern.ops.attention.api import ATTENTION, attention, co_attention, proposal_attention
from vgkern.ops.attention.params import Inputs, Options
from vgkern.ops.backends import backend
from vgkern.tuning.candidates import Shape

DROPOUT_P = 0.125  # every SDPA backend with dropout supports this rate exactly
# An error may be twice the reference's in the same dtype, plus this many epsilons of the largest value.
ROUNDING_FLOOR = {torch.float32: 8, torch.bfloat16: 2}


class Tensors(NamedTuple):
    query: Tensor  # [batch, heads, seqlen, head_dim], in a projection's layout
    key: Tensor
    value: Tensor
    padding: Tensor  # bool [batch, seqlen_k]


def make_tensors(shape: Shape, num_heads: int, head_dim: int, dtype: torch.dtype, device: torch.device) -> Tensors:
    """Return random inputs, with padding after a sentence of up to 32 tokens."""
    query, key, value = (
        torch.randn(shape.batch_size, seqlen, num_heads, head_dim, device=device).to(dtype).transpose(1, 2)
        for seqlen in (shape.seqlen_q, shape.seqlen_k, shape.seqlen_k)
    )
    positions = torch.arange(shape.seqlen_k, device=device)
    padding = (positions >= torch.randint(5, 25, (shape.batch_size, 1), device=device)) & (positions < 32)
    return Tensors(query.requires_grad_(), key.requires_grad_(), value.requires_grad_(), padding)


def run_padded_attention(query: Tensor, key: Tensor, value: Tensor, padding: Tensor) -> Sequence[Tensor]:
    return [attention(query, key, value, None, DROPOUT_P, key_padding_mask=padding)]


def run_outlier_query(query: Tensor, key: Tensor, value: Tensor, padding: Tensor) -> Sequence[Tensor]:
    """Run attention with a first query outside the range of "fp16x3", and return the other queries' output."""
    query = torch.cat([query[:, :, :1] * 2**20, query[:, :, 1:]], 2)
    return [run_padded_attention(query, key, value, padding)[0][:, :, 1:]]


def run_unmasked_attention(query: Tensor, key: Tensor, value: Tensor, padding: Tensor) -> Sequence[Tensor]:
    return [attention(query, key, value)]


def run_float_padding_with_weights(query: Tensor, key: Tensor, value: Tensor, padding: Tensor) -> Sequence[Tensor]:
    inputs = Inputs(query, key, value, padding=torch.where(padding, -torch.inf, 0))
    return ATTENTION(Options(dropout_p=DROPOUT_P, weights="averaged"), inputs)[:2]


def run_proposal_attention(query: Tensor, key: Tensor, value: Tensor, padding: Tensor) -> Sequence[Tensor]:
    windows = torch.tensor([1, 4], device=query.device).expand(len(query), query.shape[2], 2)
    return proposal_attention(query, key, value, windows, dropout_p=DROPOUT_P)


def run_co_attention(query: Tensor, key: Tensor, value: Tensor, padding: Tensor) -> Sequence[Tensor]:
    return co_attention([query, query, query], [key, key, value], y_padding_mask=padding, dropout_p=DROPOUT_P)


def run_attn_mask(query: Tensor, key: Tensor, value: Tensor, padding: Tensor) -> Sequence[Tensor]:
    attn_mask = torch.randn(query.shape[2], key.shape[2]).to(query.device)
    return [attention(query, key, value, attn_mask, DROPOUT_P, key_padding_mask=padding)]


def run_causal_attention(query: Tensor, key: Tensor, value: Tensor, padding: Tensor) -> Sequence[Tensor]:
    return [attention(query, key, value, None, DROPOUT_P, is_causal=True, key_padding_mask=padding)]


type Feature = Callable[[Tensor, Tensor, Tensor, Tensor], Sequence[Tensor]]


def find_accuracy_failure(
    cases: Iterable[tuple[Feature, Shape]], dtype: torch.dtype, head_dim: int, device: torch.device
) -> str | None:
    """Return a description of the first output or gradient that violates the accuracy contract, if any does."""
    for feature, shape in cases:
        tensors = make_tensors(shape._replace(batch_size=1), 2 if device.type == "cuda" else 1, head_dim, dtype, device)
        runs = ("triton", dtype), ("reference", dtype), ("reference", torch.float64)
        results = [_compute_results(feature, tensors, *run) for run in runs]
        for name, actual in results[0].items():
            baseline, expected = results[1][name], results[2][name]
            error, baseline_error = ((tensor - expected).abs().max().item() for tensor in (actual, baseline))
            rounding_floor = ROUNDING_FLOOR[dtype] * torch.finfo(dtype).eps * expected.abs().max().item()
            if not error <= (tolerance := 2 * baseline_error + rounding_floor):
                case_description = f"{feature.__name__.removeprefix('run_')} at shape {shape}"
                return f"{name} has error {error:.1e} in the case {case_description}, expected at most {tolerance:.1e}"
    return None


def _compute_results(feature: Feature, tensors: Tensors, backend_name: str, dtype: torch.dtype) -> dict[str, Tensor]:
    query, key, value = (tensor.detach().to(dtype).requires_grad_() for tensor in tensors[:3])
    torch.manual_seed(1)
    with backend(backend_name):
        outputs = feature(query, key, value, tensors.padding)
    torch.manual_seed(2)
    grad_outputs = [torch.randn(output.shape).to(tensors.query.dtype).to(output) for output in outputs]
    grads = torch.autograd.grad(outputs, (query, key, value), grad_outputs)
    named_outputs = {f"output {index}": output for index, output in enumerate(outputs)}
    return named_outputs | dict(zip(("grad_query", "grad_key", "grad_value"), grads, strict=True))
