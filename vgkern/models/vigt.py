"""The model of "ViGT: Proposal-free Video Grounding with Learnable Token in Transformer".

`ViGT.encode_video` and `ViGT.ground_sentences` follow the paper's equations. In shapes, B is the batch size, T the
clips per video, L the words per sentence and d the embedding dimension.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vgkern.models import fast_paths
from vgkern.models.layers import (
    PostNormBlock,
    PreNormLayer,
    SpanHead,
    add_positional_encoding,
    validate_options,
    validate_words,
    zero_padding,
)
from vgkern.models.length_bucketing import run_in_length_buckets
from vgkern.nn import CoAttention, SpanLoss
from vgkern.nn.module_checks import is_unmodified
from vgkern.ops.attention_loss.windows import make_window_mask, spans_to_windows
from vgkern.ops.spans.reference import convert_to_start_end


@dataclass(frozen=True)
class ViGTOptions:
    """ViGT's hyperparameters. The defaults are the paper's model; its tables 4 to 9 vary them."""

    width: int = 512
    heads: int = 8
    hidden: int = 2048  # hidden dimension of each feed-forward network
    layers: int = 6
    convolutions: int = 4
    kernel_size: int = 7
    dropout: float = 0.1  # in every attention
    reg_token: bool = True  # False regresses from attention-pooled clips
    feature_encoder: bool = True
    shared_encoder: bool = True
    co_attention: bool = True
    co_attention_first: bool = False
    l1_weight: float = 0.5
    overlap_weight: float = 1.0
    foreground_weight: float = 2.0

    def __post_init__(self) -> None:
        validate_options(self.width, self.heads, self.dropout)
        if self.layers < 1:
            raise ValueError(f"layers must be at least 1, got {self.layers}")
        if self.kernel_size % 2 == 0:
            raise ValueError(f"kernel_size must be odd, got {self.kernel_size}")


class ViGTOutput(NamedTuple):
    """The result of ViGT.forward."""

    spans: Tensor  # (batch, 2): normalized start and end
    foreground: Tensor  # (batch, clips): logits


class SeparableConvolution(nn.Module):
    """A depthwise convolution, a pointwise convolution and a ReLU, as in QANet."""

    def __init__(self, embed_dim: int, kernel_size: int) -> None:
        super().__init__()
        self.depthwise = nn.Conv1d(embed_dim, embed_dim, kernel_size, padding="same", groups=embed_dim, bias=False)
        self.pointwise = nn.Linear(embed_dim, embed_dim)

    def forward(self, tokens: Tensor, padding: Tensor | None) -> Tensor:
        return self.pointwise(fast_paths.convolve_depthwise(self.depthwise, zero_padding(tokens, padding))).relu()


class FeatureEncoder(nn.Module):
    """Positional encoding, convolutions and one self-attention layer over a single modality (eq. 2)."""

    def __init__(self, options: ViGTOptions) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(options.width)
        self.convolutions = nn.ModuleList(
            SeparableConvolution(options.width, options.kernel_size) for _ in range(options.convolutions)
        )
        self.layer = PreNormLayer(options.width, options.heads, options.hidden, options.dropout)

    def forward(self, tokens: Tensor, padding: Tensor | None) -> Tensor:
        tokens = add_positional_encoding(tokens)
        convolution_output = self.norm(tokens)
        for convolution in self.convolutions:
            convolution_output = convolution(convolution_output, padding)
        return self.layer(tokens + convolution_output, padding)


class CrossModalCoAttention(nn.Module):
    """Attention from clips to words and from words to clips (eq. 4 and 5)."""

    def __init__(self, options: ViGTOptions) -> None:
        super().__init__()
        self.attention = CoAttention(options.width, options.heads, options.dropout)
        self.clip_tail = PostNormBlock(options.width, options.hidden)
        self.word_tail = PostNormBlock(options.width, options.hidden)

    def forward(self, clips: Tensor, words: Tensor, word_padding: Tensor | None) -> tuple[Tensor, Tensor]:
        clip_context, word_context = self.attention(clips, words, None, word_padding)
        return self.clip_tail(clips, clip_context), self.word_tail(words, word_context)


class AttentivePooling(nn.Module):
    """Attention-weighted mean of the clips, which replaces the [REG] token in the first row of table 4."""

    def __init__(self, embed_dim: int) -> None:
        super().__init__()
        self.score = nn.Sequential(nn.Linear(embed_dim, embed_dim), nn.Tanh(), nn.Linear(embed_dim, 1, bias=False))

    def forward(self, clips: Tensor) -> Tensor:
        return (self.score(clips).softmax(1) * clips).sum(1)


class ViGT(nn.Module):
    """Predicts one sentence's span in a video. `options` are the fields of ViGTOptions."""

    def __init__(self, clip_dim: int, word_dim: int, **options: Any) -> None:
        super().__init__()
        self.options = config = ViGTOptions(**options)
        embed_dim = config.width
        self.clip_projection = nn.Linear(clip_dim, embed_dim)
        self.word_projection = nn.Linear(word_dim, embed_dim)
        # The clip encoder, followed by the word encoder if they are not shared.
        encoder_count = 0 if not config.feature_encoder else 1 if config.shared_encoder else 2
        self.encoders = nn.ModuleList(FeatureEncoder(config) for _ in range(encoder_count))
        self.co_attention = CrossModalCoAttention(config) if config.co_attention else None
        self.reg_token = nn.Parameter(torch.randn(1, 1, embed_dim)) if config.reg_token else None
        self.pooling = AttentivePooling(embed_dim) if not config.reg_token else None
        self.layers = nn.ModuleList(
            PreNormLayer(embed_dim, config.heads, config.hidden, config.dropout) for _ in range(config.layers)
        )
        self.span_head = SpanHead(embed_dim)
        self.foreground_head = nn.Linear(embed_dim, 1)
        self.span_loss = SpanLoss(l1_weight=config.l1_weight, beta=1.0, overlap_weight=config.overlap_weight)

    def forward(self, clips: Tensor, words: Tensor, word_padding: Tensor | None = None) -> ViGTOutput:
        """Predict each sentence's span and foreground logits.

        Args:
            clips: (batch, clips, clip_dim), with all videos resampled to one length.
            words: (batch, words, word_dim), padded at the end.
            word_padding: (batch, words), True at padding.
        """
        return ViGTOutput(*self._map_sentences(self.ground_sentences, words, word_padding, self.encode_video(clips)))

    def encode_video(self, clips: Tensor) -> Tensor:
        """Run the layers that are independent of the sentence, mapping (B, T, clip_dim) to (B, T, d)."""
        video = self.clip_projection(clips)  # (B, T, d)
        if self.encoders and not self.options.co_attention_first:
            video = self.encoders[0](video, None)  # eq. 3
        return video

    def make_joint_tokens(
        self, words: Tensor, word_padding: Tensor | None, video: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """Return the joint transformer's input, z_0 of eq. 6, and its padding mask."""
        sentence = self.word_projection(zero_padding(words, word_padding))  # (B, L, d)
        if self.encoders and not self.options.co_attention_first:
            sentence = self.encoders[-1](sentence, word_padding)  # eq. 3
        if self.co_attention is not None:
            video, sentence = self.co_attention(video, sentence, word_padding)  # eq. 4 and 5
        if self.encoders and self.options.co_attention_first:  # the alternative order in table 8
            video, sentence = self.encoders[0](video, None), self.encoders[-1](sentence, word_padding)

        # Words come last, so that clip positions are independent of word padding.
        reg_tokens = [] if self.reg_token is None else [self.reg_token.expand(video.shape[0], -1, -1)]
        tokens = add_positional_encoding(torch.cat([*reg_tokens, video, sentence], 1))  # (B, 1 + T + L, d)
        return tokens, None if word_padding is None else F.pad(word_padding, (len(reg_tokens) + video.shape[1], 0))

    def ground_sentences(self, words: Tensor, word_padding: Tensor | None, video: Tensor) -> ViGTOutput:
        """Predict from `words` and the `video` returned by encode_video."""
        tokens, padding = self.make_joint_tokens(words, word_padding, video)
        for layer in self.layers:
            tokens = layer(tokens, padding)  # eq. 6
        clips = tokens.narrow(1, int(self.options.reg_token), video.shape[1])  # (B, T, d)
        span_embedding = tokens[:, 0] if self.pooling is None else self.pooling(clips)  # (B, d)
        center_and_width = self.span_head(span_embedding)  # eq. 7: (B, 2)
        foreground_logits = self.foreground_head(clips)[..., 0]  # eq. 8: (B, T)
        return ViGTOutput(spans=convert_to_start_end(center_and_width), foreground=foreground_logits)

    def loss(self, output: ViGTOutput, target: Tensor) -> Tensor:
        """Compute the loss of eq. 9 to 12. `target` is (batch, 2), and the clips that it overlaps are foreground."""
        clip_count = output.foreground.shape[1]
        foreground_mask = make_window_mask(spans_to_windows(target, clip_count), clip_count)
        logits = output.foreground.to(output.spans.dtype)
        foreground_loss = F.binary_cross_entropy_with_logits(logits, foreground_mask.to(logits.dtype))
        return self.span_loss(output.spans, target) + self.options.foreground_weight * foreground_loss

    def predict(
        self, clips: Tensor, words: Tensor, word_padding: Tensor | None = None, video_of: Tensor | None = None
    ) -> Tensor:
        """Return the same spans as forward in evaluation mode, computing only [REG] in the last layer.

        `video_of` gives each sentence's row index in `clips`, so that a video is encoded once for all its sentences.
        """
        if self.training:
            raise RuntimeError("predict requires evaluation mode, got training=True; call model.eval() first")
        videos = self.encode_video(clips)
        video_of = torch.arange(videos.shape[0], device=videos.device) if video_of is None else video_of

        def predict_spans(words: Tensor, word_padding: Tensor | None, video_indices: Tensor) -> Sequence[Tensor]:
            if self.reg_token is None or not is_unmodified(self.layers[-1], PreNormLayer):
                return [self.ground_sentences(words, word_padding, videos[video_indices]).spans]
            tokens, padding = self.make_joint_tokens(words, word_padding, videos[video_indices])
            for layer in self.layers[:-1]:
                tokens = layer(tokens, padding)
            return [
                convert_to_start_end(self.span_head(fast_paths.compute_first_token(self.layers[-1], tokens, padding)))
            ]

        return self._map_sentences(predict_spans, words, word_padding, video_of)[0]

    def _map_sentences(
        self, function: Callable[..., Sequence[Tensor]], words: Tensor, word_padding: Tensor | None, video: Tensor
    ) -> Sequence[Tensor]:
        validate_words(words, word_padding, (video.shape[0], words.shape[1]))
        # Each additional bucket reads all weights again and repeats the Python overhead of every op.
        bucket_cost = 100 + 2e6 / self.options.width**2
        return run_in_length_buckets(function, words, word_padding, video, bucket_cost=bucket_cost)
