"""vgkern.nn.ContextQueryAttention, against torch ops. A shape is batch x clips x words x embedding size."""

from collections.abc import Iterator

import torch
from torch import Tensor

import vgkern
from benchmarks.attention import make_sentence_padding
from benchmarks.case import VGKERN, BenchmarkConfig, Case, Shape

PAPER_SHAPES = {"VSLNet": (16, 128, 20, 128), "TR-DETR": (32, 75, 32, 256)}
SWEEP_SHAPES = [
    (batch_size, num_clips, 25, embed_dim)
    for batch_size in (1, 16)
    for num_clips in (64, 512)
    for embed_dim in (128, 256)
]
MODES = {"forward": False, "forward + backward, dropout 0.2": True}  # whether to train


def make_case(config: BenchmarkConfig, label: str, shape: Shape, mode: str) -> Case:
    batch_size, num_clips, num_words, embed_dim = shape
    training = MODES[mode]
    fused_module = vgkern.nn.ContextQueryAttention(embed_dim, 0.2, config.device, config.dtype).train(training)
    valid_clips, valid_words = (
        ~make_sentence_padding(batch_size, length, config.device) for length in (num_clips, num_words)
    )
    convolution = fused_module.cqa_linear.conv1d

    def compute_weights(context: Tensor, query: Tensor) -> tuple[Tensor, Tensor]:
        context, query = fused_module.dropout(context), fused_module.dropout(query)
        scores = context @ fused_module.w4C + (query @ fused_module.w4Q).mT + (context * fused_module.w4mlu) @ query.mT
        word_weights = scores.masked_fill(~valid_words[:, None], -torch.inf).softmax(2)
        return word_weights, scores.masked_fill(~valid_clips[:, :, None], -torch.inf).softmax(1)

    def concatenate_features(context: Tensor, attended_words: Tensor, attended_clips: Tensor) -> Tensor:
        return torch.cat([context, attended_words, context * attended_words, context * attended_clips], 2)

    def run_published_order(context: Tensor, query: Tensor) -> Tensor:
        """Multiply in VSLNet's order, which creates a [clips, clips] matrix, and project with a convolution."""
        word_weights, clip_weights = compute_weights(context, query)
        return convolution(
            concatenate_features(context, word_weights @ query, word_weights @ clip_weights.mT @ context).mT
        ).mT

    def run_reordered(context: Tensor, query: Tensor) -> Tensor:
        word_weights, clip_weights = compute_weights(context, query)
        features = concatenate_features(context, word_weights @ query, word_weights @ (clip_weights.mT @ context))
        return torch.nn.functional.linear(features, convolution.weight.squeeze(2), convolution.bias)

    providers = {
        VGKERN: lambda context, query: fused_module(context, query, valid_clips, valid_words),
        "eager, as published": run_published_order,
        "eager, reordered": run_reordered,
        **config.compile_baseline("compiled", run_reordered),
    }
    return Case(
        label,
        mode,
        lambda: [
            config.randn(batch_size, length, embed_dim).requires_grad_(training) for length in (num_clips, num_words)
        ],
        providers,
        backward=training,
        has_dropout=training,
        parameters={name: list(fused_module.parameters()) for name in providers if training},
        flops=(3 if training else 1) * 2 * batch_size * embed_dim * num_clips * (4 * embed_dim + 4 * num_words),
    )


def generate_cases(config: BenchmarkConfig) -> Iterator[Case]:
    for mode in MODES:
        for label, shape in config.select_shapes(PAPER_SHAPES, SWEEP_SHAPES).items():
            yield make_case(config, label, shape, mode)
