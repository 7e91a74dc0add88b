"""vgkern.nn.MultiheadAttention against torch.nn.MultiheadAttention."""

import copy
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import vgkern
from python_tests.utils.modules import assert_all_close, make_attention_pair, run_forward_backward
from python_tests.utils.profiling import record_op_names


def make_random_mask(mask_type, shape, device):
    if mask_type is None:
        return None
    is_masked = torch.rand(shape, device=device) < 0.3
    is_masked[..., 0] = False  # torch returns NaN for a fully masked row
    if mask_type == "bool":
        return is_masked
    return torch.randn(shape, device=device).masked_fill(is_masked, -math.inf).requires_grad_(mask_type == "learned")


mask_types = st.sampled_from([None, "bool", "float", "learned"])


@pytest.mark.filterwarnings("ignore:Support for mismatched")
@settings(max_examples=60)
@given(
    seed=st.integers(0, 2**16),
    constructor_options=st.fixed_dictionaries(
        {name: st.booleans() for name in ("bias", "add_bias_kv", "add_zero_attn", "batch_first")}
    ),
    inputs=st.sampled_from(["q=k=v", "q=k", "k=v", "distinct", "kdim, vdim"]),
    is_batched=st.booleans(),
    padding=mask_types,
    mask=st.one_of(mask_types, st.just("causal")),
    mask_per_head=st.booleans(),
    need_weights=st.booleans(),
    average_weights=st.booleans(),
)
def test_matches_torch(
    kernel_backend,
    seed,
    constructor_options,
    inputs,
    is_batched,
    padding,
    mask,
    mask_per_head,
    need_weights,
    average_weights,
):
    torch.manual_seed(seed)
    device, seqlen_q, seqlen_k = kernel_backend.device, 7, 7 if inputs.startswith("q=k") else 11
    kv_dims = {"kdim": 10, "vdim": 6} if inputs == "kdim, vdim" else {"kdim": 24, "vdim": 24}
    fused, baseline = make_attention_pair(device, 24, 2, **constructor_options, **kv_dims)

    def make_tokens(length, feature_dim):
        shape = (length,) if not is_batched else (2, length) if constructor_options["batch_first"] else (length, 2)
        return torch.randn(*shape, feature_dim, device=device, requires_grad=True)

    query = make_tokens(seqlen_q, 24)
    key = query if inputs.startswith("q=k") else make_tokens(seqlen_k, kv_dims["kdim"])
    value = key if inputs.endswith("k=v") else make_tokens(seqlen_k, kv_dims["vdim"])
    kwargs = {"need_weights": need_weights, "average_attn_weights": average_weights}
    kwargs["key_padding_mask"] = make_random_mask(padding, (2, seqlen_k) if is_batched else (seqlen_k,), device)
    if mask == "causal":
        kwargs |= {
            "attn_mask": torch.ones(seqlen_q, seqlen_k, dtype=torch.bool, device=device).triu(1),
            "is_causal": True,
        }
    else:
        kwargs["attn_mask"] = make_random_mask(
            mask, (2 * (1 + is_batched),) * mask_per_head + (seqlen_q, seqlen_k), device
        )
    with record_op_names() as op_names:
        actual = run_forward_backward(fused, (query, key, value), **kwargs)
    assert_all_close(actual, run_forward_backward(baseline, (query, key, value), **kwargs))
    assert {"attention_forward", "attention_backward"} <= set(op_names)
    assert ("attention_weights" in op_names) == need_weights


@pytest.mark.parametrize("average_weights", [False, True])
@pytest.mark.parametrize("seqlen_q, seqlen_k", [(70, 130), (300, 40)])
def test_weights_across_multiple_blocks(backend_config, average_weights, seqlen_q, seqlen_k):
    fused, baseline = make_attention_pair(backend_config.device, 16, 2, batch_first=True)
    inputs = [
        torch.randn(1, length, 16, device=backend_config.device, requires_grad=True)
        for length in (seqlen_q, seqlen_k, seqlen_k)
    ]
    kwargs = {
        "key_padding_mask": make_random_mask("bool", (1, seqlen_k), backend_config.device),
        "average_attn_weights": average_weights,
    }
    assert_all_close(run_forward_backward(fused, inputs, **kwargs), run_forward_backward(baseline, inputs, **kwargs))


