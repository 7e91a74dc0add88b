"""Attention with its input and output projections, as one op and so as one autograd node.

On a GPU such a module is bound by host overhead, and each autograd node or view costs about as much as a launch.
The kernels read the projections' outputs in place, and write gradients in the layout of the next matrix product.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vgkern.ops.attention import checks, params
from vgkern.ops.attention.api import ATTENTION, compute_input_grads
from vgkern.ops.attention.params import Options, count_packed_tensors
from vgkern.ops.checks import check_tensor
from vgkern.ops.composite_op import CompositeOp
from vgkern.ops.precision import cast_to_autocast_dtype
from vgkern.ops.seeds import Seed


class Inputs(NamedTuple):
    """The inputs of FUSED_MHA. Masks are as in attention.

    Tokens are [batch_size, seqlen, embed_dim] or [seqlen, batch_size, embed_dim].
    """

    query: Any
    key: Any = None  # None if it is the query, so that one matrix product projects both
    value: Any = None  # None if it is the key
    in_weight: Any = None
    in_bias: Any = None
    out_weight: Any = None
    out_bias: Any = None
    padding: Any = None
    mask: Any = None
    windows: Any = None


class Results(NamedTuple):
    output: Any = None
    weights: Any = None
    window_log_prob: Any = None
    query: Any = None  # after the input projection, packed where the inputs are the same tensor
    key: Any = None
    value: Any = None
    attention_output: Any = None
    softmax_stats: Any = None


_MATMUL_INPUTS = ("query", "key", "value", "in_weight", "in_bias", "out_weight", "out_bias")


def check_tokens(
    tokens: Sequence[Tensor], embed_dims: Sequence[int], num_heads: int, batch_first: bool
) -> tuple[int, int, int, int]:
    """Validate a batched query, key and value. Return (batch_size, num_heads, seqlen_q, seqlen_k)."""
    for name, tensor, embed_dim in zip(("query", "key", "value"), tokens, embed_dims, strict=True):
        check_tensor(name, tensor, getattr(tokens[0], "device", None))
        if tensor.dim() != 3 or tensor.shape[2] != embed_dim:
            dim_names = "batch, length" if batch_first else "length, batch"
            raise ValueError(f"{name} must be ({dim_names}, {embed_dim}), got {tuple(tensor.shape)}")
    query_shape, key_shape, value_shape = (tensor.shape for tensor in tokens)
    batch_dim, seqlen_dim = (0, 1) if batch_first else (1, 0)
    if query_shape[batch_dim] != key_shape[batch_dim] or key_shape[:2] != value_shape[:2]:
        raise ValueError(
            "query, key and value must have the same batch size, and key and value the same length,"
            f" got {tuple(query_shape)}, {tuple(key_shape)}, {tuple(value_shape)}"
        )
    return query_shape[batch_dim], num_heads, query_shape[seqlen_dim], key_shape[seqlen_dim]


def _validate_inputs(options: Options, inputs: Inputs) -> Options:
    key = inputs.query if inputs.key is None else inputs.key
    value = key if inputs.value is None else inputs.value
    row_count, embed_dim = inputs.in_weight.shape
    if row_count % (3 * options.heads):
        raise ValueError(
            f"in_proj_weight must have a multiple of 3 * num_heads = {3 * options.heads} rows, got {row_count}"
        )
    shape = check_tokens((inputs.query, key, value), [embed_dim] * 3, options.heads, options.batch_first)
    checks.check_masks(options, _make_attention_inputs(inputs, inputs), shape)
    return checks.validate_options(options)


def _convert_inputs(options: Options, inputs: Inputs) -> Inputs:
    cast_inputs = {name: cast_to_autocast_dtype(getattr(inputs, name)) for name in _MATMUL_INPUTS}
    return inputs._replace(**cast_inputs, **checks.convert_masks(inputs, cast_inputs["query"].dtype))


def _make_attention_inputs(tokens: Any, inputs: Inputs) -> params.Inputs:
    return params.Inputs(
        tokens.query, tokens.key, tokens.value, padding=inputs.padding, mask=inputs.mask, windows=inputs.windows
    )


def _split_in_projection(parameter: Tensor | None, group_sizes: Sequence[int]) -> Sequence[Any]:
    """Split the input projection's weight or bias into the rows for each distinct input."""
    if parameter is None or len(group_sizes) == 1:
        return [parameter] * len(group_sizes)
    row_count = parameter.shape[0] // 3
    return parameter.split_with_sizes([group_size * row_count for group_size in group_sizes])


