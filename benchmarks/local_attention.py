"""vgkern.attention with window_size. A shape is batch x heads x clips x window x head size.

The inputs have the strides of the outputs of ActionFormer's convolutions: the clip axis is innermost.
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import vgkern
from benchmarks.case import VGKERN, BenchmarkConfig, Case, Shape

PAPER_SHAPES = {"ActionFormer, first level": (2, 4, 2304, 19, 128), "ActionFormer, fourth level": (2, 4, 288, 19, 128)}
SWEEP_SHAPES = [
    (1, 4, 72, 9, 64),
    (16, 4, 192, 7, 64),
    (4, 8, 1000, 65, 32),
    (1, 4, 8000, 37, 128),
    (2, 2, 3000, 257, 64),
]
MODES = {"forward + backward": True, "forward": False}  # whether to run backward
BLOCK_SIZE = 32


def run_blocked_sdpa(attn_mask: Tensor, window_radius: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Run SDPA on a batch in which each sample is one block of queries, with the keys in their windows."""
    batch_size, _, num_clips, _ = query.shape

    def split_into_blocks(tokens: Tensor, halo_size: int) -> Tensor:
        padded_tokens = F.pad(tokens, (0, 0, halo_size, halo_size + -num_clips % BLOCK_SIZE)).contiguous()
        return (
            padded_tokens.unfold(2, BLOCK_SIZE + 2 * halo_size, BLOCK_SIZE)
            .permute(0, 2, 1, 4, 3)
            .flatten(0, 1)
            .contiguous()
        )

    output = F.scaled_dot_product_attention(
        split_into_blocks(query, 0),
        split_into_blocks(key, window_radius),
        split_into_blocks(value, window_radius),
        attn_mask,
    )
    return output.unflatten(0, (batch_size, -1)).transpose(1, 2).flatten(2, 3)[:, :, :num_clips]


def compute_naive_local_attention(
    valid_mask: Tensor, window_radius: int, query: Tensor, key: Tensor, value: Tensor
) -> Tensor:
    """Compute one score for each query and window offset, in ops that a compiler can fuse."""
    keys, values = (
        F.pad(tokens, (0, 0, window_radius, window_radius)).unfold(2, 2 * window_radius + 1, 1)
        for tokens in (key, value)
    )
    scores = (query[..., None] * keys).sum(3) * query.shape[3] ** -0.5
    attn_mask = F.pad(valid_mask, (window_radius, window_radius)).unfold(1, 2 * window_radius + 1, 1)[:, None]
    return (scores.masked_fill(~attn_mask, -1e4).softmax(-1)[..., None, :] * values).sum(4)


def make_case(config: BenchmarkConfig, label: str, shape: Shape, mode: str) -> Case:
    batch_size, num_heads, num_clips, window_length, head_dim = shape
    window_radius, backward, device = window_length // 2, MODES[mode], config.device
    clip_indices = torch.arange(num_clips, device=device)
    valid_mask = clip_indices < torch.linspace(num_clips, 0.8 * num_clips, batch_size, device=device)[:, None]

    def make_additive_mask(attn_mask: Tensor) -> Tensor:
        return torch.where(attn_mask, 0, -1e4).to(config.dtype)

    full_mask = make_additive_mask(
        ((clip_indices[:, None] - clip_indices).abs() <= window_radius) & valid_mask[:, None, None]
    )
    key_offsets = (
        torch.arange(BLOCK_SIZE + 2 * window_radius, device=device) - torch.arange(BLOCK_SIZE, device=device)[:, None]
    )
    valid_in_block = (
        F.pad(valid_mask, (window_radius, window_radius + -num_clips % BLOCK_SIZE))
        .unfold(1, BLOCK_SIZE + 2 * window_radius, BLOCK_SIZE)
        .flatten(0, 1)
    )
    run_blocked = functools.partial(
        run_blocked_sdpa,
        make_additive_mask((key_offsets >= 0) & (key_offsets <= 2 * window_radius) & valid_in_block[:, None, None]),
        window_radius,
    )
    providers: dict[str, Any] = {
        VGKERN: functools.partial(
            vgkern.attention, key_padding_mask=~valid_mask, window_size=(window_radius, window_radius)
        ),
        "SDPA with a sliding-window mask": lambda q, k, v: F.scaled_dot_product_attention(
            q.contiguous(), k.contiguous(), v.contiguous(), attn_mask=full_mask
        ),
        "SDPA in blocks": run_blocked,
        **config.compile_baseline("compiled SDPA in blocks", lambda *qkv: run_blocked(*qkv)),
        **config.compile_baseline(
            "compiled, naive", lambda *qkv: compute_naive_local_attention(valid_mask, window_radius, *qkv)
        ),
    }
    if config.compile_baselines and (device.type == "cuda" or not backward):
        block_mask = create_block_mask(
            lambda b, h, q, k: ((q - k).abs() <= window_radius) & valid_mask[b, k],
            batch_size,
            None,
            num_clips,
            num_clips,
            device,
        )
        (run_flex,) = config.compile_baseline(
            "", lambda q, k, v: flex_attention(q, k, v, block_mask=block_mask)
        ).values()
        # The copies are made first: inside the compiled function, they give a wrong result on a CPU.
        providers["FlexAttention"] = lambda *qkv: run_flex(*(tokens.contiguous() for tokens in qkv))
    return Case(
        label,
        mode,
        lambda: [config.randn(batch_size, num_heads, head_dim, num_clips).mT.requires_grad_(backward) for _ in "qkv"],
        providers,
        backward,
        output_masks=[valid_mask[:, None, :, None]],
        flops=(12 if backward else 4) * num_heads * int(valid_mask.sum()) * window_length * head_dim,
        bytes=(12 if backward else 4) * batch_size * num_heads * num_clips * head_dim * config.dtype.itemsize,
    )


def generate_cases(config: BenchmarkConfig) -> Iterator[Case]:
    for mode in MODES:
        for label, shape in config.select_shapes(PAPER_SHAPES, SWEEP_SHAPES).items():
            yield make_case(config, label, shape, mode)
