"""torch.nn.MultiheadAttention on the fused kernels."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from vgkern.nn.fused_mha import check_tokens
from vgkern.nn.parameters import run_attention
from vgkern.nn.replacement import ReplacementModule, add_fallback
from vgkern.ops.attention.checks import resolve_attn_mask
from vgkern.ops.attention.params import Options
from vgkern.ops.checks import check_tensor, is_causal_bias
from vgkern.ops.private_api import is_any_autocast_enabled, remove_forward_pre_hook


class MultiheadAttention(ReplacementModule, nn.MultiheadAttention):
    """A drop-in replacement for nn.MultiheadAttention. A query whose keys are all masked gets zero weights, not NaN.

    An instance that `swap` converted also reproduces torch's output strides and the copies that torch saves for
    backward. An instance that is constructed directly omits those copies.
    """

    original_class = torch_class = nn.MultiheadAttention
    vgkern_swapped = False
    discard_weights = False  # if True, the weights are None even with need_weights=True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # nn.TransformerEncoderLayer's inference fast path bypasses this module unless a submodule has a hook.
        # out_proj is never called, so the hook has no cost.
        self.out_proj.register_forward_pre_hook(noop_hook)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self.vgkern_swapped:
            remove_forward_pre_hook(self.out_proj, noop_hook)  # vgkern 0.1.0 also added it to swapped modules

    @add_fallback
    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """Return (output, weights). The arguments are those of nn.MultiheadAttention.forward."""
        batch_first, is_transposed = self.batch_first, False
        if self.vgkern_swapped:
            # A parametrization may have state that changes at each access, as spectral_norm does.
            if query.is_nested or (type(self) is not MultiheadAttention and nn.utils.parametrize.is_parametrized(self)):
                return NotImplemented
            if not self.training and _is_torch_fast_path_call(self, query, key, value, key_padding_mask, attn_mask):
                is_causal = False
            else:
                # torch computes in the sequence-first layout, and saves a copy of each input that has another layout.
                batch_first, is_transposed = False, batch_first and query.dim() == 3
                convert_layout = _copy_transposed if is_transposed else Tensor.contiguous
                query, key, value = _map_distinct(convert_layout, query, key, value)
        compute_outputs = (
            _compute_nested if query.is_nested else _compute_unbatched if query.dim() == 2 else compute_attention
        )
        output, weights = compute_outputs(
            self,
            query,
            key,
            value,
            key_padding_mask,
            need_weights=need_weights,
            attn_mask=attn_mask,
            average_attn_weights=average_attn_weights,
            is_causal=is_causal,
            batch_first=batch_first,
        )
        return output.transpose(0, 1) if is_transposed else output, weights


def compute_attention(
    module: MultiheadAttention,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_padding_mask: Tensor | None,
    *,
    need_weights: bool,
    attn_mask: Tensor | None,
    average_attn_weights: bool = True,
    is_causal: bool,
    batch_first: bool,
) -> tuple[Tensor, Tensor | None]:
    """Return (output, weights) of `module` for batched inputs in the layout that `batch_first` specifies."""
    if is_causal and attn_mask is None:
        raise RuntimeError("attn_mask must be the causal mask when is_causal=True, got None")
    # torch uses the is_causal hint only in this case.
    is_causal = is_causal and key_padding_mask is None and not need_weights
    if is_causal:
        attn_mask = None
    if module.vgkern_swapped:
        key_padding_mask, attn_mask = copy_masks_for_backward(key_padding_mask, attn_mask)
    if attn_mask is not None and is_causal_bias(attn_mask):
        attn_mask, is_causal = resolve_attn_mask(attn_mask, False, query)
    elif attn_mask is not None:
        if query.dim() != 3 or key.dim() != 3:
            check_tokens(
                (query, key, value), (module.embed_dim, module.kdim, module.vdim), module.num_heads, batch_first
            )
        attn_mask = convert_attn_mask(attn_mask, query, key, module.num_heads, batch_first)
    returns_weights = need_weights and not module.discard_weights
    options = Options(
        dropout_p=module.dropout if module.training else 0.0,
        causal=is_causal,
        weights="none" if not returns_weights else "averaged" if average_attn_weights else "per head",
        heads=module.num_heads,
        batch_first=batch_first,
    )
    results = run_attention(module, options, query, key, value, key_padding_mask=key_padding_mask, attn_mask=attn_mask)
    return results.output, cast_weights(results.weights)


def cast_weights(weights: Tensor | None) -> Tensor | None:
    """Cast attention weights to the dtype of torch's softmax, which is float32 under autocast except on the CPU."""
    if weights is None or not is_any_autocast_enabled() or weights.is_cpu or weights.is_meta:
        return weights
    return weights.float() if torch.is_autocast_enabled(weights.device.type) and weights.itemsize < 4 else weights


def copy_masks_for_backward(key_padding_mask: Any, attn_mask: Any) -> tuple[Tensor | None, Tensor | None]:
    """Return masks that are unaffected if the caller modifies its own before backward, as torch permits."""
    if not torch.is_grad_enabled():
        return key_padding_mask, attn_mask
    # A bool attn_mask is copied when it is inverted.
    if attn_mask is not None and attn_mask.dtype != torch.bool and not is_causal_bias(attn_mask):
        attn_mask = attn_mask.clone()
    return None if key_padding_mask is None else key_padding_mask.clone(), attn_mask


