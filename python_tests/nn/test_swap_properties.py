"""Random sequences of modifications and calls give equal results on a swapped and an unswapped model."""

import contextlib
import functools
import random

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parametrizations, prune

import vgkern
from python_tests.utils.modules import patch_with_scaling
from python_tests.utils.third_party import AttentionSubclass, UnprojectedAttention

# Batch size equals length, so that a shape is valid in both layouts. The fused dropout requires 4,096 elements.
LENGTH = EMBED_DIM = 16


def make_model(architecture, seed):
    torch.manual_seed(seed)
    rng = random.Random(seed)
    batch_first = rng.random() < 0.7
    options = {"dim_feedforward": 16, "dropout": 0.0, "batch_first": batch_first, "norm_first": rng.random() < 0.3}
    options["activation"] = rng.choice(["relu", "gelu", nn.ReLU(), nn.GELU("tanh"), nn.PReLU()])
    match architecture:
        case "attention":
            extra_options = {name: rng.random() < 0.2 for name in ("add_bias_kv", "add_zero_attn")}
            return nn.MultiheadAttention(EMBED_DIM, rng.choice([1, 2, 2]), batch_first=batch_first, **extra_options)
        case "subclass":
            return AttentionSubclass(0.0, batch_first=batch_first)
        case "copy":
            return UnprojectedAttention(dropout=0.0, vdim=EMBED_DIM)
        case "encoder_layer":
            return nn.TransformerEncoderLayer(EMBED_DIM, 2, **options)
        case "encoder":
            return nn.TransformerEncoder(nn.TransformerEncoderLayer(EMBED_DIM, 2, **options), 2)
        case "decoder_layer":
            return nn.TransformerDecoderLayer(EMBED_DIM, 2, **options)


def select_module(model, rng, cls=nn.Module):
    """Return a random submodule of class `cls`, or an unrelated module if there is none."""
    return rng.choice([module for module in model.modules() if isinstance(module, cls)] or [nn.Linear(2, 2)])


def scale_output(module, args, output):
    return (output[0] * 1.5, *output[1:]) if isinstance(output, tuple) else output * 1.5


def scale_input_in_place(module, args):
    args[0].mul_(0.5)


def shift_masks(module, args, kwargs):
    return args, {name: value + 0.5 if torch.is_tensor(value) else value for name, value in kwargs.items()}


def set_dropout_p(model, rng, stack):
    select_module(model, rng, nn.Dropout).p = rng.choice([1e-9, 1e-9, 1.0])  # the mask is deterministic at both


def patch_torch(model, rng, stack):
    functions = "linear", "dropout", "layer_norm", "multi_head_attention_forward", "scaled_dot_product_attention"
    classes = nn.MultiheadAttention, nn.Dropout, nn.LayerNorm, nn.Linear, nn.PReLU, UnprojectedAttention
    targets = [*((F, name) for name in functions), *((cls, "forward") for cls in classes)]
    stack.enter_context(patch_with_scaling(*rng.choice(targets)))


def replace_submodule(model, rng, stack):
    layer = select_module(model, rng, nn.TransformerEncoderLayer | nn.TransformerDecoderLayer)
    setattr(layer, *rng.choice([("activation", nn.SiLU()), ("dropout1", nn.Tanh()), ("norm2", nn.LayerNorm(16, 0.1))]))


def update_parameter(model, rng, stack):
    parameter = rng.choice(list(model.parameters()))
    parameter.data += 0.1 * torch.randn_like(parameter)


def reparametrize_weight(model, rng, stack):
    linear = select_module(model, rng, nn.Linear)
    if isinstance(linear.weight, nn.Parameter):
        rng.choice([parametrizations.weight_norm, functools.partial(prune.l1_unstructured, amount=0.3)])(
            linear, "weight"
        )


MODIFICATIONS = [
    lambda model, rng, stack: model.eval(),
    lambda model, rng, stack: select_module(model, rng).train(rng.random() < 0.5),
    lambda model, rng, stack: select_module(model, rng).requires_grad_(False),
    lambda model, rng, stack: rng.choice(list(model.parameters())).requires_grad_(False),
    lambda model, rng, stack: select_module(model, rng).register_forward_hook(scale_output),
    lambda model, rng, stack: select_module(model, rng).register_forward_pre_hook(scale_input_in_place),
    lambda model, rng, stack: select_module(model, rng).register_forward_pre_hook(shift_masks, with_kwargs=True),
    lambda model, rng, stack: select_module(model, rng).register_full_backward_pre_hook(
        lambda _, grads: tuple(None if grad is None else 2 * grad for grad in grads)
    ),
    lambda model, rng, stack: stack.enter_context(nn.modules.module.register_module_forward_hook(scale_output)),
    lambda model, rng, stack: stack.enter_context(patch_with_scaling(select_module(model, rng), "forward")),
    set_dropout_p,
    patch_torch,
    replace_submodule,
    update_parameter,
    reparametrize_weight,
]


