"""vgkern.nn.MultiheadAttention against torch's, called as Moment-DETR and UniVTG call it.

The call is sequence-first, with q = k = x + position, a padding mask, and weights requested but unused. A shape is
batch x heads x length x head size.
"""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

import vgkern
from benchmarks.attention import make_sentence_padding
from benchmarks.case import VGKERN, BenchmarkConfig, Case, Shape

PAPER_SHAPES: dict[str, Shape] = {"Moment-DETR": (32, 8, 107, 32), "512 x 512": (16, 8, 512, 64)}
SWEEP_SHAPES = [(1, 8, 8, 32), (1, 8, 8, 64), (1, 4, 64, 16), (256, 8, 10, 32), (4, 8, 200, 128), (1, 8, 2304, 32)]
MODES = {"training, dropout 0.1": True, "inference": False}  # whether to train


def count_forward_flops(padding: torch.Tensor, embed_dim: int) -> int:
    """Count the FLOPs of forward. Padded tokens have query and output projections, but no key or value."""
    length, valid_count = padding.shape[1], int((~padding).sum())
    return 4 * embed_dim * ((padding.numel() + valid_count) * embed_dim + length * valid_count)


def get_provider_parameters(
    providers: Iterable[str], swapped_module: torch.nn.Module, torch_module: torch.nn.Module
) -> dict[str, Sequence[torch.Tensor]]:
    return {name: list((swapped_module if name == VGKERN else torch_module).parameters()) for name in providers}


def make_case(config: BenchmarkConfig, label: str, shape: Shape, mode: str) -> Case:
    batch_size, num_heads, length, head_dim = shape
    training = MODES[mode]
    torch_module = torch.nn.MultiheadAttention(num_heads * head_dim, num_heads, 0.1)
    torch_module.to(config.device, config.dtype).train(training)
    swapped_module = vgkern.swap(copy.deepcopy(torch_module), verbose=False)
    padding = make_sentence_padding(batch_size, length, config.device)

    def bind_padding(module: torch.nn.Module) -> Callable[..., Any]:
        return lambda query_and_key, x: module(query_and_key, query_and_key, x, key_padding_mask=padding)

    providers = {
        VGKERN: bind_padding(swapped_module),
        "torch": bind_padding(torch_module),
        **config.compile_baseline("torch, compiled", bind_padding(torch_module)),
    }
    return Case(
        label,
        mode,
        lambda: [config.randn(length, batch_size, num_heads * head_dim).requires_grad_(training) for _ in range(2)],
        providers,
        backward=training,
        has_dropout=training,
        parameters=get_provider_parameters(providers, swapped_module, torch_module) if training else {},
        backward_output_count=1,
        flops=(3 if training else 1) * count_forward_flops(padding, num_heads * head_dim),
    )


def generate_cases(config: BenchmarkConfig) -> Iterator[Case]:
    for mode in MODES:
        for label, shape in config.select_shapes(PAPER_SHAPES, SWEEP_SHAPES).items():
            yield make_case(config, label, shape, mode)
