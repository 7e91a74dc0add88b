"""Layers and input validation shared by the models."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vgkern.models.fast_paths import run_in_chunks
from vgkern.nn import MultiheadAttention
from vgkern.nn.fused_dropout import apply_activation_dropout, apply_add_norm
from vgkern.nn.module_checks import is_unmodified
from vgkern.ops.precision import promote_to_float32


def validate_options(width: int, heads: int, dropout: float) -> None:
    if heads < 1 or width % heads:
        raise ValueError(f"width must be a multiple of heads, got width={width} and heads={heads}")
    if not 0 <= dropout < 1:
        raise ValueError(f"dropout must be in [0, 1), got {dropout}")


def validate_words(words: Tensor, padding: Tensor | None, leading_shape: tuple[int, ...]) -> None:
    if words.shape[:-1] != leading_shape or words.shape[-2] == 0:
        raise ValueError(
            f"words must have shape {(*leading_shape, 'word_dim')} with at least one word, got {tuple(words.shape)}"
        )
    if padding is not None and (padding.dtype != torch.bool or padding.shape != leading_shape):
        raise ValueError(
            f"word_padding must be bool with shape {leading_shape}, got {padding.dtype} {tuple(padding.shape)}"
        )


def add_positional_encoding(tokens: Tensor) -> Tensor:
    """Add sinusoids to (batch, length, embed_dim) `tokens`: sines in even columns, cosines in odd columns."""
    _, length, embed_dim = tokens.shape
    dtype = torch.promote_types(tokens.dtype, torch.float32)
    frequencies = 10000 ** (torch.arange(0, embed_dim, 2, dtype=dtype, device=tokens.device) / -embed_dim)
    angles = torch.arange(length, dtype=dtype, device=tokens.device)[:, None] * frequencies
    return tokens + torch.stack([angles.sin(), angles.cos()], -1).flatten(1)[:, :embed_dim].to(tokens.dtype)


def zero_padding(tokens: Tensor, padding: Tensor | None) -> Tensor:
    """Set the tokens where `padding` is True to zero."""
    return tokens if padding is None else tokens.masked_fill(padding[..., None], 0)


class FeedForward(nn.Module):
    """Linear, ReLU, dropout and linear."""

    def __init__(self, embed_dim: int, ffn_dim: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.expand, self.contract = nn.Linear(embed_dim, ffn_dim), nn.Linear(ffn_dim, embed_dim)
        self.dropout = dropout

    def forward(self, tokens: Tensor) -> Tensor:
        dropout_p = self.dropout if self.training else 0.0
        if not (is_unmodified(self.expand, nn.Linear) and is_unmodified(self.contract, nn.Linear)):
            return self.contract(apply_activation_dropout(self.expand(tokens), F.relu, dropout_p))
        # No hook observes the hidden activations, so they can be computed in chunks and modified in place.
        relu = F.relu if dropout_p else F.relu_
        return run_in_chunks(
            lambda rows: self.contract(apply_activation_dropout(self.expand(rows), relu, dropout_p)),
            tokens,
            ffn_dim=self.expand.out_features,
        )


class SpanHead(nn.Sequential):
    """A three-layer MLP and a sigmoid. It outputs two values in [0, 1], in at least float32."""

    def __init__(self, embed_dim: int) -> None:
        super().__init__(
            nn.Linear(embed_dim, embed_dim),
            nn.ReLU(),
            nn.Linear(embed_dim, embed_dim),
            nn.ReLU(),
            nn.Linear(embed_dim, 2),
        )

    def forward(self, input: Tensor) -> Tensor:
        return promote_to_float32(super().forward(input)).sigmoid()


class PreNormLayer(nn.Module):
    """A transformer encoder layer: ViGT eq. 6, and the last two lines of its eq. 2."""

    def __init__(self, embed_dim: int, num_heads: int, ffn_dim: int, dropout: float) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(embed_dim)
        self.attention = MultiheadAttention(embed_dim, num_heads, dropout, batch_first=True)
        self.feed_forward_norm = nn.LayerNorm(embed_dim)
        self.feed_forward = FeedForward(embed_dim, ffn_dim)

    def forward(self, tokens: Tensor, padding: Tensor | None) -> Tensor:
        normalized_tokens = self.attention_norm(tokens)
        tokens = (
            tokens
            + self.attention(normalized_tokens, normalized_tokens, normalized_tokens, padding, need_weights=False)[0]
        )
        return tokens + self.feed_forward(self.feed_forward_norm(tokens))


class PostNormBlock(nn.Module):
    """The residual, norm and feed-forward steps after attention: ViGT eq. 4 and 5, and PRVG eq. 3 and 4."""

    def __init__(self, embed_dim: int, ffn_dim: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.dropout = nn.Dropout(dropout)
        self.attention_norm = nn.LayerNorm(embed_dim)
        self.feed_forward = FeedForward(embed_dim, ffn_dim, dropout)
        self.feed_forward_norm = nn.LayerNorm(embed_dim)

    def forward(self, tokens: Tensor, attention_output: Tensor) -> Tensor:
        tokens = apply_add_norm(tokens, attention_output, self.dropout, self.attention_norm)
        return apply_add_norm(tokens, self.feed_forward(tokens), self.dropout, self.feed_forward_norm)


PostNormTail = PostNormBlock  # the class path in whole-model pickles written by vgkern 0.1.0
