"""Sliding-window attention in PyTorch ops, without a [seqlen_q, seqlen_k] matrix.

The queries are split into blocks, and each block becomes a batch element with only the keys in its windows.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from vgkern.ops.attention.params import AttentionProblem, Inputs, Results
from vgkern.ops.dropout.rng import ScoreIndices, make_score_indices

_MIN_BLOCK_SIZE = 16


def attend_blockwise(
    problem: AttentionProblem, attend: Callable[[AttentionProblem, ScoreIndices | None], Results]
) -> Results:
    """Apply `attend`, a dense implementation, blockwise. It gets the scores' original indices, for dropout."""
    window, tensors = problem.window_size, problem.tensors
    batch_size, num_heads, seqlen_q, seqlen_k = problem.scores_shape
    if window is None or not problem.is_local or 0 in problem.scores_shape:
        return attend(problem, None)
    block_size = max(_MIN_BLOCK_SIZE, window.left + window.right)
    keys_per_block, block_count = window.left + block_size + window.right, (seqlen_q + block_size - 1) // block_size
    if block_count * block_size * keys_per_block >= seqlen_q * seqlen_k:
        return attend(problem, None)

    def split_into_blocks(tokens: Tensor, *, left_padding: int, size: int) -> Tensor:
        """Reshape [batch_size, num_heads, seqlen, dim] to [batch_size * block_count, num_heads, size, dim]."""
        right_padding = (block_count - 1) * block_size + size - left_padding - tokens.shape[2]
        return (
            F.pad(tokens, (0, 0, left_padding, right_padding))
            .unfold(2, size, block_size)
            .permute(0, 2, 1, 4, 3)
            .flatten(0, 1)
        )

    device = tensors.query.device
    block_starts = (torch.arange(block_count, device=device) * block_size).repeat(batch_size).view(-1, 1, 1, 1)
    score_indices = ScoreIndices(
        head=make_score_indices(problem.scores_shape, device).head.repeat_interleave(block_count, 0),
        query=block_starts + torch.arange(block_size, device=device)[:, None],
        key=block_starts + torch.arange(-window.left, block_size + window.right, device=device),
    )
    padding = (score_indices.key < 0) | (score_indices.key >= seqlen_k)
    if tensors.padding is not None:
        block_padding = split_into_blocks(
            tensors.padding[:, None, :, None], left_padding=window.left, size=keys_per_block
        ).mT
        padding = (
            block_padding | padding
            if block_padding.dtype == torch.bool
            else block_padding.masked_fill(padding, -math.inf)
        )
    mask = None
    if tensors.mask is not None:
        indices = (
            score_indices.head // num_heads,
            score_indices.head % num_heads,
            score_indices.query,
            score_indices.key,
        )
        mask_4d = tensors.mask[(None,) * (4 - tensors.mask.dim())]
        mask = mask_4d[tuple(index.clamp(0, size - 1) for index, size in zip(indices, mask_4d.shape, strict=True))]

    inputs = Inputs(
        query=split_into_blocks(tensors.query, left_padding=0, size=block_size),
        key=split_into_blocks(tensors.key, left_padding=window.left, size=keys_per_block),
        value=split_into_blocks(tensors.value, left_padding=window.left, size=keys_per_block),
        padding=padding[:, 0, 0],
        mask=mask,
    )
    # A block's first key is window.left positions before its first query.
    options = problem.options._replace(causal=False, keys_before=0, keys_after=window.left + window.right)
    output = attend(problem._replace(tensors=inputs, options=options), score_indices).output
    return Results(output=output.unflatten(0, (batch_size, block_count)).transpose(1, 2).flatten(2, 3)[:, :, :seqlen_q])
