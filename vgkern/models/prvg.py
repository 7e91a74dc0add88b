"""The model of "End-to-End Dense Video Grounding via Parallel Regression".

`PRVG.forward` follows the paper's equations. In shapes, B is the batch size, N the clips per video, K the sentences
per paragraph and d the embedding dimension.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vgkern.models.layers import (
    PostNormBlock,
    SpanHead,
    add_positional_encoding,
    validate_options,
    validate_words,
    zero_padding,
)
from vgkern.models.length_bucketing import run_in_length_buckets
from vgkern.nn import MultiheadAttention, ProposalAttention, SpanLoss
from vgkern.ops.attention_loss.windows import spans_to_windows
from vgkern.ops.checks import check_choice
from vgkern.ops.precision import disable_autocast
from vgkern.ops.reduction import reduce_rows
from vgkern.ops.spans.params import OVERLAPS

ATTENTION_LOSSES = ("proposal", "positionwise", "none")


@dataclass(frozen=True)
class PRVGOptions:
    """PRVG's hyperparameters. The defaults are the paper's model; its table 3 varies `attention_loss`."""

    width: int = 512
    heads: int = 8
    hidden: int = 4096  # hidden dimension of each feed-forward network
    lstm_layers: int = 3
    dropout: float = 0.1
    l1_weight: float = 2.0
    overlap_weight: float = 2.0
    overlap: str = field(default="giou", metadata={"choices": OVERLAPS})
    attention_loss: str = field(default="proposal", metadata={"choices": ATTENTION_LOSSES})
    attention_weight: float = 1.0

    def __post_init__(self) -> None:
        validate_options(self.width, self.heads, self.dropout)
        check_choice("overlap", self.overlap, OVERLAPS)
        check_choice("attention_loss", self.attention_loss, ATTENTION_LOSSES)


class PRVGOutput(NamedTuple):
    """The result of PRVG.forward."""

    spans: Tensor  # (batch, sentences, 2): normalized start and end
    valid_mask: Tensor  # (batch, sentences): False at a padded sentence
    attention_loss: Tensor | None  # (batch, sentences), if forward was given the target


class SentenceEncoder(nn.Module):
    """Encodes a sentence as the LSTM state after its last word (section 3.2)."""

    def __init__(self, word_dim: int, options: PRVGOptions) -> None:
        super().__init__()
        self.lstm = nn.LSTM(word_dim, options.width, options.lstm_layers, batch_first=True)

    def forward(self, words: Tensor, padding: Tensor) -> Tensor:
        """Map (sentences, words, word_dim) to (sentences, d). The LSTM is unidirectional, so padding has no effect."""
        # Each LSTM step of a bucket reads all weights, which costs about as much as 16 more sentences.
        return run_in_length_buckets(self._compute_last_states, words, padding, bucket_cost=16 * 16)[0]

    def _compute_last_states(self, words: Tensor, padding: Tensor) -> list[Tensor]:
        # Under autocast, cuDNN's LSTM uses float16, where its gradients underflow, and oneDNN's may be unsupported.
        with disable_autocast(words.device):
            states, _ = self.lstm(zero_padding(words, padding).to(self.lstm.weight_ih_l0.dtype))  # type: ignore[arg-type]
        last_word_indices = ((~padding).sum(1) - 1).clamp(min=0)
        return [states[torch.arange(states.shape[0], device=states.device), last_word_indices]]


class ContextEncoder(nn.Module):
    """One self-attention layer over clips or sentences (eq. 3)."""

    def __init__(self, options: PRVGOptions) -> None:
        super().__init__()
        self.attention = MultiheadAttention(options.width, options.heads, options.dropout, batch_first=True)
        self.tail = PostNormBlock(options.width, options.hidden, options.dropout)
        self.norm = nn.LayerNorm(options.width)

    def forward(self, tokens: Tensor, padding: Tensor | None) -> Tensor:
        tokens = add_positional_encoding(tokens)
        return self.norm(self.tail(tokens, self.attention(tokens, tokens, tokens, padding, need_weights=False)[0]))


class Decoder(nn.Module):
    """Cross-attention from sentence queries to clips, without self-attention (eq. 4)."""

    def __init__(self, options: PRVGOptions) -> None:
        super().__init__()
        loss = "positionwise" if options.attention_loss == "positionwise" else "proposal"
        self.attention = ProposalAttention(options.width, options.heads, options.dropout, loss=loss)
        self.tail = PostNormBlock(options.width, options.hidden, options.dropout)
        self.norm = nn.LayerNorm(options.width)

    def forward(self, sentences: Tensor, clips: Tensor, windows: Tensor | None) -> tuple[Tensor, Tensor | None]:
        sentences = add_positional_encoding(sentences)
        attention_output, loss = self.attention(sentences, clips, clips, windows)
        return self.norm(self.tail(sentences, attention_output)), loss


class PRVG(nn.Module):
    """Predicts the spans of all sentences of a paragraph in parallel. `options` are the fields of PRVGOptions."""

    def __init__(self, clip_dim: int, word_dim: int, **options: Any) -> None:
        super().__init__()
        self.options = config = PRVGOptions(**options)
        self.clip_projection = nn.Linear(clip_dim, config.width)
        self.sentence_encoder = SentenceEncoder(word_dim, config)
        self.video_encoder = ContextEncoder(config)
        self.paragraph_encoder = ContextEncoder(config)
        self.decoder = Decoder(config)
        self.span_head = SpanHead(config.width)
        self.span_loss = SpanLoss(
            l1_weight=config.l1_weight, overlap_weight=config.overlap_weight, overlap=config.overlap
        )

    def forward(self, clips: Tensor, words: Tensor, word_padding: Tensor, target: Tensor | None = None) -> PRVGOutput:
        """Predict each sentence's span and, given `target`, its attention loss.

        Args:
            clips: (batch, clips, clip_dim), with all videos resampled to one length.
            words: (batch, sentences, words, word_dim), in paragraph order; both axes are padded at the end.
            word_padding: (batch, sentences, words), True at padding. A padded sentence is all padding.
            target: (batch, sentences, 2), normalized start and end. Required for the attention loss.
        """
        validate_words(words, word_padding, (clips.shape[0], *words.shape[1:3]))
        valid_mask = ~word_padding[:, :, 0]  # (B, K)
        sentences = self.sentence_encoder(words.flatten(0, 1), word_padding.flatten(0, 1))  # section 3.2: (B * K, d)
        sentences = self.paragraph_encoder(sentences.unflatten(0, valid_mask.shape), ~valid_mask)  # eq. 3: (B, K, d)
        video = self.video_encoder(self.clip_projection(F.normalize(clips, dim=-1)), None)  # eq. 3: (B, N, d)
        windows = None  # the clip range of each target span, used only by the attention loss
        if target is not None and self.options.attention_loss != "none":
            windows = spans_to_windows(target, clips.shape[1]) * valid_mask[..., None]  # (B, K, 2)
        decoder_output, attention_loss = self.decoder(sentences, video, windows)  # eq. 4 and 8: (B, K, d) and (B, K)
        return PRVGOutput(spans=self.span_head(decoder_output), valid_mask=valid_mask, attention_loss=attention_loss)

    def loss(self, output: PRVGOutput, target: Tensor) -> Tensor:
        """Compute the loss of eq. 5 to 8, averaged over the batch's valid sentences."""
        regression_loss = self.span_loss(output.spans, target, output.valid_mask)
        if self.options.attention_loss == "none":
            return regression_loss
        if output.attention_loss is None:
            raise ValueError("output.attention_loss is None, expected a tensor; pass target to forward as well")
        return regression_loss + self.options.attention_weight * reduce_rows(
            output.attention_loss, output.valid_mask, "mean"
        )
