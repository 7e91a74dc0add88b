"""Sliding-window attention: attention(..., window_size=(left, right))."""

import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention.bias import causal_lower_right
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

import vgkern
from python_tests.utils.accuracy import (
    DTYPES,
    check_attention,
    compute_outputs_and_grads,
    compute_torch_attention,
    make_additive_mask,
    make_random_qkv,
)
from python_tests.utils.threads import use_num_threads

WINDOW_SIZES = st.sampled_from([0, 1, 4, 9, 20, 70, 2**40, None, -1])


@pytest.mark.all_cpu_builds
@settings(max_examples=15)
@given(
    seed=st.integers(0, 2**16),
    dtype=st.sampled_from(DTYPES),
    seqlen_q=st.integers(1, 200),
    seqlen_k=st.integers(1, 200),
    window_size=st.tuples(WINDOW_SIZES, WINDOW_SIZES),
    has_padding=st.booleans(),
    has_attn_mask=st.booleans(),
    is_causal=st.booleans(),
)
def test_random_windows_are_accurate(
    backend_config, seed, dtype, seqlen_q, seqlen_k, window_size, has_padding, has_attn_mask, is_causal
):
    torch.manual_seed(seed)
    check_attention(
        *make_random_qkv(backend_config.device, dtype, 2, 1, seqlen_q, seqlen_k),
        key_padding_mask=torch.rand(2, seqlen_k, device=backend_config.device) < 0.3 if has_padding else None,
        attn_mask=torch.rand(seqlen_q, seqlen_k, device=backend_config.device) < 0.8 if has_attn_mask else None,
        is_causal=is_causal,
        window_size=window_size,
    )


@pytest.mark.all_cpu_builds
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("seqlen_q, seqlen_k", [(150, 150), (150, 70), (70, 150)])
def test_token_contiguous_layout_is_accurate(backend_config, dtype, seqlen_q, seqlen_k):
    inputs = [
        x.mT.contiguous().mT for x in make_random_qkv(backend_config.device, dtype, 2, 1, seqlen_q, seqlen_k, 24, 40)
    ]
    padding = torch.arange(seqlen_k, device=backend_config.device) % 50 > torch.tensor(
        [[50], [40]], device=backend_config.device
    )
    grad_output = torch.randn(2, 1, 40, seqlen_q).to(inputs[0]).mT
    output = check_attention(*inputs, grad_output, key_padding_mask=padding, window_size=(9, 4))[0]
    assert backend_config.backend == "reference" or output.mT.is_contiguous()


@pytest.mark.parametrize("mask_shape", [(100,), (100, 100), (2, 1, 100, 100), (1, 2, 100, 1)], ids=str)
def test_window_matches_dense_mask_with_dropout(backend_config, mask_shape):
    qkv = make_random_qkv(backend_config.device, seqlen_q=100, seqlen_k=100)
    window_mask = make_additive_mask(*qkv[:2], window_size=(3, 6))
    inputs = [
        *qkv,
        torch.randn(mask_shape, device=backend_config.device),
        torch.randn(2, 100, device=backend_config.device),
    ]
    grad_output = torch.randn_like(qkv[0])

    def run_attention(query, key, value, mask, padding, **options):
        torch.manual_seed(1)
        return vgkern.attention(query, key, value, mask, 0.3, key_padding_mask=padding, **options)

    actual = compute_outputs_and_grads(lambda *inputs: run_attention(*inputs, window_size=(3, 6)), inputs, grad_output)
    with vgkern.backend("reference"):
        expected = compute_outputs_and_grads(
            lambda q, k, v, mask, padding: run_attention(q, k, v, mask + window_mask, padding), inputs, grad_output
        )
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=1e-4)


def test_result_is_independent_of_thread_count():
    inputs = make_random_qkv("cpu", batch_size=1, num_heads=1, seqlen_q=700, seqlen_k=700)
    run_attention, results = functools.partial(vgkern.attention, window_size=(9, 30)), []
    for num_threads in 1, 6:
        with use_num_threads(num_threads):
            results.append(compute_outputs_and_grads(run_attention, inputs, inputs[0]))
    torch.testing.assert_close(*results, rtol=0, atol=0)


class OutputElementCounter(TorchDispatchMode):
    element_count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        outputs = function(*args, **(kwargs or {}))
        self.element_count += sum(x.numel() for x in tree_leaves(outputs) if isinstance(x, torch.Tensor))
        return outputs


