"""Attention in PyTorch ops: the reference implementation, which specifies the kernels."""

import math

import torch
from torch import Tensor

from vgkern.ops.attention.local_reference import attend_blockwise
from vgkern.ops.attention.params import (
    NO_LIMIT,
    AttentionProblem,
    Inputs,
    Options,
    Results,
    merge_heads,
    split_problems,
)
from vgkern.ops.attention_loss.reference import compute_safe_softmax, compute_window_log_prob
from vgkern.ops.dropout import rng
from vgkern.ops.precision import disable_autocast
from vgkern.ops.seeds import Seed


def compute_reference(options: Options, seed: Seed, inputs: Inputs) -> Results:
    return merge_results(
        [attend_blockwise(problem, _compute_problem) for problem in split_problems(options, seed, inputs)]
    )


def merge_results(problem_results: list[Results]) -> Results:
    x_to_y, *y_to_x = problem_results
    return x_to_y._replace(y_output=y_to_x[0].output) if y_to_x else x_to_y


def _compute_problem(problem: AttentionProblem, score_indices: rng.ScoreIndices | None) -> Results:
    tensors, options = problem.tensors, problem.options
    query, key = zero_padded_rows(tensors.query, tensors.query_padding), zero_padded_rows(tensors.key, tensors.padding)
    scores = apply_masks(matmul_in_float32(query, key.mT) * problem.scale, problem)
    softmax_weights = compute_safe_softmax(scores)
    dropped_weights = rng.apply_attention_dropout(
        softmax_weights, problem.seed, options.dropout_p, problem.direction, score_indices
    )
    output = zero_padded_rows(
        matmul_in_float32(dropped_weights, zero_padded_rows(tensors.value, tensors.padding)), tensors.query_padding
    )
    weights = softmax_weights if options.weights_before_dropout else dropped_weights
    return Results(
        output=merge_heads(output.to(query.dtype), options),
        weights=None if options.weights == "none" else reduce_weights(weights, options).to(query.dtype),
        window_log_prob=None if tensors.windows is None else compute_window_log_prob(scores, tensors.windows),
    )


def reduce_weights(weights: Tensor, options: Options) -> Tensor:
    return weights.mean(1) if options.weights == "averaged" else weights


def apply_masks(scores: Tensor, problem: AttentionProblem) -> Tensor:
    """Add the float masks to `scores`, which broadcasts to problem.scores_shape, and set masked scores to -inf."""
    scores = apply_key_padding_mask(scores, problem.tensors.padding)
    if problem.tensors.mask is not None:
        scores = _apply_mask(scores, problem.tensors.mask)
    options = problem.options
    if options.causal or problem.is_local:
        is_visible = torch.ones(problem.scores_shape[2:], dtype=torch.bool, device=scores.device)
        if options.causal or options.keys_after != NO_LIMIT:
            is_visible = is_visible.tril(0 if options.causal else options.keys_after)
        if options.keys_before != NO_LIMIT:
            is_visible = is_visible.triu(-options.keys_before)
        scores = _apply_mask(scores, is_visible)
    return scores


def apply_key_padding_mask(scores: Tensor, key_padding_mask: Tensor | None) -> Tensor:
    if key_padding_mask is None:
        return scores
    return _apply_mask(
        scores, (~key_padding_mask if key_padding_mask.dtype == torch.bool else key_padding_mask)[:, None, None, :]
    )


def zero_padded_rows(tensor: Tensor, padding_mask: Tensor | None) -> Tensor:
    """Zero the padded tokens of `tensor`, so that NaN in them does not propagate."""
    if padding_mask is None:
        return tensor
    is_padded = padding_mask if padding_mask.dtype == torch.bool else padding_mask == -math.inf
    return tensor.masked_fill(is_padded[:, None, :, None], 0)


def matmul_in_float32(left: Tensor, right: Tensor) -> Tensor:
    """Return left @ right in float32, or in float64 for float64 inputs, regardless of autocast."""
    dtype = torch.promote_types(left.dtype, torch.float32)
    with disable_autocast(left.device):
        return left.to(dtype) @ right.to(dtype)


def _apply_mask(scores: Tensor, mask: Tensor) -> Tensor:
    if mask.dtype == torch.bool:
        return scores.masked_fill(~mask, -math.inf)
    return (scores + mask.to(scores.dtype)).masked_fill(mask == -math.inf, -math.inf)
