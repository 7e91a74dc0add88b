"""Attention with the parameters of a module that has the state dict of torch.nn.MultiheadAttention."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vgkern.nn import fused_mha
from vgkern.nn.replacement import ReplacementModule
from vgkern.ops.attention import checks, params
from vgkern.ops.attention.api import ATTENTION
from vgkern.ops.attention.params import Options


def run_attention(
    module: torch.nn.MultiheadAttention,
    options: Options,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    key_padding_mask: Tensor | None,
    attn_mask: Tensor | None = None,
    windows: Tensor | None = None,
) -> Any:
    """Run the projections and attention of `module` on batched inputs.

    The result has the fields output, weights and window_log_prob.
    """
    in_weight, out_proj = module.in_proj_weight, module.out_proj
    supports_single_node = in_weight is not None and module.bias_k is None and not module.add_zero_attn
    if (
        not supports_single_node
        or key is None
        or value is None
        or (torch.is_grad_enabled() and _would_save_unused_tensor(module, in_weight, query, key, value))
    ):
        return _run_separate_projections(
            module, options, params.Inputs(query, key, value, padding=key_padding_mask, mask=attn_mask, windows=windows)
        )
    inputs = fused_mha.Inputs(
        query=query,
        key=None if key is query else key,
        value=None if value is key else value,
        in_weight=in_weight,
        in_bias=module.in_proj_bias,
        out_weight=out_proj.weight,
        out_bias=out_proj.bias,
        padding=key_padding_mask,
        mask=attn_mask,
        windows=windows,
    )
    return fused_mha.FUSED_MHA(options, inputs)


def check_inputs(module: torch.nn.MultiheadAttention, options: Options, inputs: params.Inputs) -> None:
    """Validate the shapes of the unprojected query, key and value in `inputs`, and its masks."""
    tokens, feature_dims = (inputs.query, inputs.key, inputs.value), (module.embed_dim, module.kdim, module.vdim)
    checks.check_masks(
        options, inputs, fused_mha.check_tokens(tokens, feature_dims, module.num_heads, options.batch_first)
    )


def get_input_projections(module: torch.nn.MultiheadAttention) -> tuple[Sequence[Tensor], Sequence[Tensor | None]]:
    """Return the weights and the biases of the query, key and value projections."""
    weight, bias = module.in_proj_weight, module.in_proj_bias
    weights = (module.q_proj_weight, module.k_proj_weight, module.v_proj_weight) if weight is None else weight.chunk(3)
    return weights, [None] * 3 if bias is None else bias.chunk(3)


def project_output(module: torch.nn.MultiheadAttention, attention_output: Tensor) -> Tensor:
    """Apply the parameters of `module.out_proj` without calling it, as torch's attention does."""
    return F.linear(attention_output, module.out_proj.weight, module.out_proj.bias)


def _would_save_unused_tensor(
    module: torch.nn.Module, in_weight: Tensor, query: Tensor, key: Tensor, value: Tensor
) -> bool:
    """Return whether the single autograd node would save a tensor that backward does not read.

    A frozen projection needs no saved inputs. If no input requires a gradient, torch does not save in_weight, so the
    caller of a swapped module may update it before backward.
    """
    if not in_weight.requires_grad:
        return True
    is_swapped = isinstance(module, ReplacementModule) and module.vgkern_swapped
    return is_swapped and not (query.requires_grad or key.requires_grad or value.requires_grad)


def _run_separate_projections(
    module: torch.nn.MultiheadAttention, options: Options, inputs: params.Inputs
) -> params.Results:
    """Run the projections as separate ops. This supports frozen weights, kdim, vdim, add_bias_kv and add_zero_attn."""
    check_inputs(module, options, inputs)
    query, key, value = map(F.linear, (inputs.query, inputs.key, inputs.value), *get_input_projections(module))
    inputs = inputs._replace(
        query=query,
        key=_append_extra_tokens(module, key, module.bias_k, options.batch_first),
        value=_append_extra_tokens(module, value, module.bias_v, options.batch_first),
    )
    # The extra keys are never masked.
    if extra_count := (module.bias_k is not None) + module.add_zero_attn:
        if inputs.padding is not None:
            inputs = inputs._replace(padding=F.pad(inputs.padding, (0, extra_count)))
        if inputs.mask is not None:
            unmasked_value = float(inputs.mask.dtype == torch.bool)
            inputs = inputs._replace(mask=F.pad(inputs.mask, (0, extra_count), value=unmasked_value))
    results = ATTENTION(options, inputs)
    return results._replace(output=project_output(module, results.output))


def _append_extra_tokens(
    module: torch.nn.MultiheadAttention, tokens: Tensor, bias: Tensor | None, batch_first: bool
) -> Tensor:
    """Append `bias` and, for add_zero_attn, a zero token along the length axis of `tokens`."""
    length_axis = 1 if batch_first else 0
    token_shape = (tokens.shape[0], 1, tokens.shape[2]) if batch_first else (1, *tokens.shape[1:])
    extra_tokens = [] if bias is None else [bias.to(tokens.dtype).expand(token_shape)]
    if module.add_zero_attn:
        extra_tokens.append(tokens.new_zeros(token_shape))
    return torch.cat([tokens, *extra_tokens], length_axis) if extra_tokens else tokens
