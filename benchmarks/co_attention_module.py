"""vgkern.nn.CoAttention, against two nn.MultiheadAttention. A shape is batch x heads x clips x words x head size."""

from collections.abc import Iterator

import torch
from torch import Tensor

import vgkern
from benchmarks.attention import make_sentence_padding
from benchmarks.case import VGKERN, BenchmarkConfig, Case, Shape
from benchmarks.co_attention import PAPER_SHAPES, SWEEP_SHAPES
from benchmarks.torch_models import split_co_attention_state


def make_case(config: BenchmarkConfig, label: str, shape: Shape) -> Case:
    batch_size, num_heads, num_clips, num_words, head_dim = shape
    embed_dim = num_heads * head_dim
    fused_module = vgkern.nn.CoAttention(embed_dim, num_heads, 0.1).to(config.device, config.dtype)
    torch_modules = torch.nn.ModuleList(
        torch.nn.MultiheadAttention(embed_dim, num_heads, 0.1, batch_first=True) for _ in "xy"
    )
    for module, state_dict in zip(
        torch_modules.to(config.device, config.dtype), split_co_attention_state(fused_module.state_dict()), strict=True
    ):
        module.load_state_dict(state_dict)
    padding = make_sentence_padding(batch_size, num_words, config.device)

    def run_torch_modules(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        x_output, _ = torch_modules[0](x, y, y, padding, need_weights=False)
        y_output, _ = torch_modules[1](y, x, x, need_weights=False)
        return x_output, y_output

    valid_word_count = int((~padding).sum())
    baselines = {"torch": run_torch_modules, **config.compile_baseline("torch, compiled", run_torch_modules)}
    return Case(
        label,
        "forward + backward, dropout 0.1",
        lambda: [config.randn(batch_size, length, embed_dim).requires_grad_() for length in (num_clips, num_words)],
        {VGKERN: lambda x, y: fused_module(x, y, None, padding), **baselines},
        backward=True,
        has_dropout=True,
        parameters={VGKERN: list(fused_module.parameters())}
        | {name: list(torch_modules.parameters()) for name in baselines},
        flops=24 * embed_dim * ((batch_size * num_clips + valid_word_count) * embed_dim + num_clips * valid_word_count),
    )


def generate_cases(config: BenchmarkConfig) -> Iterator[Case]:
    for label, shape in config.select_shapes(PAPER_SHAPES, SWEEP_SHAPES).items():
        yield make_case(config, label, shape)
