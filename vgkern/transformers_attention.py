"""vgkern as an attention implementation of Hugging Face transformers, which is an optional dependency."""

from typing import Any

from torch import Tensor, nn

from vgkern.sdpa import scaled_dot_product_attention


def register_transformers() -> None:
    """Make `attn_implementation="vgkern"` available in transformers, for models that support "sdpa"."""
    try:
        from transformers import AttentionInterface, AttentionMaskInterface
    except ImportError as error:
        raise ImportError(
            f"register_transformers requires transformers 5 or later ({error}): pip install -U transformers"
        ) from error
    AttentionInterface.register("vgkern", compute_transformers_attention)
    # With no mask function, transformers passes no padding mask. The "sdpa" one omits a causal mask and returns bools,
    # which would silently change a model that bypasses AttentionInterface and adds the mask itself.
    AttentionMaskInterface.register("vgkern", AttentionMaskInterface()["eager"])


def compute_transformers_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    position_bias: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Return attention as (batch, queries, heads, dim), and no weights, for (batch, heads, length, dim) inputs."""
    for name in "softcap", "s_aux", "output_attentions":
        if kwargs.get(name) is not None and kwargs[name] is not False:
            raise ValueError(
                f'attn_implementation="vgkern" does not support {name}, which {type(module).__name__} passes;'
                ' use attn_implementation="eager"'
            )
    if position_bias is not None:
        attention_mask = position_bias if attention_mask is None else position_bias + attention_mask
    output = scaled_dot_product_attention(query, key, value, attention_mask, dropout, scale=scaling, enable_gqa=True)
    return output.transpose(1, 2).contiguous(), None