def supports_torch_fast_path(module: Any, attention: nn.MultiheadAttention, tokens: Tensor) -> bool:
    """Return whether the conditions common to torch's two inference fast paths hold.

    `module` is `attention` or the encoder layer that contains it. Both fast paths ignore is_causal, and return a
    contiguous batch-first output.
    """
    if not (
        attention.batch_first
        and not module.training
        and tokens.dim() == 3
        and attention.num_heads % 2 == 0
        and attention.in_proj_weight is not None
        and attention.in_proj_bias is not None
        and torch.backends.mha.get_fastpath_enabled()
        and not torch.is_autocast_enabled()
    ):
        return False
    # module.parameters() would be empty in an nn.DataParallel replica, whose weights are tensor attributes.
    submodules = [attention.out_proj]
    if module is not attention:
        submodules += module.linear1, module.linear2, module.norm1, module.norm2
    tensors = [tokens, attention.in_proj_weight, attention.in_proj_bias]
    tensors += [tensor for submodule in submodules for tensor in (submodule.weight, submodule.bias)]
    needs_grad = torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)
    return not (needs_grad or torch.overrides.has_torch_function(tensors))


def _is_torch_fast_path_call(
    module: MultiheadAttention, query: Tensor, key: Tensor, value: Tensor, *masks: Tensor | None
) -> bool:
    """Return whether nn.MultiheadAttention.forward would take its inference fast path."""
    return (
        query is key is value
        and module.bias_k is None
        and not module.add_zero_attn
        and supports_torch_fast_path(module, module, query)
        and query.dtype == module.in_proj_weight.dtype
        and all(mask is None or mask.dtype == torch.bool for mask in masks)
    )


def _compute_unbatched(
    module: MultiheadAttention, query: Tensor, key: Tensor, value: Tensor, key_padding_mask: Any, **options: Any
) -> tuple[Tensor, Tensor | None]:
    """Call compute_attention on (length, embed_dim) inputs."""
    batch_axis = 0 if options["batch_first"] else 1
    query, key, value = _map_distinct(lambda tokens: tokens.unsqueeze(batch_axis), query, key, value)
    key_padding_mask = None if key_padding_mask is None else key_padding_mask[None]
    output, weights = compute_attention(module, query, key, value, key_padding_mask, **options)
    return output.squeeze(batch_axis), None if weights is None else weights[0]


def _compute_nested(
    module: MultiheadAttention, query: Tensor, key: Tensor, value: Tensor, key_padding_mask: Any, **options: Any
) -> tuple[Tensor, Tensor | None]:
    """Call compute_attention on a nested tensor, which nn.TransformerEncoder passes in inference."""
    if not (query is key is value and module.batch_first and key_padding_mask is None):
        raise ValueError(
            "a nested query requires self-attention, batch_first=True and no key_padding_mask, got"
            f" {query is key is value=}, batch_first={module.batch_first} and {key_padding_mask is None=}"
        )
    lengths = [len(sample) for sample in query.unbind()]
    tokens = torch.nested.to_padded_tensor(query, 0.0)
    positions = torch.arange(tokens.shape[1], device=tokens.device)
    key_padding_mask = positions >= torch.tensor(lengths, device=tokens.device)[:, None]
    output, weights = compute_attention(module, tokens, tokens, tokens, key_padding_mask, **options)
    samples = [sample[:length] for sample, length in zip(output, lengths, strict=True)]
    return torch.nested.as_nested_tensor(samples, layout=query.layout), weights


def convert_attn_mask(attn_mask: Tensor, query: Tensor, key: Tensor, num_heads: int, batch_first: bool) -> Tensor:
    """Convert `attn_mask` from the module's convention (True is masked) to the op's (True is attended)."""
    check_tensor("attn_mask", attn_mask)
    batch_axis, length_axis = (0, 1) if batch_first else (1, 0)
    batch_size, seqlens = query.shape[batch_axis], (query.shape[length_axis], key.shape[length_axis])
    if attn_mask.shape != (seqlens if attn_mask.dim() == 2 else (batch_size * num_heads, *seqlens)):
        raise ValueError(
            f"attn_mask must be (seqlen_q, seqlen_k) = {seqlens} or (batch_size * num_heads, seqlen_q, seqlen_k)"
            f" = {batch_size * num_heads, *seqlens}, got {tuple(attn_mask.shape)}"
        )
    mask = ~attn_mask if attn_mask.dtype == torch.bool else attn_mask
    return mask if mask.dim() == 2 else mask.unflatten(0, (batch_size, num_heads))


def _copy_transposed(tokens: Tensor) -> Tensor:
    """Return a contiguous copy of `tokens` with axes 0 and 1 exchanged, as one autograd node."""
    return torch.transpose_copy(tokens, 0, 1)


def _map_distinct(
    function: Callable[[Tensor], Tensor], query: Tensor, key: Tensor, value: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Apply `function` once per distinct tensor, so that shared inputs still use one projection."""
    new_query = function(query)
    new_key = new_query if key is query else function(key)
    return new_query, new_key, new_key if value is key else function(value)


def noop_hook(module: nn.Module, args: tuple[Any, ...]) -> None:
    """Leave `args` unchanged. Only the presence of this forward pre-hook matters."""