@pytest.mark.filterwarnings("ignore::vgkern.FallbackWarning")
@pytest.mark.parametrize("backend", ["cpu", "reference", "SDPA"])
def test_work_is_linear_in_seqlen(backend, monkeypatch):
    if backend == "SDPA":
        monkeypatch.setattr(
            "vgkern.ops.attention.api.ATTENTION.get_unsupported_reason",
            lambda *_: "the kernels are disabled by this test",
        )
    counts = []
    for length in 512, 2048:
        inputs, padding = make_random_qkv("cpu", seqlen_q=length, seqlen_k=length), torch.rand(2, length) < 0.2
        options = {"key_padding_mask": padding, "window_size": (9, 9)}
        with vgkern.backend("auto" if backend == "SDPA" else backend):
            with OutputElementCounter() as element_counter, FlopCounterMode(display=False) as flops:
                compute_outputs_and_grads(
                    lambda *qkv, options=options: vgkern.attention(*qkv, **options), inputs, inputs[0]
                )
            if length == 512:
                check_attention(*inputs, **options)
        counts.append((element_counter.element_count, flops.get_total_flops()))
    assert all(long_count <= 4.1 * short_count for short_count, long_count in zip(*counts, strict=True))


def test_seqlen_of_one_million():
    """A dense score matrix would need 4 TB."""
    value = torch.arange(1e6).view(1, 1, -1, 1)
    query = torch.zeros_like(value)
    output = vgkern.attention(query, query, value, window_size=(2, 0))
    torch.testing.assert_close(output[:, :, 2:], value[:, :, 1:-1])


@pytest.mark.parametrize(
    "window_size, error", [(19, TypeError), ((1, 2, 3), TypeError), ((1.5, 2), TypeError), ((-2, 3), ValueError)]
)
def test_invalid_window_size_raises(window_size, error):
    with pytest.raises(error, match="window_size must be"):
        vgkern.attention(*make_random_qkv("cpu"), window_size=window_size)


def test_lower_right_window_ends_at_last_key(backend_config):
    query, key = (
        torch.zeros(1, 1, 1, 8, device=backend_config.device),
        torch.zeros(1, 1, 8, 8, device=backend_config.device),
    )
    identity = torch.eye(8, device=backend_config.device)[None, None]
    weights = vgkern.attention(query, key, identity, causal_lower_right(1, 8), window_size=(2, 0))
    assert weights.flatten().nonzero().flatten().tolist() == [5, 6, 7]


@pytest.mark.filterwarnings("ignore:Lower right causal bias")
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("window_size", [(0, 0), (3, 5), (30, None), (None, 0)], ids=str)
@pytest.mark.parametrize("seqlen_q, seqlen_k", [(5, 20), (20, 5), (9, 9)])
def test_lower_right_window_matches_dense_mask(kernel_backend, seqlen_q, seqlen_k, window_size, is_causal):
    inputs = make_random_qkv(kernel_backend.device, torch.float32, 2, 1, seqlen_q, seqlen_k)
    grad_output, offset = torch.randn_like(inputs[0]), seqlen_k - seqlen_q
    dense_mask = torch.ones(seqlen_q, seqlen_k, dtype=torch.bool, device=kernel_backend.device).tril(offset)
    if window_size[0] is not None:
        dense_mask = dense_mask.triu(offset - window_size[0])
    masks = {"key_padding_mask": torch.rand(2, seqlen_k, device=kernel_backend.device) < 0.2, "is_causal": is_causal}
    bias = causal_lower_right(seqlen_q, seqlen_k)
    actual = compute_outputs_and_grads(
        lambda *qkv: vgkern.attention(*qkv, bias, window_size=window_size, **masks), inputs, grad_output
    )
    expected = compute_outputs_and_grads(
        lambda *qkv: compute_torch_attention(*qkv, attn_mask=dense_mask, **masks), inputs, grad_output
    )
    torch.testing.assert_close(actual, expected)


def test_lower_right_window_rejects_mismatched_lengths():
    with pytest.raises(
        ValueError, match=r"attn_mask must have lengths .* = \(9, 11\), got causal_lower_right\(1, 11\)"
    ):
        vgkern.attention(*make_random_qkv("cpu"), causal_lower_right(1, 11), window_size=(2, 0))
