"""Faster equivalents of single layers. Results differ from the standard computation only by rounding."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vgkern.nn import MultiheadAttention
from vgkern.nn.folding import compute_folded_attention
from vgkern.nn.module_checks import is_unmodified
from vgkern.ops.attention.params import Inputs

# Above 32 MiB, glibc maps new pages for every allocation. Smaller chunks also lower backward's peak memory.
_MAX_CHUNK_ELEMENTS = 7 * 2**20


def compute_first_token(layer: Any, tokens: Tensor, padding: Tensor | None) -> Tensor:
    """Return a PreNormLayer's evaluation output for token 0. With one query, keys and values need no projection."""
    if not is_unmodified(layer.attention, MultiheadAttention):
        return layer(tokens, padding)[:, 0]
    normalized_tokens = layer.attention_norm(tokens)
    attention_output, _ = compute_folded_attention(
        layer.attention, Inputs(normalized_tokens[:, :1], normalized_tokens, normalized_tokens, padding=padding)
    )
    first_token = tokens[:, 0] + attention_output[:, 0]
    return first_token + layer.feed_forward(layer.feed_forward_norm(first_token))


def run_in_chunks(function: Callable[[Tensor], Tensor], tokens: Tensor, ffn_dim: int) -> Tensor:
    """Apply a token-wise `function` to (..., embed_dim) `tokens`, in chunks of rows on a CPU.

    `function` receives a matrix, and allocates `ffn_dim` intermediate elements per row.
    """
    rows = tokens.flatten(0, -2)
    rows_per_chunk = max(_MAX_CHUNK_ELEMENTS // ffn_dim, 1)
    if not rows.is_cpu or torch.compiler.is_compiling() or len(rows) <= rows_per_chunk:
        return function(rows).view(tokens.shape)
    return torch.cat([function(chunk) for chunk in rows.chunk(-(-len(rows) // rows_per_chunk))]).view(tokens.shape)


def convolve_depthwise(convolution: nn.Conv1d, tokens: Tensor) -> Tensor:
    """Convolve (batch, length, embed_dim) `tokens` as a channels-last image of height 1, which avoids a copy."""
    if not is_unmodified(convolution, nn.Conv1d):
        return convolution(tokens.mT).mT
    image = tokens.mT[:, :, None]
    return F.conv2d(image, convolution.weight[:, :, None], padding="same", groups=convolution.groups)[:, :, 0].mT
