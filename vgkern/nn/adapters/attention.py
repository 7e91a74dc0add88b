"""The replacement rules for subclasses of torch's attention, and for Conditional DETR's copy without projections."""

import functools
import numbers
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vgkern.nn.adapters.proxy import sample_normal
from vgkern.nn.adapters.rule import DEFAULT_TEST_SIZES, DROPOUT_P, ReplacementRule, TestCase, has_attributes
from vgkern.nn.adapters.swapped import SwappedModule
from vgkern.nn.multihead import MultiheadAttention, cast_weights, convert_attn_mask, copy_masks_for_backward
from vgkern.nn.parameters import project_output
from vgkern.ops.attention.api import ATTENTION
from vgkern.ops.attention.params import Inputs, Options, merge_heads, split_heads
from vgkern.ops.checks import check_tensor

_COMMON_ARGUMENT_NAMES = "query", "key", "value", "key_padding_mask", "need_weights", "attn_mask"
_BATCH_SIZE, _SEQLEN_Q, _SEQLEN_K = DEFAULT_TEST_SIZES.values()


class SwappedSubclass(SwappedModule, MultiheadAttention):
    """The fused base class of a swapped subclass of nn.MultiheadAttention."""

    fused_forward = MultiheadAttention.forward


class SwappedCopy(SwappedModule):
    """The fused base class of attention on projected inputs. The value dimension may differ from the key's."""

    discard_weights = False

    def fused_forward(
        self: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        dummy: bool = True,
        *,
        dummies: int,
        batch_first: bool,
        weights_before_dropout: bool,
    ) -> tuple[Tensor, Tensor | None]:
        """Return (output, weights). Pickles store the keyword-only arguments by name in EquivalenceResult.variant."""
        for name, tokens in ("query", query), ("key", key), ("value", value):
            check_tensor(name, tokens)
            if tokens.dim() != 3:
                raise ValueError(f"{name} must have 3 dimensions, got shape {tuple(tokens.shape)}")
        if query.shape[2] != self.embed_dim or key.shape[2] != self.embed_dim or value.shape[2] % self.num_heads:
            raise ValueError(
                f"the last dimension must be embed_dim={self.embed_dim} in query and key, and a multiple of"
                f" num_heads={self.num_heads} in value, got {query.shape[2]}, {key.shape[2]} and {value.shape[2]}"
            )
        # Weights from before dropout are the input of a loss, so they are never discarded.
        returns_weights = need_weights and (weights_before_dropout or not self.discard_weights)
        options = Options(
            dropout_p=self.dropout if self.training else 0.0,
            weights="averaged" if returns_weights else "none",
            weights_before_dropout=weights_before_dropout,
            heads=self.num_heads,
            batch_first=batch_first,
        )
        key_padding_mask, attn_mask = copy_masks_for_backward(key_padding_mask, attn_mask)
        if torch.is_grad_enabled():  # the original saves the scaled query and contiguous keys and values
            query, key, value = query.clone(), key.contiguous(), value.contiguous()
        if attn_mask is not None:
            attn_mask = convert_attn_mask(attn_mask, query, key, self.num_heads, batch_first)
        if dummies and dummy:
            value = _zero_dummy_values(value, dummies, batch_first)
        results = ATTENTION(options, Inputs(query, key, value, padding=key_padding_mask, mask=attn_mask))
        return project_output(self, results.output), cast_weights(results.weights)


def _zero_dummy_values(value: Tensor, num_dummies: int, batch_first: bool) -> Tensor:
    """Zero the first `num_dummies` values. CG-DETR's dummy keys enter the softmax, but not the output."""
    if batch_first:
        return F.pad(value[:, num_dummies:], (0, 0, num_dummies, 0))
    return F.pad(value[num_dummies:], (0, 0, 0, 0, num_dummies, 0))


