"""A batch-first nn.TransformerEncoderLayer, swapped against unswapped. In inference, torch uses its fast path.

The shapes are those of the multihead suite.
"""

import copy
from collections.abc import Callable, Iterator

import torch

import vgkern
from benchmarks.attention import make_sentence_padding
from benchmarks.case import VGKERN, BenchmarkConfig, Case, Shape
from benchmarks.multihead import MODES, PAPER_SHAPES, SWEEP_SHAPES, count_forward_flops, get_provider_parameters


def make_case(config: BenchmarkConfig, label: str, shape: Shape, mode: str) -> Case:
    batch_size, num_heads, length, head_dim = shape
    training, embed_dim = MODES[mode], num_heads * head_dim
    torch_layer = torch.nn.TransformerEncoderLayer(embed_dim, num_heads, 4 * embed_dim, batch_first=True)
    torch_layer.to(config.device, config.dtype).train(training)
    swapped_layer = vgkern.swap(copy.deepcopy(torch_layer), verbose=False)
    padding = make_sentence_padding(batch_size, length, config.device)

    def bind_padding(layer: torch.nn.Module) -> Callable[..., torch.Tensor]:
        return lambda tokens: layer(tokens, src_key_padding_mask=padding)

    providers = {
        VGKERN: bind_padding(swapped_layer),
        "torch": bind_padding(torch_layer),
        **config.compile_baseline("torch, compiled", bind_padding(torch_layer)),
    }
    return Case(
        label,
        mode,
        lambda: [config.randn(batch_size, length, embed_dim).requires_grad_(training)],
        providers,
        backward=training,
        has_dropout=training,
        parameters=get_provider_parameters(providers, swapped_layer, torch_layer) if training else {},
        flops=(3 if training else 1)
        * (count_forward_flops(padding, embed_dim) + 16 * batch_size * length * embed_dim**2),
    )


def generate_cases(config: BenchmarkConfig) -> Iterator[Case]:
    for mode in MODES:
        for label, shape in config.select_shapes(PAPER_SHAPES, SWEEP_SHAPES).items():
            yield make_case(config, label, shape, mode)
