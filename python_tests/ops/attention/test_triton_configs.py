"""Each algorithm of the Triton kernels. The configuration tables select among them, so here each is forced."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import vgkern
from python_tests.utils import backend_configs
from python_tests.utils.accuracy import assert_accurate, check_attention, compute_outputs_and_grads, make_random_qkv

pytest.importorskip("triton")

from vgkern.ops.attention.api import ATTENTION
from vgkern.ops.attention.params import Inputs, Options, split_problems
from vgkern.ops.attention.triton import configs, launch
from vgkern.ops.attention.triton.configs import BlockConfig, ConfigPair, override_configs

FORWARD_CONFIG = BlockConfig(64, 32, 4, 1, "fp16x3", packs_key_padding=True)
ALGORITHMS = {
    "two passes": ConfigPair(
        FORWARD_CONFIG, BlockConfig(32, 64, 4, 1, "fp16x3", dq_block_n=32, packs_key_padding=True)
    ),
    "one pass": ConfigPair(FORWARD_CONFIG._replace(block_m=16, block_n=64), BlockConfig(32, 64, 4, 1, "fp16x3")),
    "one pass, query-major": ConfigPair(
        FORWARD_CONFIG._replace(block_n=16), BlockConfig(64, 64, 4, 1, "fp16x3", key_axis=1)
    ),
}


@pytest.fixture(params=ALGORITHMS)
def device(request):
    with backend_configs.TRITON[0].activate(), override_configs(ALGORITHMS[request.param]):
        yield backend_configs.TRITON[0].device


def run_local_attention(query, key, value, mask, padding):
    return [vgkern.attention(query, key, value, mask, 0.2, key_padding_mask=padding, window_size=(20, 3))]


def run_attention_with_weights(query, key, value, mask, padding):
    inputs = Inputs(query, key, value, padding=padding, mask=mask)
    return ATTENTION(Options(dropout_p=0.2, weights="averaged"), inputs)[:2]


def run_co_attention(query, key, value, mask, padding):
    masks = {"x_padding_mask": mask[None, :, 0] > 1, "y_padding_mask": padding > 1}
    return vgkern.co_attention([query] * 3, [key, key, value], **masks, dropout_p=0.2)


def run_proposal_attention(query, key, value, mask, padding):
    windows = torch.tensor([5, 70], device=query.device).expand(1, query.shape[2], 2)
    return vgkern.proposal_attention(query, key, value, windows, key_padding_mask=padding > 1, dropout_p=0.2)


@pytest.mark.parametrize(
    "op", [run_local_attention, run_attention_with_weights, run_co_attention, run_proposal_attention]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_every_feature_matches_reference(device, op, dtype):
    qkv = make_random_qkv(device, dtype, 1, 1, 40, 75, 24)
    masks = [torch.randn(shape).to(qkv[0]) for shape in ((40, 75), (1, 75))]
    learns_masks = op in (run_local_attention, run_attention_with_weights)
    differentiable_inputs, constant_inputs = ([*qkv, *masks], []) if learns_masks else (qkv, masks)
    with vgkern.backend("reference"):
        grad_outputs = [torch.randn_like(output) for output in op(*qkv, *masks)]

    def run_in_dtype(dtype):
        torch.manual_seed(1)
        inputs = [tensor.to(dtype) for tensor in differentiable_inputs]
        return compute_outputs_and_grads(lambda *inputs: op(*inputs, *constant_inputs), inputs, grad_outputs)

    actual = run_in_dtype(dtype)
    with vgkern.backend("reference"):
        assert_accurate(actual, run_in_dtype(dtype), run_in_dtype(torch.float64), dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("padded_range", [(0, 64), (64, 128), (100, 150), (0, 150)], ids=str)
def test_fully_padded_key_blocks_with_nan(device, dtype, padded_range):
    query, key, value = make_random_qkv(device, dtype, 1, 1, 40, 150)
    padding = torch.zeros(1, 150, dtype=torch.bool, device=device)
    padding[:, slice(*padded_range)] = True
    grad_output = torch.randn_like(query)
    expected = check_attention(query, key, value, grad_output, key_padding_mask=padding)
    key[:, :, padding[0]], value[:, :, padding[0]] = math.nan, math.inf
    actual = compute_outputs_and_grads(
        lambda *qkv: vgkern.attention(*qkv, key_padding_mask=padding), (query, key, value), grad_output
    )
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@settings(max_examples=6)
@given(
    seed=st.integers(0, 2**16),
    query_exponent=st.integers(-15, 15),
    value_exponent=st.integers(-12, 12),
    grad_exponent=st.integers(-12, 4),
)
def test_float32_accuracy_is_independent_of_magnitude(device, seed, query_exponent, value_exponent, grad_exponent):
    torch.manual_seed(seed)
    query, key, value = make_random_qkv(device, torch.float32, 1, 1, 20, 70)
    query, key, value = query * 10.0**query_exponent, key * 10.0**-query_exponent, value * 10.0**value_exponent
    check_attention(query, key, value, torch.randn_like(query) * 10.0**grad_exponent)


@pytest.mark.parametrize("magnitude", [1e3, 1e6, 1e20])
@pytest.mark.parametrize("input_index", range(3), ids=["query", "key", "value"])
def test_unused_outlier_token_does_not_affect_float32_accuracy(device, input_index, magnitude):
    """The outlier is a query with a zero gradient or a masked key, so the results must be those without it."""
    inputs = make_random_qkv(device, torch.float32, 1, 1, 20, 70)
    grad_output = torch.randn_like(inputs[0])
    grad_output[:, :, 3] = 0
    attn_mask = (torch.arange(70, device=device) != 3).repeat(20, 1)
    expected = check_attention(*inputs, grad_output, attn_mask=attn_mask)
    inputs[input_index][:, :, 3] *= magnitude
    actual = compute_outputs_and_grads(lambda *qkv: vgkern.attention(*qkv, attn_mask), inputs, grad_output)
    actual[0][:, :, 3] = expected[0][:, :, 3]
    torch.testing.assert_close(actual, expected, rtol=0, atol=3e-6)


@pytest.mark.parametrize("fill", [math.nan, math.inf])
def test_non_finite_query_does_not_affect_other_outputs(device, fill):
    query, key, value = make_random_qkv(device, torch.float32, 1, 1, 20, 70)
    expected = vgkern.attention(query, key, value)
    query[:, :, 0] = fill
    torch.testing.assert_close(vgkern.attention(query, key, value)[:, :, 1:], expected[:, :, 1:], rtol=0, atol=2e-6)


def test_ordinary_inputs_do_not_use_the_fallback(device):
    inputs = Inputs(*make_random_qkv(device, torch.float32, 1, 2, 20, 70))
    inputs.key[0, 1, 5] *= 1e5
    inv_row_sum = ATTENTION(Options(), inputs).softmax_stats[0, :, 1]
    assert inv_row_sum.signbit().tolist() == [[False] * 20, [True] * 20]


def test_fully_padded_query_block_does_not_use_the_fallback(device):
    x_qkv, y_qkv = (make_random_qkv(device, torch.float32, 1, 1, seqlen, seqlen) for seqlen in (70, 20))
    query_padding = torch.arange(70, device=device)[None] >= 10
    inputs = Inputs(*x_qkv, query_padding=query_padding, y_query=y_qkv[0], y_key=y_qkv[1], y_value=y_qkv[2])
    assert not ATTENTION(Options(co_attention=True), inputs).softmax_stats[:, :, 1].signbit().any()


@pytest.mark.parametrize(
    "head_count, seqlens, expected",
    [
        (8, [(128, 64)], "up to 64 keys"),
        (8, [(17, 128)], "up to 128 keys"),
        (8, [(161, 161)], configs.ANY_LENGTH),
        (128, [(161, 512)], "up to 512 keys"),
        (128, [(161, 513)], configs.ANY_LENGTH),
        (256, [(8, 256)], configs.FEW_QUERIES),
        (800, [(128, 32), (32, 128)], "up to 64 keys"),
        (800, [(600, 32), (32, 600)], configs.ANY_LENGTH),
    ],
)
def test_shape_classes(head_count, seqlens, expected):
    assert configs.classify_shapes(head_count, seqlens) == expected


@pytest.mark.parametrize("seqlen_q, seqlen_k", [(128, 32), (75, 128)])
def test_default_is_one_pass_only_for_standard_attention(monkeypatch, tmp_path, seqlen_q, seqlen_k):
    monkeypatch.setenv("VGKERN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(configs, "get_device_arch", lambda device: 90)
    x, y = (torch.empty(1, 8, seqlen, 32, dtype=torch.bfloat16) for seqlen in (seqlen_q, seqlen_k))

    def is_one_pass(options, **tensors):
        problems = split_problems(options, None, Inputs(x, y, y, **tensors))
        return launch._select_configs(problems).backward.dq_block_n == 0

    assert is_one_pass(Options())
    assert not is_one_pass(Options(co_attention=True), y_query=y, y_key=x, y_value=x)
    assert not is_one_pass(Options(), windows=torch.zeros(1, seqlen_q, 2, dtype=torch.int64))
