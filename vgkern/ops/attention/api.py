"""The attention ops, from the public functions to the Op. Tensors are [batch_size, num_heads, seqlen, head_dim]."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from vgkern.ops.attention import checks, cpu, fallback, reference
from vgkern.ops.attention.allocation import allocate_gradients, allocate_results, allocate_weights
from vgkern.ops.attention.lower_right import attend_lower_right, is_lower_right_bias
from vgkern.ops.attention.params import (
    Gradients,
    Inputs,
    Options,
    Results,
    split_gradients,
    split_problems,
    split_results,
)
from vgkern.ops.attention_loss.api import compute_loss_from_log_prob
from vgkern.ops.checks import check_tensor
from vgkern.ops.kernel import Kernel
from vgkern.ops.op import Op
from vgkern.ops.seeds import Seed


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    *,
    key_padding_mask: Tensor | None = None,
    window_size: tuple[int | None, int | None] | None = None,
) -> Tensor:
    """Compute fused scaled dot-product attention. It takes SDPA's arguments, a padding mask and a sliding window.

    Args:
        query: (batch, heads, queries, head_dim), with any strides.
        key: (batch, heads, keys, head_dim).
        value: (batch, heads, keys, head_dim_v).
        attn_mask: broadcasts to (batch, heads, queries, keys). True attends; a float is added to the score.
            It may also be one of the causal biases of torch.nn.attention.bias.
        dropout_p: the probability of dropping a weight. As in torch's function, it applies whenever it is above 0.
        is_causal: query i attends to keys 0 to i. It combines with both masks.
        scale: multiplies the scores; by default head_dim ** -0.5.
        key_padding_mask: (batch, keys). True or -inf masks a key, even if it holds NaN; other floats are added.
        window_size: (left, right). Query i attends to keys i - left to i + right. Time and memory scale with the
            window, not with the number of keys. None or -1 means no limit on that side. It combines with the masks.
            With causal_lower_right the window follows that mask's diagonal: i becomes i + keys - queries.

    Returns:
        (batch, heads, queries, head_dim_v). A query with no key gives zeros.
    """
    options = Options(dropout_p=dropout_p, causal=is_causal, scale=scale)
    if window_size is not None:
        options = checks.set_window_size(options, window_size)
    if attn_mask is not None and type(attn_mask) is not Tensor:
        if window_size is not None and is_lower_right_bias(attn_mask):
            inputs = Inputs(query, key, value, padding=key_padding_mask)
            return attend_lower_right(ATTENTION, options, inputs, attn_mask)
        attn_mask, is_causal = checks.resolve_attn_mask(attn_mask, is_causal, query)
        options = options._replace(causal=is_causal)
    return ATTENTION(options, Inputs(query, key, value, padding=key_padding_mask, mask=attn_mask)).output


def co_attention(
    x_qkv: Sequence[Tensor],
    y_qkv: Sequence[Tensor],
    *,
    x_padding_mask: Tensor | None = None,
    y_padding_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Compute attention from x to y and from y to x, in one launch (ViGT eq. 4 and 5).

    Args:
        x_qkv: x's query, key and value.
        y_qkv: y's query, key and value.
        x_padding_mask: (batch, x's length), as attention's key_padding_mask. A padded token's output is zero.
        y_padding_mask: the same for y.
        dropout_p: the dropout probability; each direction has an independent mask.
        scale: multiplies the scores; by default each direction's head_dim ** -0.5.

    Returns:
        x attending to y, and y attending to x.
    """
    for name, qkv in ("x_qkv", x_qkv), ("y_qkv", y_qkv):
        if not isinstance(qkv, (tuple, list, Tensor)) or len(qkv) != 3:
            length_description = f" of length {len(qkv)}" if isinstance(qkv, (tuple, list, Tensor)) else ""
            raise TypeError(
                f"{name} must be a (query, key, value) triple, got {type(qkv).__name__}{length_description}"
            )
    (query, key, value), (y_query, y_key, y_value) = x_qkv, y_qkv
    inputs = Inputs(
        query,
        key,
        value,
        y_query=y_query,
        y_key=y_key,
        y_value=y_value,
        padding=y_padding_mask,
        query_padding=x_padding_mask,
    )
    results = ATTENTION(Options(dropout_p=dropout_p, scale=scale, co_attention=True), inputs)
    return results.output, results.y_output


