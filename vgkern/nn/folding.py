"""Attention with the key and value projections folded into the query and the output, so keys are never projected."""

import torch
import torch.nn.functional as F
from torch import Tensor

from vgkern.nn.parameters import check_inputs, get_input_projections, project_output
from vgkern.ops.attention.checks import validate_options
from vgkern.ops.attention.params import Inputs, Options, merge_heads, split_heads
from vgkern.ops.attention.reference import apply_key_padding_mask
from vgkern.ops.attention_loss.reference import compute_safe_softmax
from vgkern.ops.dropout import rng
from vgkern.ops.precision import promote_to_float32
from vgkern.ops.seeds import generate_device_seed

# The cost of the memory passes over one materialized score, in multiplications.
_COST_PER_SCORE = 64
# The Python overhead of the folded path, in multiplications.
_FORWARD_OVERHEAD, _FORWARD_BACKWARD_OVERHEAD = 5e6, 3e7


def should_fold(module: torch.nn.MultiheadAttention, query: Tensor, key: Tensor) -> bool:
    """Return whether folding saves more multiplications than its overhead. On a GPU its launches always cost more."""
    if not query.is_cpu or query.dim() != 3 or key.dim() != 3:
        return False
    seqlen_q, seqlen_k = (tokens.shape[1 if module.batch_first else 0] for tokens in (query, key))
    kv_dim, embed_dim = module.kdim + module.vdim, module.embed_dim
    folded_cost = seqlen_q * kv_dim * embed_dim + module.num_heads * seqlen_q * seqlen_k * (kv_dim + _COST_PER_SCORE)
    unfolded_cost = seqlen_k * kv_dim * embed_dim + 2 * seqlen_q * seqlen_k * embed_dim
    # A compiled graph has no Python overhead, and must be valid for every batch size.
    if torch.compiler.is_compiling():
        return folded_cost < unfolded_cost
    saved_cost = query.shape[0 if module.batch_first else 1] * (unfolded_cost - folded_cost)
    return saved_cost > (_FORWARD_BACKWARD_OVERHEAD if torch.is_grad_enabled() else _FORWARD_OVERHEAD)


def compute_folded_attention(module: torch.nn.MultiheadAttention, inputs: Inputs) -> tuple[Tensor, Tensor]:
    """Return the output of `module`, and its (batch, heads, seqlen_q, seqlen_k) logits up to a constant per query."""
    num_heads, head_dim, key, value = module.num_heads, module.head_dim, inputs.key, inputs.value
    options = validate_options(
        Options(dropout_p=module.dropout if module.training else 0.0, heads=num_heads, batch_first=module.batch_first)
    )
    check_inputs(module, options, inputs)
    (query_weight, key_weight, value_weight), (query_bias, _, value_bias) = get_input_projections(module)
    query = split_heads(F.linear(inputs.query, query_weight, query_bias), options) * head_dim**-0.5
    if not module.batch_first:
        key, value = key.transpose(0, 1), value.transpose(0, 1)
    row_shape = num_heads, query.shape[2]

    # q . (W k + b) is (q W) . k plus a term that is the same for every key, which the softmax cancels.
    folded_query = torch.einsum("bhqd,hde->bhqe", query, key_weight.view(num_heads, head_dim, module.kdim))
    # With this operand order the gradient of key is not a view, so autograd accumulates that of value in place.
    logits = torch.bmm(key, folded_query.flatten(1, 2).mT).mT.contiguous().unflatten(1, row_shape)
    logits = apply_key_padding_mask(promote_to_float32(logits), inputs.padding)

    weights = logits.softmax(-1) if inputs.padding is None else compute_safe_softmax(logits)
    seed = generate_device_seed(weights.device) if options.dropout_p else None
    weights = rng.apply_attention_dropout(weights, seed, options.dropout_p).to(value.dtype)
    weighted_values = torch.bmm(weights.flatten(1, 2), value).unflatten(1, row_shape)
    output = torch.einsum("bhqe,hde->bhqd", weighted_values, value_weight.view(num_heads, head_dim, module.vdim))
    if value_bias is not None:
        # After dropout a row's weights do not sum to 1.
        output = output + (weights.sum(-1, keepdim=True) * value_bias.view(num_heads, 1, head_dim)).to(output.dtype)
    return project_output(module, merge_heads(output, options)), logits
