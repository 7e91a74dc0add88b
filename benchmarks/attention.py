"""vgkern.attention. A shape is batch x heads x queries x keys x head size."""

import functools
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import vgkern
from benchmarks.batches import sample_word_counts
from benchmarks.case import VGKERN, BenchmarkConfig, Case, Shape
from benchmarks.dropout_rate import check_dropout_rate

PAPER_SHAPES = {
    "ViGT joint transformer": (100, 8, 161, 161, 64),
    "ViGT video encoder": (100, 8, 128, 128, 64),
    "PRVG encoder, ActivityNet": (32, 8, 256, 256, 64),
    "PRVG encoder, TACoS": (16, 8, 512, 512, 64),
    "Moment-DETR": (32, 8, 107, 107, 32),
}
UNPADDED_LABELS = ("ViGT video encoder", "PRVG encoder, ActivityNet", "PRVG encoder, TACoS")
SWEEP_SHAPES = [
    (1, 8, 8, 8, 64),
    (1, 4, 77, 77, 16),
    (256, 8, 20, 20, 32),
    (32, 8, 8, 256, 64),
    (64, 8, 1, 200, 64),
    (50, 6, 130, 25, 48),
    (4, 4, 400, 400, 128),
    (1, 8, 1024, 1024, 16),
    (1, 2, 4096, 4096, 64),
]
MODES = {  # (backward, dropout_p)
    "forward + backward, dropout 0.1": (True, 0.1),
    "forward + backward, dropout 0.125": (True, 0.125),  # cuDNN supports only multiples of 1/16
    "forward + backward": (True, 0.0),
    "forward": (False, 0.0),
}


def make_sentence_padding(batch_size: int, seqlen_k: int, device: torch.device) -> Tensor:
    """Return a padding mask [batch_size, seqlen_k] for a sentence of up to 32 words that precedes the clips."""
    num_words = min(32, seqlen_k)
    return F.pad(torch.arange(num_words) >= sample_word_counts(batch_size, 1), (0, seqlen_k - num_words)).to(device)


def make_projected_tensor(
    config: BenchmarkConfig, batch_size: int, num_heads: int, length: int, head_dim: int
) -> Tensor:
    """Return a tensor [batch_size, num_heads, length, head_dim] with the strides of a projection's output."""
    return config.randn(batch_size, length, num_heads, head_dim).transpose(1, 2).requires_grad_()


def compute_naive_attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None, dropout_p: float
) -> Tensor:
    scores = query @ key.mT * query.shape[-1] ** -0.5
    if attn_mask is not None:
        scores = scores.masked_fill(~attn_mask, -torch.inf)
    return F.dropout(scores.softmax(-1), dropout_p) @ value


def make_torch_baselines(
    config: BenchmarkConfig, padding: Tensor | None, dropout_p: float
) -> dict[str, Callable[..., Tensor]]:
    """Return baselines that take (query, key, value). Masks are converted here, outside the timed calls."""
    attn_mask = None if padding is None else ~padding[:, None, None]
    additive_mask = None if attn_mask is None else torch.where(attn_mask, 0, -torch.inf).to(config.dtype)

    def run_sdpa(*qkv: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], additive_mask, dropout_p)

    def run_sdpa_backend(backend: SDPBackend, *qkv: Tensor) -> Tensor:
        with sdpa_kernel(backend):
            return run_sdpa(*qkv)

    baselines: dict[str, Callable[..., Tensor]] = {"SDPA": run_sdpa}
    # On a CPU, the default SDPA already selects the only fused kernel if that accepts the input.
    gpu_backends = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION]
    for backend in [*gpu_backends * (config.device.type == "cuda"), SDPBackend.MATH]:
        name = backend.name.lower().removesuffix("_attention")
        baselines[f"SDPA {name}"] = functools.partial(run_sdpa_backend, backend)
    return baselines | config.compile_baseline(
        "compiled, naive", lambda q, k, v: compute_naive_attention(q, k, v, attn_mask, dropout_p)
    )


def make_specialized_baselines(
    config: BenchmarkConfig, padding: Tensor | None, dropout_p: float, seqlen_q: int, backward: bool
) -> dict[str, Any]:
    """Return FlexAttention and flash-attn, where they support the case."""
    baselines: dict[str, Any] = {}
    is_cuda = config.device.type == "cuda"
    if dropout_p == 0 and (is_cuda or not backward) and config.compile_baselines:
        block_mask = None
        if padding is not None:
            valid_mask = ~padding
            block_mask = create_block_mask(
                lambda b, h, q, k: valid_mask[b, k], len(valid_mask), None, seqlen_q, valid_mask.shape[1], config.device
            )
        baselines |= config.compile_baseline(
            "FlexAttention", lambda q, k, v: flex_attention(q, k, v, block_mask=block_mask)
        )
    if is_cuda and padding is None and importlib.util.find_spec("flash_attn"):
        from flash_attn import flash_attn_func

        def run_flash_attn(*qkv: Tensor) -> Tensor:
            return flash_attn_func(*(x.transpose(1, 2) for x in qkv), dropout_p).transpose(1, 2)

        baselines["flash-attn"] = run_flash_attn
    return baselines


def make_case(config: BenchmarkConfig, label: str, shape: Shape, mode: str) -> Case:
    batch_size, num_heads, seqlen_q, seqlen_k, head_dim = shape
    backward, dropout_p = MODES[mode]
    padding = None if label in UNPADDED_LABELS else make_sentence_padding(batch_size, seqlen_k, config.device)
    valid_key_count = batch_size * seqlen_k - (0 if padding is None else int(padding.sum()))
    token_bytes = num_heads * head_dim * config.dtype.itemsize
    return Case(
        label,
        mode,
        lambda: [
            make_projected_tensor(config, batch_size, num_heads, length, head_dim).requires_grad_(backward)
            for length in (seqlen_q, seqlen_k, seqlen_k)
        ],
        {
            VGKERN: functools.partial(vgkern.attention, dropout_p=dropout_p, key_padding_mask=padding),
            **make_torch_baselines(config, padding, dropout_p),
            **make_specialized_baselines(config, padding, dropout_p, seqlen_q, backward),
        },
        backward,
        has_dropout=dropout_p > 0,
        check_dropout=functools.partial(check_dropout_rate, padding, dropout_p) if dropout_p else None,
        flops=(12 if backward else 4) * num_heads * seqlen_q * valid_key_count * head_dim,
        bytes=(6 if backward else 2) * (batch_size * seqlen_q + valid_key_count) * token_bytes,
    )


def generate_cases(config: BenchmarkConfig) -> Iterator[Case]:
    for mode in MODES:
        for label, shape in config.select_shapes(PAPER_SHAPES, SWEEP_SHAPES).items():
            yield make_case(config, label, shape, mode)
