"""Replacements for torch's transformer layers, with fused dropout, activation and LayerNorm."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vgkern.nn.fused_dropout import (
    Dropout,
    apply_activation_dropout,
    apply_dropout,
    apply_dropout_add_norm,
    should_fuse,
)
from vgkern.nn.module_checks import has_patched_method, is_unmodified
from vgkern.nn.multihead import MultiheadAttention, compute_attention, supports_torch_fast_path
from vgkern.nn.replacement import ReplacementModule, add_fallback
from vgkern.ops.private_api import get_block_method_names, get_submodules, has_hooks, is_any_autocast_enabled

type Block = Callable[[Tensor], Tensor]

_SUBMODULE_CLASSES: dict[str, tuple[type[nn.Module], ...]] = {
    **dict.fromkeys(("self_attn", "multihead_attn"), (MultiheadAttention,)),
    **dict.fromkeys(("linear1", "linear2"), (nn.Linear,)),
    **dict.fromkeys(("norm1", "norm2", "norm3"), (nn.LayerNorm,)),
    **dict.fromkeys(("dropout", "dropout1", "dropout2", "dropout3"), (Dropout, nn.Dropout)),
}


class TransformerEncoderLayer(ReplacementModule, nn.TransformerEncoderLayer):
    """The class that `swap` installs for nn.TransformerEncoderLayer."""

    original_class = torch_class = nn.TransformerEncoderLayer

    @add_fallback
    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        """Return the layer's output. The arguments are those of nn.TransformerEncoderLayer.forward."""
        attention: Any = self.self_attn
        if not _can_fuse_layer(self, src):
            return NotImplemented
        if (
            supports_torch_fast_path(self, attention, src)
            and self.activation_relu_or_gelu
            and self.norm1.eps == self.norm2.eps
        ):
            return _run_like_torch_fast_path(self, src, src_mask, src_key_padding_mask)
        if is_causal and not attention.training:
            return NotImplemented  # the attention's own fast path may ignore is_causal
        apply_attention = _make_attention_block(attention, None, src_mask, src_key_padding_mask, is_causal)
        tokens = _apply_block(self, _copy_input_for_backward(self, src), apply_attention, self.dropout1, self.norm1)
        return _apply_block(self, tokens, _make_feed_forward_block(self), self.dropout2, self.norm2)