def proposal_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    windows: Tensor,
    *,
    key_padding_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Compute attention and its proposal-level loss in one pass, without storing the weights (PRVG eq. 4 and 8).

    `windows` is integer (batch, queries, 2): each query's [first, last) range of keys. The other arguments are
    attention's.

    Returns:
        The output, and the (batch, queries) loss: -ln of the head-averaged attention inside each window, before
        dropout. An empty window marks a padded sentence and gives 0.
    """
    check_tensor("windows", windows)
    inputs = Inputs(query, key, value, padding=key_padding_mask, windows=windows)
    results = ATTENTION(Options(dropout_p=dropout_p, scale=scale), inputs)
    return results.output, compute_loss_from_log_prob(results.window_log_prob, windows, num_clips=key.shape[2])


# Forward


def _launch_forward(options: Options, seed: Seed, inputs: Inputs, results: Results) -> None:
    problems, problem_results = split_problems(options, seed, inputs), split_results(options, results)
    if options.backend == "cpu":
        cpu.launch_forward(problems, problem_results)
    else:
        from vgkern.ops.attention.triton.launch import launch_forward  # Triton is imported on first use

        launch_forward(problems, problem_results)
    _launch_weights(options, seed, inputs, results, results)


def _launch_weights(options: Options, seed: Seed, inputs: Inputs, forward_results: Results, results: Results) -> None:
    """Launch the kernel that recomputes the attention weights from the final softmax statistics."""
    if results.weights is None or results.weights.numel() == 0:
        return
    (problem,), (problem_results,) = split_problems(options, seed, inputs), split_results(options, forward_results)
    if options.weights_before_dropout:
        problem = problem._replace(options=options._replace(dropout_p=0.0), seed=None)
    averaged_head_count = problem.scores_shape[1] if options.weights == "averaged" else 1
    problem_results = problem_results._replace(weights=results.weights)
    if options.backend == "cpu":
        cpu.launch_weights(problem, problem_results, averaged_head_count)
    else:
        from vgkern.ops.attention.triton.launch import launch_weights

        launch_weights(problem, problem_results, averaged_head_count)


# Backward


def compute_input_grads(
    options: Options, seed: Seed, inputs: Inputs, results: Results, grad_outputs: Results, needs_input_grad: Inputs
) -> Inputs:
    if has_learned_mask := needs_input_grad.padding or needs_input_grad.mask or needs_input_grad.query_padding:
        options = options._replace(score_gradients=True)
    if grad_outputs.output is None or inputs.windows is not None or options.co_attention:
        grad_outputs = _materialize_unused_grads(grad_outputs, results)
    grads = BACKWARD.run(options, seed, inputs, results, grad_outputs)
    if grad_outputs.weights is not None:
        _add_grads_from_weights(options, seed, inputs, results, grad_outputs, grads)
    grad_qkv = Inputs(
        grads.query, grads.key, grads.value, y_query=grads.y_query, y_key=grads.y_key, y_value=grads.y_value
    )
    if not has_learned_mask:
        return grad_qkv
    return grad_qkv._replace(
        padding=grads.scores.sum((1, 2)) if needs_input_grad.padding else None,
        mask=grads.scores.sum_to_size(inputs.mask.shape) if inputs.mask is not None and needs_input_grad.mask else None,
        query_padding=grads.y_scores.sum((1, 2)) if needs_input_grad.query_padding else None,  # masks y_to_x's keys
    )


def _materialize_unused_grads(grad_outputs: Results, results: Results) -> Results:
    zeros = {
        name: torch.zeros_like(getattr(results, name))
        for name in ("output", "y_output", "window_log_prob")
        if getattr(grad_outputs, name) is None and getattr(results, name) is not None
    }
    return grad_outputs._replace(**zeros) if zeros else grad_outputs


def _add_grads_from_weights(
    options: Options, seed: Seed, inputs: Inputs, results: Results, grad_outputs: Results, grads: Gradients
) -> None:
    """Add the gradient that flows through the returned weights to `grads`. It recomputes each head's weights."""
    (problem,), (problem_grads,) = split_problems(options, seed, inputs), split_gradients(options, grad_outputs, grads)
    per_head_options = options._replace(weights="per head")
    dropped_weights = WEIGHTS.run(per_head_options, seed, inputs, results).weights
    softmax_weights = dropped_weights
    if seed is not None and not options.weights_before_dropout:
        softmax_weights = WEIGHTS.run(per_head_options._replace(dropout_p=0.0), None, inputs, results).weights
    grad_weights = grad_outputs.weights.float()
    if options.weights == "averaged":
        grad_weights = grad_weights[:, None] / problem.scores_shape[1]
    weighted_grads = dropped_weights * grad_weights
    delta = weighted_grads.sum(-1, keepdim=True)
    grad_scores = weighted_grads.addcmul_(softmax_weights, delta, value=-1)  # the softmax's backward
    key = reference.zero_padded_rows(problem.tensors.key, inputs.padding)
    problem_grads.query.add_(reference.matmul_in_float32(grad_scores, key), alpha=problem.scale)
    problem_grads.key.add_(reference.matmul_in_float32(grad_scores.mT, problem.tensors.query), alpha=problem.scale)
    if problem_grads.scores is not None:
        problem_grads.scores.add_(grad_scores)