def make_mask(rng, shape):
    """Return None, or a bool, 0/-inf or finite mask with at least one unmasked key per row."""
    is_masked = torch.rand(shape) < 0.3
    is_masked[..., 0] = False
    if rng.random() < 0.5:
        is_masked = is_masked.cumsum(-1) > 0
    float_masks = (torch.zeros(shape).masked_fill(is_masked, value) for value in (-torch.inf, -2.0))
    return rng.choice([None, None, is_masked, is_masked, *float_masks])


def call_model(model, rng, x, memory, masks):
    attn_mask, key_padding_mask = masks
    is_causal = rng.random() < 0.2
    if isinstance(model, nn.TransformerDecoderLayer):
        return [model(x, memory, attn_mask, memory_key_padding_mask=key_padding_mask, tgt_is_causal=is_causal)]
    if isinstance(model, nn.TransformerEncoderLayer | nn.TransformerEncoder):
        return [model(x, attn_mask, key_padding_mask, is_causal)]
    key, value = rng.choice([(x, x), (x, x), (x, memory), (memory, memory)])
    options = {"attn_mask": attn_mask, "key_padding_mask": key_padding_mask, "need_weights": rng.random() < 0.5}
    if isinstance(model, nn.MultiheadAttention):
        options |= {"is_causal": is_causal, "average_attn_weights": rng.random() < 0.5}
    return [output for output in model(x, key, value, **options) if output is not None]


def run_step(model, rng):
    """Return the output strides, outputs and gradients of one random call, with in-place updates before backward."""
    leaves = [torch.randn(LENGTH, LENGTH, EMBED_DIM, requires_grad=True) for _ in range(2)]
    attn_mask_shape = rng.choice([(LENGTH, LENGTH), (LENGTH, LENGTH), (2 * LENGTH, LENGTH, LENGTH)])
    masks = [make_mask(rng, attn_mask_shape), make_mask(rng, (LENGTH, LENGTH))]
    with torch.set_grad_enabled(rng.random() < 0.6):
        inputs = [leaf.clone().transpose(0, rng.choice([0, 0, 1])) for leaf in leaves]
        outputs = call_model(model, rng, *inputs, masks)
        torch.manual_seed(0)  # the fused dropout advances the generator differently
        for tensor in *inputs, *masks, outputs[0]:
            if rng.random() < 0.2 and tensor is not None:
                tensor.mul_(tensor.new_tensor(0 if tensor.dtype == torch.bool else 0.5))
        loss = sum((output * torch.randn(output.shape)).sum() for output in outputs)
    leaves += [parameter for parameter in model.parameters() if parameter.requires_grad]
    grads = torch.autograd.grad(loss, leaves, retain_graph=True, materialize_grads=True) if loss.requires_grad else ()
    return outputs[0].stride(), [*outputs, *grads]


def run_sequence(model, modifications, seed):
    """Return the result of run_step, or its exception, for two steps before and after each modification."""
    results = []
    with contextlib.ExitStack() as stack:
        for index, apply_modification in enumerate([lambda *_: None, *modifications]):
            rng = random.Random(f"{seed} {index}")
            torch.manual_seed(rng.getrandbits(32))
            apply_modification(model, rng, stack)
            for step_seed in rng.getrandbits(32), rng.getrandbits(32):
                torch.manual_seed(step_seed)
                try:
                    results.append(run_step(model, random.Random(step_seed)))
                except Exception as error:
                    results.append(error)
    return results


@pytest.mark.filterwarnings("ignore::UserWarning", "error::vgkern.FallbackWarning")
@pytest.mark.parametrize("architecture", ["attention", "subclass", "copy", "encoder_layer", "encoder", "decoder_layer"])
@settings(max_examples=20)
@given(
    seed=st.integers(0, 2**16),
    training=st.booleans(),
    modifications=st.lists(st.sampled_from(MODIFICATIONS), max_size=4),
)
def test_swapped_model_matches_after_modifications(architecture, seed, training, modifications):
    baseline, swapped_model = (make_model(architecture, seed).train(training) for _ in range(2))
    vgkern.swap(swapped_model, verbose=False)
    results = (run_sequence(model, modifications, seed) for model in (swapped_model, baseline))
    for actual, expected in zip(*results, strict=True):
        if isinstance(expected, Exception) or not all(tensor.isfinite().all() for tensor in expected[1]):
            continue  # the swapped model may return a value where torch raises or returns NaN
        if isinstance(actual, Exception):
            raise actual
        assert actual[0] == expected[0]
        scale = max(1, *(tensor.abs().max().item() for tensor in expected[1]))
        torch.testing.assert_close(actual[1], expected[1], rtol=1e-4, atol=1e-4 * scale)