def _run_copy_with_torch_dropout(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    need_weights: bool = True,
    dummy: bool = True,
    *,
    dummies: int,
    batch_first: bool,
    weights_before_dropout: bool,
    **unused_masks: None,
) -> tuple[Tensor, Tensor | None]:
    """Compute SwappedCopy.fused_forward with F.dropout and without masks."""
    options = Options(weights="per head", heads=module.num_heads, batch_first=batch_first)
    weights = ATTENTION(options, Inputs(query, key, value)).weights
    dropped_weights = F.dropout(weights, module.dropout)
    value = _zero_dummy_values(value, dummies if dummy else 0, batch_first)
    output = project_output(module, merge_heads(dropped_weights @ split_heads(value, options), options))
    return output, (weights if weights_before_dropout else dropped_weights).mean(1) if need_weights else None


def _matches_copy_structure(module: Any) -> bool:
    """Return whether `module` has the attributes of torch's attention, except the input projection."""
    return (
        has_attributes(module, embed_dim=int, num_heads=int, dropout=numbers.Real, out_proj=nn.Linear)
        and not isinstance(module, nn.MultiheadAttention)
        and getattr(module, "in_proj_weight", None) is None
    )


def _get_copy_variants(module: Any) -> list[dict[str, Any]]:
    """Return the candidate keyword-only arguments of SwappedCopy.fused_forward for `module`."""
    common_arguments = {
        "dummies": getattr(module, "num_dummies", 0),
        "batch_first": getattr(module, "batch_first", False),
    }
    return [{**common_arguments, "weights_before_dropout": value} for value in (False, True)]


def _get_key_and_value_dims(module: Any) -> tuple[int, int]:
    is_subclass = isinstance(module, nn.MultiheadAttention)
    return (module.kdim, module.vdim) if is_subclass else (module.embed_dim, module.out_proj.in_features)


def _make_qkv(module: Any, batch_size: int, seqlen_q: int, seqlen_k: int, std: float = 1) -> dict[str, Any]:
    kdim, vdim = _get_key_and_value_dims(module)
    shapes = {"query": (seqlen_q, module.embed_dim), "key": (seqlen_k, kdim), "value": (seqlen_k, vdim)}
    batch_axis = 0 if getattr(module, "batch_first", False) else 1
    return {
        name: (std * sample_normal(*shape[:batch_axis], batch_size, *shape[batch_axis:])).requires_grad_()
        for name, shape in shapes.items()
    }


def _make_traced_case(
    module: Any, batch_size: int, seqlen_q: int, seqlen_k: int, *, training: bool, has_masks: bool
) -> TestCase:
    seqlen_k += getattr(module, "num_dummies", 0)
    arguments = _make_qkv(module, batch_size, seqlen_q, seqlen_k) | {"need_weights": training == has_masks}
    if has_masks:
        arguments["key_padding_mask"] = torch.arange(seqlen_k, device="cpu").repeat(batch_size, 1) == 1
        arguments["attn_mask"] = sample_normal(seqlen_q, seqlen_k)
    description = f"in {'training' if training else 'evaluation'} mode {'with' if has_masks else 'without'} masks"
    return TestCase(description, arguments, training, DROPOUT_P if not (training and has_masks) else 0.0)


_TRACED_CASES = [
    functools.partial(_make_traced_case, training=training, has_masks=has_masks)
    for training in (True, False)
    for has_masks in (True, False)
]


