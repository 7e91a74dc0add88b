"""Attention on torch's kernels, for inputs that vgkern's do not support, such as an older GPU or a large head_dim.

Masks behave as in the reference. Dropout is torch's, so its mask differs from the reference's.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from vgkern.ops.attention import reference
from vgkern.ops.attention.local_reference import attend_blockwise
from vgkern.ops.attention.params import AttentionProblem, Inputs, Options, Results, merge_heads, split_problems
from vgkern.ops.seeds import Seed


def compute_fallback(options: Options, seed: Seed, inputs: Inputs) -> Results:
    problems = split_problems(options, seed, inputs)
    # float64 is used to check derivatives of any order, and the proposal loss needs every score.
    if inputs.query.dtype == torch.float64 or inputs.windows is not None or 0 in problems[0].scores_shape:
        return reference.compute_reference(options, seed, inputs)
    return reference.merge_results(
        [attend_blockwise(problem, lambda block_problem, _: _compute_problem(block_problem)) for problem in problems]
    )


def _compute_problem(problem: AttentionProblem) -> Results:
    tensors, options = problem.tensors, problem.options
    query = reference.zero_padded_rows(tensors.query, tensors.query_padding)
    key, value = (reference.zero_padded_rows(tokens, tensors.padding) for tokens in (tensors.key, tensors.value))
    has_masks = tensors.padding is not None or tensors.mask is not None or problem.is_local
    is_only_causal = options.causal and not has_masks and options.weights == "none"
    bias, has_no_key = (None, None) if is_only_causal else _make_bias(problem)
    weights = None
    if options.weights == "none":
        output = F.scaled_dot_product_attention(
            query, key, value, bias, options.dropout_p, is_only_causal, scale=problem.scale
        )
        output = output if has_no_key is None else output.masked_fill(has_no_key, 0)
    else:
        # SDPA returns no weights, so this follows nn.MultiheadAttention.
        scores = (query * problem.scale) @ key.mT
        weights = (scores if bias is None else scores + bias).softmax(-1).to(value.dtype)
        softmax_weights = weights if has_no_key is None else weights.masked_fill(has_no_key, 0)
        dropped_weights = F.dropout(softmax_weights, options.dropout_p)
        output = dropped_weights @ value
        weights = reference.reduce_weights(
            softmax_weights if options.weights_before_dropout else dropped_weights, options
        )
    return Results(
        output=merge_heads(reference.zero_padded_rows(output, tensors.query_padding), options), weights=weights
    )


def _make_bias(problem: AttentionProblem) -> tuple[Tensor | None, Tensor | None]:
    """Return all masks as one additive bias with the smallest broadcastable shape, and which rows are fully masked."""
    zeros = problem.tensors.query.new_zeros((1, 1, 1, problem.scores_shape[3]), dtype=torch.float32)
    bias = reference.apply_masks(zeros, problem)
    if bias is zeros:
        return None, None
    # Subtracting the row maximum changes no weight. Without it, SDPA's gradients are wrong on a row of -1e9.
    row_max = bias.detach().amax(-1, keepdim=True)
    has_no_key = row_max == -math.inf
    return (bias - row_max).masked_fill(has_no_key, 0).to(problem.tensors.query.dtype), has_no_key
