"""The attention losses against their naive formulas.

A shape is batch x heads x sentences x clips. With 1 head, the input is already averaged over the heads.
"""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

import vgkern
from benchmarks.case import VGKERN, BenchmarkConfig, Case, Shape
from benchmarks.span_loss import make_ordered_spans

PAPER_SHAPES: dict[str, Shape] = {
    "PRVG, ActivityNet": (32, 8, 8, 256),
    "PRVG, TACoS": (16, 8, 8, 512),
    "PRVG, ActivityNet, averaged": (32, 1, 8, 256),
}
SWEEP_SHAPES = [(1, 1, 1, 8), (256, 4, 20, 75), (4, 8, 100, 4096)]
MODES = {  # (positionwise, from_logits)
    "proposal, from weights": (False, False),
    "proposal, from logits": (False, True),
    "position-wise, from weights": (True, False),
    "position-wise, from logits": (True, True),
}


def make_ragged_windows(config: BenchmarkConfig, batch_size: int, num_sentences: int, num_clips: int) -> Tensor:
    valid_mask = torch.arange(num_sentences) < torch.randint(min(2, num_sentences), num_sentences + 1, (batch_size, 1))
    windows = vgkern.spans_to_windows(make_ordered_spans(config, batch_size, num_sentences), num_clips)
    return windows * valid_mask[..., None].to(config.device)


def compute_sentence_losses(weights: Tensor, windows: Tensor, positionwise: bool = False) -> Tensor:
    """Return the loss of each sentence, from head-averaged weights [batch, sentences, clips]."""
    clip_indices = torch.arange(weights.shape[-1], device=weights.device)
    starts, ends = windows.unbind(-1)
    in_window = (clip_indices >= starts[..., None]) & (clip_indices < ends[..., None])
    if positionwise:
        return -(weights.float().clamp(min=1e-10).log() * in_window).sum(-1) / (ends - starts).clamp(min=1)
    return -(weights.float() * in_window).sum(-1).clamp(min=1e-10).log() * (ends > starts)


def make_case(config: BenchmarkConfig, label: str, shape: Shape, mode: str) -> Case:
    batch_size, num_heads, num_sentences, num_clips = shape
    positionwise, from_logits = MODES[mode]
    fused_loss = vgkern.positionwise_attention_loss if positionwise else vgkern.proposal_attention_loss

    def compute_naive_loss(attention: Tensor, windows: Tensor) -> Tensor:
        weights = attention.softmax(-1) if from_logits else attention
        losses = compute_sentence_losses(weights.mean(1) if num_heads > 1 else weights, windows, positionwise)
        return losses.sum() / (windows[..., 1] > windows[..., 0]).sum()

    def make_inputs() -> list[Tensor]:
        logits = config.randn(*shape).squeeze(1)
        return [
            (logits if from_logits else logits.softmax(-1)).requires_grad_(),
            make_ragged_windows(config, batch_size, num_sentences, num_clips),
        ]

    providers = {
        VGKERN: functools.partial(fused_loss, from_logits=from_logits),
        "eager": compute_naive_loss,
        **config.compile_baseline("compiled", compute_naive_loss),
    }
    return Case(
        label,
        mode,
        make_inputs,
        providers,
        backward=True,
        bytes=batch_size * num_heads * num_sentences * num_clips * config.dtype.itemsize,
    )


def generate_cases(config: BenchmarkConfig) -> Iterator[Case]:
    for mode in MODES:
        for label, shape in config.select_shapes(PAPER_SHAPES, SWEEP_SHAPES).items():
            yield make_case(config, label, shape, mode)
