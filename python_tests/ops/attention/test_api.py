import pytest
import torch

import vgkern
from benchmarks.memory import measure_saved_bytes
from python_tests.utils.accuracy import (
    check_attention,
    compute_outputs_and_grads,
    compute_torch_attention,
    make_random_qkv,
)
from python_tests.utils.threads import use_num_threads
from vgkern.ops import backends


def make_zeros(*shape, **options):
    return torch.zeros(shape, **options)


@pytest.mark.parametrize(
    "overrides, error, message",
    [
        ({"query": [1.0]}, TypeError, "query must be a tensor, got list"),
        ({"query": make_zeros(2, 9, 16)}, ValueError, r"query must be \(batch, heads, length, dim\).*got \(2, 9, 16\)"),
        ({"query": make_zeros(2, 2, 9, 16).to_sparse()}, TypeError, "query must be a dense tensor"),
        ({"key": make_zeros(2, 2, 11, 8)}, ValueError, r"key must be \(2, 2, keys, 16\).*got \(2, 2, 11, 8\)"),
        ({"key": make_zeros(2, 2, 11, 16, device="meta")}, ValueError, "key must be on cpu.*got meta"),
        ({"value": make_zeros(2, 2, 12, 16)}, ValueError, r"value must be \(2, 2, 11, dim\)"),
        (
            {"value": make_zeros(2, 2, 11, 16).half()},
            TypeError,
            "query and value must have the same dtype, got.*float16",
        ),
        ({"value": make_zeros(2, 2, 11, 16).long()}, TypeError, "value must be floating point, got torch.int64"),
        ({"attn_mask": make_zeros(9, 12)}, ValueError, r"attn_mask must broadcast to .*\(2, 2, 9, 11\), got \(9, 12\)"),
        ({"attn_mask": make_zeros(1, 2, 2, 9, 11)}, ValueError, "attn_mask must broadcast"),
        (
            {"attn_mask": make_zeros(9, 11).byte()},
            TypeError,
            "attn_mask must be bool or floating point, got torch.uint8",
        ),
        ({"key_padding_mask": make_zeros(11, 2)}, ValueError, r"key_padding_mask must be .*\(2, 11\), got \(11, 2\)"),
        ({"dropout_p": 1.5}, ValueError, "dropout_p must be from 0 to 1, got 1.5"),
        ({"dropout_p": float("nan")}, ValueError, "dropout_p must be from 0 to 1, got nan"),
    ],
)
def test_invalid_argument_raises(overrides, error, message):
    arguments = dict(zip(["query", "key", "value"], make_random_qkv("cpu"), strict=True))
    with pytest.raises(error, match=message):
        vgkern.attention(**arguments | overrides)


def test_sample_is_independent_of_batch(backend_config):
    inputs = make_random_qkv(backend_config.device, batch_size=3, seqlen_q=40, seqlen_k=70)
    key_padding_mask = torch.arange(70, device=backend_config.device) >= torch.tensor(
        [[70], [30], [3]], device=backend_config.device
    )
    grad_output = torch.randn_like(inputs[0])
    batched_results = compute_outputs_and_grads(
        lambda *qkv: vgkern.attention(*qkv, key_padding_mask=key_padding_mask), inputs, grad_output
    )
    unbatched_results = compute_outputs_and_grads(
        vgkern.attention, [inputs[0][1:2], *(x[1:2, :, :30] for x in inputs[1:])], grad_output[1:2]
    )
    torch.testing.assert_close(
        [x[1:2, :, : y.shape[2]] for x, y in zip(batched_results, unbatched_results, strict=True)], unbatched_results
    )


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("num_heads", [1, 3, 20])
def test_result_is_independent_of_thread_count(num_heads, is_causal):
    inputs = make_random_qkv("cpu", torch.float32, 1, num_heads, 200, 300)
    options = {"key_padding_mask": torch.rand(1, 300) < 0.2, "is_causal": is_causal}
    grad_output = torch.randn_like(inputs[0])
    with use_num_threads(1):
        expected = check_attention(*inputs, grad_output, **options)
    for num_threads in 2, 7:
        with use_num_threads(num_threads):
            actual = compute_outputs_and_grads(lambda *qkv: vgkern.attention(*qkv, **options), inputs, grad_output)
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_autocast_matches_explicit_cast(backend_config):
    query, key, value = make_random_qkv(backend_config.device)
    with torch.autocast(backend_config.device, torch.bfloat16):
        actual = vgkern.attention(query, key.bfloat16(), value)
    assert torch.equal(actual, vgkern.attention(query.bfloat16(), key.bfloat16(), value.bfloat16()))


def test_meta_tensors_give_output_shapes():
    """Meta tensors have no data, so this also shows that the op reads no value on the host."""
    inputs = make_random_qkv("meta", head_dim_v=8)
    options = {
        "dropout_p": 0.1,
        "key_padding_mask": make_zeros(2, 11, device="meta"),
        "attn_mask": make_zeros(9, 11, device="meta"),
    }
    actual = compute_outputs_and_grads(
        lambda *qkv: vgkern.attention(*qkv, **options), inputs, make_zeros(2, 2, 9, 8, device="meta")
    )
    assert [tensor.shape for tensor in actual] == [(2, 2, 9, 8), *(tensor.shape for tensor in inputs)]


def test_saved_memory_ratio_to_sdpa():
    inputs = [tensor.requires_grad_() for tensor in make_random_qkv("cpu", torch.float32, 1, 8, 512, 512, 64)]
    sdpa_bytes = measure_saved_bytes(lambda: torch.nn.functional.scaled_dot_product_attention(*inputs, dropout_p=0.1))
    assert 3 * measure_saved_bytes(lambda: vgkern.attention(*inputs, dropout_p=0.1)) <= sdpa_bytes


def test_float64_falls_back_with_one_warning():
    backends._warn_once.cache_clear()
    inputs = make_random_qkv("cpu", torch.float64)
    with pytest.warns(vgkern.FallbackWarning, match="got torch.float64") as caught_warnings:
        outputs = [vgkern.attention(*inputs) for _ in range(2)]
    assert len(caught_warnings) == 1
    torch.testing.assert_close(outputs[1], compute_torch_attention(*inputs))


@pytest.mark.parametrize(
    "name, interpret, options, message",
    [
        ("cpu", "0", {"dtype": torch.float64}, "got torch.float64"),
        ("triton", "0", {}, "require CUDA tensors"),
        ("triton", "1", {"head_dim": 129}, "head_dim <= 128, got 129"),
    ],
)
def test_explicit_backend_raises_unsupported_reason(monkeypatch, name, interpret, options, message):
    monkeypatch.setenv("TRITON_INTERPRET", interpret)
    with vgkern.backend(name), pytest.raises(RuntimeError, match=message):
        vgkern.attention(*make_random_qkv("cpu", **options))


def test_unknown_backend_raises():
    with pytest.raises(ValueError, match=r"one of 'auto'.*got 'cuda'"), vgkern.backend("cuda"):
        pass
