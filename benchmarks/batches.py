"""Synthetic batches for the models, with sentence lengths and counts close to ActivityNet's."""

import torch
from torch import Tensor


def sample_word_counts(*shape: int) -> Tensor:
    """Sample sentence lengths. ActivityNet's have a mean of 13.5 words and a maximum of 73."""
    return torch.empty(shape).log_normal_(2.5, 0.43).round().clamp(1, 73).long()


def _make_batch(word_counts: Tensor, num_clips: int, clip_dim: int, word_dim: int) -> list[Tensor]:
    padding = torch.arange(int(word_counts.max())) >= word_counts[..., None]
    words = torch.randn(*padding.shape, word_dim).masked_fill(padding[..., None], 0)
    clips = torch.randn(len(word_counts), num_clips, clip_dim)
    return [clips, words, padding, torch.rand(*word_counts.shape, 2).sort().values]


def make_vigt_batch(batch_size: int, num_clips: int, clip_dim: int, word_dim: int) -> list[Tensor]:
    """Return the clips, the words, their padding mask and the target spans, with one sentence for each video."""
    return _make_batch(sample_word_counts(batch_size), num_clips, clip_dim, word_dim)


def make_prvg_batch(batch_size: int, num_clips: int, clip_dim: int, word_dim: int) -> list[Tensor]:
    """Return the tensors of `make_vigt_batch`, with 2 to 8 sentences for each video and 3.5 on average."""
    sentence_counts = (1 + torch.empty(batch_size, 1).geometric_(0.4)).clamp(max=8)
    valid_mask = torch.arange(int(sentence_counts.max())) < sentence_counts
    return _make_batch(sample_word_counts(*valid_mask.shape) * valid_mask, num_clips, clip_dim, word_dim)
