"""Allocation of the attention kernels' results."""

import torch
from torch import Tensor

from vgkern.ops.attention.params import (
    QKV_FIELDS,
    AttentionProblem,
    Gradients,
    Inputs,
    Options,
    Results,
    split_problems,
)
from vgkern.ops.strides import new_empty_like


def allocate_results(options: Options, inputs: Inputs) -> Results:
    x_to_y, *y_to_x = split_problems(options, None, inputs)
    batch_size, num_heads, seqlen_q, _ = x_to_y.scores_shape
    return Results(
        output=_allocate_output(x_to_y),
        weights=allocate_weights(x_to_y),
        window_log_prob=None
        if inputs.windows is None
        else inputs.query.new_empty((batch_size, num_heads, seqlen_q), dtype=torch.float32),
        softmax_stats=_allocate_softmax_stats(x_to_y),
        y_output=_allocate_output(y_to_x[0]) if y_to_x else None,
        y_softmax_stats=_allocate_softmax_stats(y_to_x[0]) if y_to_x else None,
    )


def _allocate_output(problem: AttentionProblem) -> Tensor:
    """Allocate the output in the query's dimension order, so that the output projection needs no copy."""
    query, head_dim_v = problem.tensors.query, problem.tensors.value.shape[3]
    batch_size, num_heads, seqlen_q, _ = query.shape
    embed_dim = num_heads * head_dim_v
    if problem.options.heads:
        return query.new_empty(
            (batch_size, seqlen_q, embed_dim) if problem.options.batch_first else (seqlen_q, batch_size, embed_dim)
        )
    batch_stride, head_stride, query_stride, _ = query.stride()
    if problem.is_local and query_stride == 1:  # from a convolution, as in ActionFormer
        strides = embed_dim * seqlen_q, head_dim_v * seqlen_q, 1, seqlen_q
        return query.new_empty_strided((batch_size, num_heads, seqlen_q, head_dim_v), strides)
    if not 0 < head_stride < query_stride:
        return query.new_empty((batch_size, num_heads, seqlen_q, head_dim_v))
    is_sequence_first = 0 < batch_stride < query_stride
    strides = (
        (embed_dim, head_dim_v, batch_size * embed_dim, 1)
        if is_sequence_first
        else (seqlen_q * embed_dim, head_dim_v, embed_dim, 1)
    )
    return query.new_empty_strided((batch_size, num_heads, seqlen_q, head_dim_v), strides)


def _allocate_softmax_stats(problem: AttentionProblem) -> Tensor:
    batch_size, num_heads, seqlen_q, _ = problem.scores_shape
    stat_count = 2 if problem.tensors.windows is None else 4
    return problem.tensors.query.new_empty((batch_size, num_heads, stat_count, seqlen_q), dtype=torch.float32)


def allocate_weights(problem: AttentionProblem) -> Tensor | None:
    if problem.options.weights == "none":
        return None
    batch_size, _, seqlen_q, seqlen_k = problem.scores_shape
    return problem.tensors.query.new_empty(
        (batch_size, seqlen_q, seqlen_k) if problem.options.weights == "averaged" else problem.scores_shape
    )


def allocate_gradients(options: Options, inputs: Inputs, results: Results, grad_outputs: Results) -> Gradients:
    grads = {name: new_empty_like(getattr(inputs, name)) for name in QKV_FIELDS if getattr(inputs, name) is not None}
    if options.score_gradients:
        for name, problem in zip(("scores", "y_scores"), split_problems(options, None, inputs), strict=False):
            grads[name] = results.softmax_stats.new_empty(problem.scores_shape)
    return Gradients(**grads)
