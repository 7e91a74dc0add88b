"""vgkern.nn.ProposalAttention, against nn.MultiheadAttention plus the loss. Shapes are proposal_attention's."""

from collections.abc import Iterator

import torch
from torch import Tensor

import vgkern
from benchmarks.attention_loss import compute_sentence_losses, make_ragged_windows
from benchmarks.case import VGKERN, BenchmarkConfig, Case, Shape
from benchmarks.proposal_attention import PAPER_SHAPES, SWEEP_SHAPES


def make_case(config: BenchmarkConfig, label: str, shape: Shape) -> Case:
    batch_size, num_heads, num_sentences, num_clips, head_dim = shape
    embed_dim = num_heads * head_dim
    torch_module = torch.nn.MultiheadAttention(embed_dim, num_heads, 0.1, batch_first=True)
    torch_module.to(config.device, config.dtype)
    fused_module = vgkern.nn.ProposalAttention(embed_dim, num_heads, 0.1).to(config.device, config.dtype)
    fused_module.load_state_dict(torch_module.state_dict())
    windows = make_ragged_windows(config, batch_size, num_sentences, num_clips)

    def run_torch_module(query: Tensor, video: Tensor) -> tuple[Tensor, Tensor]:
        output, weights = torch_module(query, video, video)
        return output, compute_sentence_losses(weights, windows)

    # Multiply-adds for one video: either the clips are projected, or those projections are folded into the queries.
    unfolded_multiply_add_count = (
        2 * (num_sentences + num_clips) * embed_dim**2 + 2 * num_sentences * num_clips * embed_dim
    )
    folded_multiply_add_count = 4 * num_sentences * embed_dim**2 + 2 * num_heads * num_sentences * num_clips * embed_dim
    baselines = {"torch": run_torch_module, **config.compile_baseline("torch, compiled", run_torch_module)}
    return Case(
        label,
        "forward + backward, dropout 0.1",
        lambda: [config.randn(batch_size, length, embed_dim).requires_grad_() for length in (num_sentences, num_clips)],
        {VGKERN: lambda query, video: fused_module(query, video, video, windows), **baselines},
        backward=True,
        has_dropout=True,
        parameters={VGKERN: list(fused_module.parameters())}
        | {name: list(torch_module.parameters()) for name in baselines},
        flops=6 * batch_size * min(unfolded_multiply_add_count, folded_multiply_add_count),
    )


def generate_cases(config: BenchmarkConfig) -> Iterator[Case]:
    for label, shape in config.select_shapes(PAPER_SHAPES, SWEEP_SHAPES).items():
        yield make_case(config, label, shape)