def _compute_forward(
    attention_function: Callable[..., params.Results], options: Options, seed: Seed, inputs: Inputs
) -> Results:
    group_sizes = count_packed_tensors(inputs.key, inputs.value)
    parameters = zip(
        _split_in_projection(inputs.in_weight, group_sizes),
        _split_in_projection(inputs.in_bias, group_sizes),
        strict=True,
    )
    query = F.linear(inputs.query, *next(parameters))
    key = None if inputs.key is None else F.linear(inputs.key, *next(parameters))
    value = None if inputs.value is None else F.linear(inputs.value, *next(parameters))
    attention_results = attention_function(
        options,
        seed,
        params.Inputs(query, key, value, padding=inputs.padding, mask=inputs.mask, windows=inputs.windows),
    )
    output = F.linear(attention_results.output, inputs.out_weight, inputs.out_bias)
    if attention_function == ATTENTION.run:
        output = output.detach()  # F.linear returns a view, which autograd would forbid modifying in place
    return Results(
        output,
        attention_results.weights,
        attention_results.window_log_prob,
        query,
        key,
        value,
        attention_output=attention_results.output,
        softmax_stats=attention_results.softmax_stats,
    )


def _compute_input_grads(
    options: Options, seed: Seed, inputs: Inputs, results: Results, grad_outputs: Results, needs_input_grad: Inputs
) -> Inputs:
    grad_attention_output = grad_out_weight = grad_out_bias = None
    if grad_outputs.output is not None:
        grad_rows = grad_outputs.output.flatten(0, 1)
        grad_attention_output = grad_rows.mm(inputs.out_weight).view_as(results.attention_output)
        if needs_input_grad.out_weight:
            grad_out_weight = grad_rows.t().mm(results.attention_output.flatten(0, 1))
        if needs_input_grad.out_bias:
            grad_out_bias = grad_rows.sum(0)

    attention_grads = compute_input_grads(
        options,
        seed,
        inputs=_make_attention_inputs(results, inputs),
        results=params.Results(
            output=results.attention_output,
            window_log_prob=results.window_log_prob,
            softmax_stats=results.softmax_stats,
        ),
        grad_outputs=params.Results(
            output=grad_attention_output, weights=grad_outputs.weights, window_log_prob=grad_outputs.window_log_prob
        ),
        needs_input_grad=_make_attention_inputs(needs_input_grad, needs_input_grad),
    )
    del grad_attention_output  # freed before the inputs' gradients, which have the same size, are allocated

    group_sizes = count_packed_tensors(inputs.key, inputs.value)
    grad_in_weight = inputs.in_weight.new_empty(inputs.in_weight.shape) if needs_input_grad.in_weight else None
    grad_in_bias = torch.empty_like(inputs.in_bias) if needs_input_grad.in_bias else None
    parameter_splits = zip(
        _split_in_projection(inputs.in_weight, group_sizes),
        _split_in_projection(grad_in_weight, group_sizes),
        _split_in_projection(grad_in_bias, group_sizes),
        strict=True,
    )

    def compute_projection_grads(
        tokens: Tensor | None, grad_projection_output: Tensor, needs_grad: bool
    ) -> Tensor | None:
        if tokens is None:
            return None
        weight, grad_weight, grad_bias = next(parameter_splits)
        grad_rows = grad_projection_output.flatten(0, 1)
        if grad_weight is not None:
            torch.mm(grad_rows.t(), tokens.flatten(0, 1), out=grad_weight)
        if grad_bias is not None:
            torch.sum(grad_rows, 0, out=grad_bias)
        return grad_projection_output.matmul(weight) if needs_grad else None

    return Inputs(
        query=compute_projection_grads(inputs.query, attention_grads.query, needs_input_grad.query),
        key=compute_projection_grads(inputs.key, attention_grads.key, needs_input_grad.key),
        value=compute_projection_grads(inputs.value, attention_grads.value, needs_input_grad.value),
        in_weight=grad_in_weight,
        in_bias=grad_in_bias,
        out_weight=grad_out_weight,
        out_bias=grad_out_bias,
        padding=attention_grads.padding,
        mask=attention_grads.mask,
    )


FUSED_MHA = CompositeOp(
    "fused_mha",
    display_name="attention",
    options_type=Options,
    inputs_type=Inputs,
    results_type=Results,
    outputs=("output", "weights", "window_log_prob"),
    unsaved=("output", "weights"),
    unsaved_inputs=("in_bias", "out_bias"),
    validate=_validate_inputs,
    convert=_convert_inputs,
    get_unsupported_reason=lambda options, inputs: checks.get_head_dim_unsupported_reason(
        inputs.query, inputs.in_weight.shape[0] // 3 // options.heads
    ),
    eager_forward=functools.partial(_compute_forward, ATTENTION.run),
    backward=_compute_input_grads,
    reference=functools.partial(_compute_forward, ATTENTION.reference),
    fallback=functools.partial(_compute_forward, ATTENTION.fallback),
    traceable_forward=functools.partial(_compute_forward, ATTENTION.call_torch_op),
)