def _launch_backward(
    options: Options, seed: Seed, inputs: Inputs, results: Results, grad_outputs: Results, grads: Gradients
) -> None:
    problem_grads = split_gradients(options, grad_outputs, grads)
    for problem_grad in problem_grads:
        if problem_grad.scores is not None:
            problem_grad.scores.zero_()  # the kernels skip the scores of masked keys
    problems, problem_results = split_problems(options, seed, inputs), split_results(options, results)
    if options.backend == "cpu":
        cpu.launch_backward(problems, problem_results, problem_grads)
    else:
        from vgkern.ops.attention.triton.launch import launch_backward

        launch_backward(problems, problem_results, problem_grads)


# The op


def _count_flops(options: Options, inputs: Inputs, *, qk_matmul_count: int, pv_matmul_count: int) -> int:
    """Count FLOPs as torch does for SDPA: padding is included, and backward includes recomputing the scores."""
    flop_count = 0
    for problem in split_problems(options, None, inputs):
        batch_size, num_heads, seqlen_q, seqlen_k = problem.scores_shape
        if problem.is_local and problem.window_size:
            seqlen_k = min(seqlen_k, problem.window_size.left + 1 + problem.window_size.right)
        flops_per_score = (
            qk_matmul_count * problem.tensors.key.shape[3] + pv_matmul_count * problem.tensors.value.shape[3]
        )
        flop_count += 2 * batch_size * num_heads * seqlen_q * seqlen_k * flops_per_score
    return flop_count


ATTENTION = Op(
    "attention_forward",
    display_name="attention",
    options_type=Options,
    inputs_type=Inputs,
    results_type=Results,
    outputs=("output", "weights", "window_log_prob", "y_output"),
    unsaved=("weights",),
    optional_grads=("weights",),
    validate=checks.validate_inputs,
    convert=checks.convert_inputs,
    get_unsupported_reason=checks.get_unsupported_reason,
    allocate=allocate_results,
    launch=_launch_forward,
    backward=compute_input_grads,
    reference=reference.compute_reference,
    fallback=fallback.compute_fallback,
    count_flops=functools.partial(_count_flops, qk_matmul_count=1, pv_matmul_count=1),
)
BACKWARD = Kernel(
    "attention_backward",
    options_type=Options,
    input_types={"input": Inputs, "result": Results, "grad": Results},
    results_type=Gradients,
    validate=ATTENTION.validate_backward_call,
    allocate=allocate_gradients,
    launch=_launch_backward,
    count_flops=functools.partial(_count_flops, qk_matmul_count=3, pv_matmul_count=2),
)
WEIGHTS = Kernel(
    "attention_weights",
    options_type=Options,
    input_types={"input": Inputs, "result": Results},
    results_type=Results,
    validate=ATTENTION.validate_backward_call,
    allocate=lambda options, inputs, _: Results(weights=allocate_weights(split_problems(options, None, inputs)[0])),
    launch=_launch_weights,
)