@pytest.mark.parametrize("options", [{}, {"kdim": 5, "add_bias_kv": True}, {"bias": False}])
def test_initialization_and_state_dict_match_torch(options):
    baseline = torch.nn.MultiheadAttention(16, 4, **options)
    torch.manual_seed(0)
    fused = vgkern.nn.MultiheadAttention(16, 4, **options)
    torch.testing.assert_close(fused.state_dict(), baseline.state_dict(), rtol=0, atol=0)
    assert not any(baseline.load_state_dict(fused.state_dict()))


def test_returned_weights_include_dropout(kernel_backend):
    fused, _ = make_attention_pair(kernel_backend.device, 16, 2, 0.4, batch_first=True)
    x = torch.randn(2, 40, 16, device=kernel_backend.device, requires_grad=True)
    actual = run_forward_backward(fused, (x, x, x), average_attn_weights=False)
    values = torch.nn.functional.linear(x, fused.in_proj_weight[32:], fused.in_proj_bias[32:]).view(2, 40, 2, 8)
    torch.testing.assert_close(actual[0], fused.out_proj(torch.einsum("bhqk,bkhd->bqhd", actual[1], values).flatten(2)))
    assert (actual[1] == 0).float().mean().item() == pytest.approx(0.4, abs=0.03)
    with vgkern.backend("reference"):
        assert_all_close(actual, run_forward_backward(fused, (x, x, x), average_attn_weights=False))


def test_unused_weights_add_no_backward_op(kernel_backend):
    fused, _ = make_attention_pair(kernel_backend.device, 16, 2)
    x = torch.randn(9, 2, 16, device=kernel_backend.device)
    output, _ = fused(x, x, x)
    with record_op_names() as op_names:
        output.sum().backward()
    assert op_names == ["attention_backward"]


@pytest.mark.parametrize("need_weights", [False, True])
def test_fully_padded_sample_is_finite(backend_config, need_weights):
    fused, _ = make_attention_pair(backend_config.device, 16, 2, batch_first=True)
    x = torch.randn(2, 9, 16, device=backend_config.device, requires_grad=True)
    padding = torch.tensor([[False], [True]], device=backend_config.device).expand(2, 9)
    actual = run_forward_backward(fused, (x, x, x), key_padding_mask=padding, need_weights=need_weights)
    assert all(tensor.isfinite().all() for tensor in actual)
    assert torch.equal(actual[0][1], fused.out_proj.bias.expand(9, 16))


@pytest.mark.parametrize("shape", [(0, 9), (2, 0)])
def test_empty_inputs(backend_config, shape):
    fused, _ = make_attention_pair(backend_config.device, 16, 2, batch_first=True)
    x = torch.randn(*shape, 16, device=backend_config.device, requires_grad=True)
    output, weights, *grads = run_forward_backward(fused, (x, x, x))
    assert (output.shape, weights.shape) == (x.shape, (*shape, shape[1]))
    assert not any(grad.any() for grad in grads)


def test_nested_input_from_manually_converted_encoder():
    baseline = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2).eval()
    fused = copy.deepcopy(baseline)
    for layer in fused.layers:
        state, layer.self_attn = layer.self_attn.state_dict(), vgkern.nn.MultiheadAttention(16, 2, batch_first=True)
        layer.self_attn.load_state_dict(state)
    x, padding = torch.randn(2, 9, 16), torch.arange(9) >= torch.tensor([[9], [4]])
    with torch.no_grad(), record_op_names() as op_names:
        torch.testing.assert_close(fused(x, src_key_padding_mask=padding), baseline(x, src_key_padding_mask=padding))
    assert op_names == ["attention_forward"] * 2


@pytest.mark.parametrize(
    "overrides, message",
    [
        ({"key": torch.zeros(5, 2, 12)}, r"key must be \(length, batch, 16\), got \(5, 2, 12\)"),
        ({"value": torch.zeros(6, 2, 16)}, "key and value the same length"),
        ({"query": torch.zeros(5, 3, 16)}, "the same batch size"),
        ({"attn_mask": torch.zeros(2, 5, 5)}, r"attn_mask must be .*\(4, 5, 5\), got \(2, 5, 5\)"),
        ({"key_padding_mask": torch.zeros(5, 2)}, r"key_padding_mask must be .*\(2, 5\)"),
    ],
)
def test_errors_name_argument(overrides, message):
    with pytest.raises(ValueError, match=message):
        vgkern.nn.MultiheadAttention(16, 2)(
            **dict.fromkeys(["query", "key", "value"], torch.zeros(5, 2, 16)) | overrides
        )
