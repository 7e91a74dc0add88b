"""vgkern.proposal_attention. A shape is batch x heads x sentences x clips x head size."""

from collections.abc import Iterator

import torch.nn.functional as F
from torch import Tensor

import vgkern
from benchmarks.attention import make_projected_tensor
from benchmarks.attention_loss import compute_sentence_losses, make_ragged_windows
from benchmarks.case import VGKERN, BenchmarkConfig, Case, Shape

PAPER_SHAPES: dict[str, Shape] = {
    "PRVG, ActivityNet": (32, 8, 8, 256, 64),
    "PRVG, TACoS": (16, 8, 8, 512, 64),
}
SWEEP_SHAPES = [(1, 8, 1, 8, 64), (64, 8, 10, 75, 32), (8, 4, 200, 300, 16), (2, 8, 16, 4096, 128)]


def make_case(config: BenchmarkConfig, label: str, shape: Shape) -> Case:
    batch_size, num_heads, num_sentences, num_clips, head_dim = shape
    windows = make_ragged_windows(config, batch_size, num_sentences, num_clips)

    def compute_naive_attention(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        weights = (query * head_dim**-0.5 @ key.mT).softmax(-1)
        return F.dropout(weights, 0.1) @ value, compute_sentence_losses(weights.mean(1), windows)

    return Case(
        label,
        "forward + backward, dropout 0.1",
        lambda: [
            make_projected_tensor(config, batch_size, num_heads, length, head_dim)
            for length in (num_sentences, num_clips, num_clips)
        ],
        {
            VGKERN: lambda q, k, v: vgkern.proposal_attention(q, k, v, windows, dropout_p=0.1),
            "eager": compute_naive_attention,
            **config.compile_baseline("compiled", compute_naive_attention),
        },
        backward=True,
        has_dropout=True,
        flops=12 * batch_size * num_heads * num_sentences * num_clips * head_dim,
        bytes=6 * batch_size * num_heads * (num_sentences + num_clips) * head_dim * config.dtype.itemsize,
    )


def generate_cases(config: BenchmarkConfig) -> Iterator[Case]:
    for label, shape in config.select_shapes(PAPER_SHAPES, SWEEP_SHAPES).items():
        yield make_case(config, label, shape)
