"""Context-query attention, the trilinear co-attention of VSLNet and TR-DETR."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vgkern.nn.fused_dropout import apply_dropout_module, should_fuse
from vgkern.ops import backends
from vgkern.ops.attention.api import attention
from vgkern.ops.checks import check_tensor
from vgkern.ops.private_api import is_tracing_or_in_dispatch_mode


class _Sequence(NamedTuple):
    """The clips or the words of a batch."""

    values: Tensor  # (batch, length, dim)
    score_inputs: Tensor  # values after dropout, used only for the scores
    bias: Tensor | None  # (batch, length), added to the scores


class ContextQueryAttention(nn.Module):
    """Attention between clips and words, with the arguments and the state dict of VSLNet's CQAttention.

    With clips C and words Q, after dropout, the score is S[i, j] = C[i] . w4C + Q[j] . w4Q + (C[i] * w4mlu) . Q[j].
    A is its softmax over valid words, and B over valid clips. The output projects [C, AQ, C * AQ, C * A B^T C].
    """

    def __init__(self, dim: int, drop_rate: float = 0.0, device: Any = None, dtype: Any = None) -> None:
        super().__init__()
        self.w4C, self.w4Q, self.w4mlu = (
            nn.Parameter(nn.init.xavier_uniform_(torch.empty(shape, device=device, dtype=dtype)))
            for shape in ((dim, 1), (dim, 1), (1, 1, dim))
        )
        self.dropout = nn.Dropout(drop_rate)
        # Never called. It stores the output projection with the key and shape of VSLNet's checkpoints.
        self.cqa_linear: Any = nn.ModuleDict({"conv1d": nn.Conv1d(4 * dim, dim, 1, device=device, dtype=dtype)})

    def forward(
        self, context: Tensor, query: Tensor, c_mask: Tensor | None = None, q_mask: Tensor | None = None
    ) -> Tensor:
        """Return (batch, clips, dim) for `context` (batch, clips, dim) and `query` (batch, words, dim).

        As in VSLNet, `c_mask` and `q_mask` are (batch, length), with 1 or True for valid tokens.
        """
        dim = self.w4C.shape[0]
        clip_bias = _make_score_bias("context", context, "c_mask", c_mask, dim)
        word_bias = _make_score_bias("query", query, "q_mask", q_mask, dim)
        if context.shape[0] != query.shape[0]:
            raise ValueError(
                f"context and query must have equal batch sizes, got {context.shape[0]} and {query.shape[0]}"
            )
        if word_bias is not None:
            # A padded word is also a query over the clips, where a large value would overflow and make gradients NaN.
            query = query.masked_fill((word_bias == -math.inf)[..., None], 0)
        clips = _Sequence(values=context, score_inputs=apply_dropout_module(context, self.dropout), bias=clip_bias)
        words = _Sequence(values=query, score_inputs=apply_dropout_module(query, self.dropout), bias=word_bias)
        if backends.requested == "auto" and should_fuse(context) and not is_tracing_or_in_dispatch_mode():
            output = self._compute_materialized(clips, words)
            # Otherwise a padded clip contains NaN or inf, which only the kernels exclude.
            if math.isfinite(output.detach().sum(dtype=torch.float32)):
                return output
        return self._compute_with_kernels(clips, words)

    def _compute_with_kernels(self, clips: _Sequence, words: _Sequence) -> Tensor:
        """Compute the output with three calls of the attention op."""

        def run_attention(queries: Tensor, key_sequence: _Sequence, values: Tensor) -> Tensor:
            single_head_qkv = queries[:, None], key_sequence.score_inputs[:, None], values[:, None]
            return attention(*single_head_qkv, scale=1.0, key_padding_mask=key_sequence.bias).squeeze(1)

        # The softmax cancels the term that is constant along its axis, and the remainder of S is a dot product.
        word_queries = torch.addcmul(self.w4C.T, words.score_inputs, self.w4mlu)
        clip_queries = torch.addcmul(self.w4Q.T, clips.score_inputs, self.w4mlu)
        # B^T C, which avoids the clips x clips matrix A B^T.
        clip_summaries = run_attention(word_queries, clips, clips.values)
        word_output, clip_output = (
            run_attention(clip_queries, words, values) for values in (words.values, clip_summaries)
        )
        context, linear = clips.values, self.cqa_linear.conv1d
        features = torch.cat([context, word_output, context * word_output, context * clip_output], 2)
        return F.linear(features, linear.weight.squeeze(2), linear.bias)

    def _compute_materialized(self, clips: _Sequence, words: _Sequence) -> Tensor:
        """Compute the output from the materialized S, which on a CPU is faster than three attention calls."""
        context, linear, dim = clips.values, self.cqa_linear.conv1d, self.w4C.shape[0]
        word_queries = torch.addcmul(self.w4C.T, words.score_inputs, self.w4mlu)
        scores = torch.baddbmm(
            words.score_inputs @ self.w4Q, word_queries, clips.score_inputs.mT
        )  # (batch, words, clips)
        word_probs = _apply_masked_softmax(scores, words.bias, axis=1).mT  # A
        clip_summaries = torch.bmm(_apply_masked_softmax(scores, clips.bias, axis=2), context)  # B^T C
        attention_outputs = torch.bmm(word_probs, torch.cat([words.values, clip_summaries], 2))  # [AQ, A B^T C]
        products = attention_outputs.unflatten(2, (2, dim)) * context[:, :, None]

        # The projection is split by input block. (AQ)W is computed as A(QW), since words are fewer than clips.
        context_weight, word_weight, product_weight = linear.weight.squeeze(2).split([dim, dim, 2 * dim], 1)
        output = F.linear(context.flatten(0, 1), context_weight, linear.bias)
        output = torch.addmm(output, products.reshape(-1, 2 * dim), product_weight.T)
        return torch.baddbmm(output.view(context.shape), word_probs, F.linear(words.values, word_weight))


def _apply_masked_softmax(scores: Tensor, bias: Tensor | None, axis: int) -> Tensor:
    """Return the softmax of `scores` plus the (batch, length) `bias` over axis 1 or 2."""
    return (scores if bias is None else scores + bias.unsqueeze(3 - axis)).softmax(axis).to(scores.dtype)


def _make_score_bias(name: str, tokens: Tensor, mask_name: str, mask: Tensor | None, dim: int) -> Tensor | None:
    """Validate `tokens` and `mask`, and return VSLNet's additive mask with -inf wherever it makes the weight zero.

    A sample that is entirely padding keeps its finite values, and so has uniform weights as in VSLNet.
    """
    check_tensor(name, tokens)
    if tokens.dim() != 3 or tokens.shape[2] != dim:
        raise ValueError(f"{name} must be (batch, length, {dim}), got {tuple(tokens.shape)}")
    if mask is None:
        return None
    check_tensor(mask_name, mask, tokens.device)
    if mask.shape != tokens.shape[:2]:
        raise ValueError(f"{mask_name} must be (batch, length) = {tuple(tokens.shape[:2])}, got {tuple(mask.shape)}")
    bias = (mask.float() - 1) * 1e30
    return bias.masked_fill(bias < bias.amax(1, keepdim=True), -math.inf) if bias.shape[1] else bias