def _generate_test_cases(module: Any) -> Iterator[TestCase]:
    """Yield the test cases for a subclass or a copy of torch's attention."""
    is_subclass = isinstance(module, nn.MultiheadAttention)
    kdim, vdim = _get_key_and_value_dims(module)
    num_dummies = getattr(module, "num_dummies", 0)
    seqlen_k = _SEQLEN_K + num_dummies

    def make_qkv(batch_size: int = _BATCH_SIZE, seqlen_q: int = _SEQLEN_Q, std: float = 1) -> dict[str, Any]:
        return _make_qkv(module, batch_size, seqlen_q, seqlen_k, std)

    def make_bool_mask(*leading_shape: int) -> Tensor:
        """Return a random mask in which the last key is never masked."""
        return F.pad(sample_normal(*leading_shape, seqlen_k - 1) > 0.3, (0, 1))

    qkv, padding_mask = make_qkv(), make_bool_mask(_BATCH_SIZE)
    mask_shapes = {"2-D": (_SEQLEN_Q,), "3-D": (_BATCH_SIZE * module.num_heads, _SEQLEN_Q)}
    yield TestCase("with default arguments", qkv)
    yield TestCase("in evaluation mode", qkv, training=False, dropout_p=DROPOUT_P)
    yield TestCase("with a padding mask", {**qkv, "key_padding_mask": padding_mask})
    float_padding_mask = sample_normal(_BATCH_SIZE, seqlen_k)
    yield TestCase("with a float padding mask", {**qkv, "key_padding_mask": float_padding_mask}, optional=True)
    for label, shape in mask_shapes.items():
        yield TestCase(f"with a {label} bool attn_mask", {**qkv, "attn_mask": make_bool_mask(*shape)})
        float_mask = sample_normal(*shape, seqlen_k).requires_grad_()
        yield TestCase(f"with a {label} float attn_mask", {**qkv, "attn_mask": float_mask})
    attn_mask = make_bool_mask(*mask_shapes["3-D"])
    masked_arguments = {**qkv, "key_padding_mask": padding_mask, "need_weights": True, "attn_mask": attn_mask}
    yield TestCase("with both masks", masked_arguments)
    yield TestCase("with need_weights=False", {**masked_arguments, "need_weights": False})
    fully_padded_arguments = {**qkv, "key_padding_mask": F.pad(padding_mask[1:], (0, 0, 1, 0), value=True)}
    yield TestCase("on a fully padded sample", fully_padded_arguments, optional=True, allow_nan=True)
    yield TestCase("on large scores", make_qkv(std=8))
    yield TestCase("on one sample with one query", make_qkv(1, 1))  # the trace covers only sizes from 2 up
    yield TestCase("on one key", _make_qkv(module, _BATCH_SIZE, _SEQLEN_Q, 1 + num_dummies))
    square_qkv = make_qkv(seqlen_q=seqlen_k)
    if module.embed_dim == kdim == vdim:
        yield TestCase("in self-attention", dict.fromkeys(square_qkv, square_qkv["query"]))
    if is_subclass:
        unbatched_qkv = {name: tensor.detach().squeeze().requires_grad_() for name, tensor in make_qkv(1).items()}
        yield TestCase("without a batch axis", unbatched_qkv, optional=True)
        yield TestCase("with per-head weights", {**masked_arguments, "average_attn_weights": False}, optional=True)
        causal_mask = torch.ones(seqlen_k, seqlen_k, dtype=torch.bool, device="cpu").triu(1)
        causal_arguments = {
            "key_padding_mask": None,
            "attn_mask": causal_mask,
            "average_attn_weights": True,
            "is_causal": True,
        }
        yield TestCase("with is_causal=True", {**square_qkv, **causal_arguments, "need_weights": False}, optional=True)
    else:
        for dummy in True, False:
            yield TestCase(f"with dummy={dummy}", {**masked_arguments, "dummy": dummy}, optional=True)
    for need_weights in True, False:
        yield TestCase("with dropout", {**qkv, "need_weights": need_weights}, dropout_p=DROPOUT_P)


SUBCLASS_RULE = ReplacementRule(
    display_name="attention module",
    fused_class=SwappedSubclass,
    matches_structure=lambda module: isinstance(module, nn.MultiheadAttention),
    member_names=(
        *(f"{prefix}_proj_weight" for prefix in ("in", "q", "k", "v")),
        *("in_proj_bias", "bias_k", "bias_v", "out_proj"),
    ),
    argument_names=(*_COMMON_ARGUMENT_NAMES, "average_attn_weights", "is_causal"),
    output_names=("outputs", "weights"),
    generate_test_cases=_generate_test_cases,
    traced_cases=_TRACED_CASES,
    run_with_torch_dropout=nn.MultiheadAttention.forward,
)
COPY_RULE = ReplacementRule(
    display_name="attention module",
    fused_class=SwappedCopy,
    matches_structure=_matches_copy_structure,
    member_names=("out_proj",),
    argument_names=(*_COMMON_ARGUMENT_NAMES, "dummy"),
    output_names=("outputs", "weights"),
    generate_test_cases=_generate_test_cases,
    traced_cases=_TRACED_CASES,
    get_variants=_get_copy_variants,
    run_with_torch_dropout=_run_copy_with_torch_dropout,
)