class TransformerDecoderLayer(ReplacementModule, nn.TransformerDecoderLayer):
    """The class that `swap` installs for nn.TransformerDecoderLayer."""

    original_class = torch_class = nn.TransformerDecoderLayer

    @add_fallback
    def forward(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> Tensor:
        """Return the layer's output. The arguments are those of nn.TransformerDecoderLayer.forward."""
        self_attention: Any = self.self_attn
        cross_attention: Any = self.multihead_attn
        if not _can_fuse_layer(self, tgt):
            return NotImplemented
        if tgt_is_causal and not self_attention.training:
            return NotImplemented  # the attention's own fast path may ignore is_causal
        if torch.is_grad_enabled():
            memory = memory.clone() if cross_attention.batch_first else memory.contiguous()
        apply_self_attention = _make_attention_block(
            self_attention, None, tgt_mask, tgt_key_padding_mask, tgt_is_causal
        )
        apply_cross_attention = _make_attention_block(
            cross_attention, memory, memory_mask, memory_key_padding_mask, memory_is_causal
        )
        tokens = _apply_block(
            self, _copy_input_for_backward(self, tgt), apply_self_attention, self.dropout1, self.norm1
        )
        tokens = _apply_block(self, tokens, apply_cross_attention, self.dropout2, self.norm2)
        return _apply_block(self, tokens, _make_feed_forward_block(self), self.dropout3, self.norm3)


def _can_fuse_layer(layer: Any, tokens: Tensor) -> bool:
    """Return whether `tokens` is a dense batch and no user code can observe the layer's intermediate tensors."""
    if tokens.is_nested or tokens.dim() != 3:
        return False
    for name in get_block_method_names(layer.torch_class):
        if name in layer.__dict__ or has_patched_method(layer.torch_class, name):
            return False
    for name, submodule in get_submodules(layer).items():
        cls = type(submodule)
        if name in _SUBMODULE_CLASSES and not (cls in _SUBMODULE_CLASSES[name] and is_unmodified(submodule, cls)):
            return False
    return True


def _has_nested_hooks(module: nn.Module | None) -> bool:
    """Return whether `module` or a descendant has a hook. Module.modules() is slower, since it builds their names."""
    return module is not None and (has_hooks(module) or any(map(_has_nested_hooks, get_submodules(module).values())))


def _run_like_torch_fast_path(layer: Any, tokens: Tensor, attn_mask: Any, key_padding_mask: Any) -> Tensor:
    """Return the result of the encoder layer's inference fast path in torch, or NotImplemented.

    That path ignores is_causal and dropout, treats every nonzero mask value as masked, uses the activation that the
    layer was constructed with, and approximates GELU with tanh on CUDA.
    """
    attention = layer.self_attn
    if (
        attention.training
        or attention.bias_k is not None
        or attention.add_zero_attn
        or is_any_autocast_enabled()
        or _has_nested_hooks(layer)
    ):
        return NotImplemented
    masks = [
        mask.bool() if mask is not None and mask.is_floating_point() else mask for mask in (attn_mask, key_padding_mask)
    ]
    apply_attention = _make_attention_block(attention, None, masks[0], masks[1], is_causal=False)
    gelu = functools.partial(F.gelu, approximate="tanh" if tokens.is_cuda else "none")
    activation_fn: Block = gelu if layer.activation_relu_or_gelu == 2 else F.relu
    tokens = _apply_block(layer, tokens.contiguous(), apply_attention, None, layer.norm1)
    return _apply_block(layer, tokens, lambda x: layer.linear2(activation_fn(layer.linear1(x))), None, layer.norm2)


def _copy_input_for_backward(layer: Any, tokens: Tensor) -> Tensor:
    """Copy `tokens` where the fused ops save it for backward and torch may not, so that `x += layer(x)` works."""
    if not torch.is_grad_enabled() or layer.norm_first:
        return tokens
    if layer.self_attn.batch_first or should_fuse(tokens):
        return tokens.clone(memory_format=torch.contiguous_format)
    return tokens.contiguous()


def _get_dropout_p(dropout: Any) -> float:
    """Return the probability that an nn.Dropout applies in its current mode, or 0 for None."""
    return dropout.p if dropout is not None and dropout.training else 0.0


def _apply_block(layer: Any, tokens: Tensor, block: Block, dropout: nn.Module | None, norm: nn.LayerNorm) -> Tensor:
    """Apply `block` with its dropout, residual connection and LayerNorm."""
    if layer.norm_first:
        return tokens + apply_dropout(block(norm(tokens)), _get_dropout_p(dropout))
    return apply_dropout_add_norm(block(tokens), tokens, _get_dropout_p(dropout), norm)


def _make_attention_block(
    attention: MultiheadAttention,
    memory: Tensor | None,
    attn_mask: Tensor | None,
    key_padding_mask: Tensor | None,
    is_causal: bool,
) -> Block:
    """Return a block that attends to `memory`, or to its own input if `memory` is None."""

    def apply_attention(tokens: Tensor) -> Tensor:
        key = tokens if memory is None else memory
        return compute_attention(
            attention,
            tokens,
            key,
            key,
            key_padding_mask,
            need_weights=False,
            attn_mask=attn_mask,
            is_causal=is_causal,
            batch_first=attention.batch_first,
        )[0]

    return apply_attention


def _make_feed_forward_block(layer: Any) -> Block:
    """Return the block linear2(dropout(activation(linear1(tokens))))."""
    dropout_p = _get_dropout_p(layer.dropout)
    return lambda tokens: layer.linear2(apply_activation_dropout(layer.linear1(tokens), layer.activation, dropout_p))
