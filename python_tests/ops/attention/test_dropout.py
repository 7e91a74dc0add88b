import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import vgkern
from python_tests.utils.accuracy import (
    DTYPES,
    assert_accurate,
    compute_cancellation_magnitudes,
    compute_outputs_and_grads,
    make_additive_mask,
    make_random_qkv,
)
from vgkern.ops.dropout import rng
from vgkern.ops.seeds import generate_device_seed


def compute_dropped_weights(device, dropout_p, batch_size, num_heads, seqlen_q, seqlen_k):
    """Return the weights after dropout, which are the output for query = key = 0 and value = identity."""
    query, key = (torch.zeros(batch_size, num_heads, length, 8, device=device) for length in (seqlen_q, seqlen_k))
    identity = torch.eye(seqlen_k, device=device).expand(batch_size, num_heads, seqlen_k, seqlen_k)
    return vgkern.attention(query, key, identity, dropout_p=dropout_p)


def sample_keep_mask(dropout_p, shape, device="cpu"):
    return rng.compute_keep_mask(generate_device_seed(device), rng.make_score_indices(shape, device), dropout_p)


def standardize_mask(keep_mask, dropout_p):
    return (keep_mask.double() - (1 - dropout_p)) / (dropout_p * (1 - dropout_p)) ** 0.5


def compute_z_score(products):
    return products.sum().item() / products.numel() ** 0.5


@pytest.mark.all_cpu_builds
@pytest.mark.parametrize("dropout_p", [0.1, 0.5, 0.9])
def test_dropout_matches_keep_mask(backend_config, dropout_p):
    shape = 2, 3, 135, 100
    expected = sample_keep_mask(dropout_p, shape, backend_config.device) / (1 - dropout_p) / 100
    torch.manual_seed(0)
    torch.testing.assert_close(compute_dropped_weights(backend_config.device, dropout_p, *shape), expected)


@pytest.mark.all_cpu_builds
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_backward_uses_forward_mask(backend_config, dtype):
    inputs = make_random_qkv(backend_config.device, dtype, 2, 2, 70, 135, 32)
    grad_output = torch.randn_like(inputs[0])
    padding = torch.rand(2, 135, device=backend_config.device) < 0.2
    torch.manual_seed(1)
    actual = compute_outputs_and_grads(
        lambda *qkv: vgkern.attention(*qkv, dropout_p=0.3, key_padding_mask=padding), inputs, grad_output
    )
    torch.manual_seed(1)
    keep_mask = sample_keep_mask(0.3, (2, 2, 70, 135), backend_config.device)

    def compute_naive_attention(query, key, value):
        scores = query @ key.mT / 32**0.5 + make_additive_mask(query, key, key_padding_mask=padding).to(query.dtype)
        return (scores.softmax(-1) * keep_mask / 0.7) @ value

    baseline, expected = (
        compute_outputs_and_grads(compute_naive_attention, inputs, grad_output),
        compute_outputs_and_grads(compute_naive_attention, [x.double() for x in inputs], grad_output),
    )
    assert_accurate(
        actual,
        baseline,
        expected,
        dtype,
        compute_cancellation_magnitudes(*inputs, grad_output, key_padding_mask=padding),
    )


def test_mask_depends_only_on_generator_state(backend_config):
    inputs = make_random_qkv(backend_config.device, seqlen_q=70, seqlen_k=70)
    grad_output = torch.randn_like(inputs[0])

    def run_attention():
        return compute_outputs_and_grads(lambda *qkv: vgkern.attention(*qkv, dropout_p=0.2), inputs, grad_output)

    torch.manual_seed(5)
    first_results, second_results = run_attention(), run_attention()
    torch.manual_seed(5)
    torch.testing.assert_close(run_attention(), first_results, rtol=0, atol=0)
    assert not torch.equal(first_results[0], second_results[0])


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_reproduces_mask(backend_config, use_reentrant):
    inputs = make_random_qkv(backend_config.device)

    def compute_grads(run_function):
        torch.manual_seed(3)
        leaves = [tensor.clone().requires_grad_() for tensor in inputs]
        run_function(lambda *qkv: vgkern.attention(*qkv, dropout_p=0.5), *leaves).square().sum().backward()
        return [leaf.grad for leaf in leaves]

    checkpoint_grads = compute_grads(lambda *args: checkpoint(*args, use_reentrant=use_reentrant))
    torch.testing.assert_close(checkpoint_grads, compute_grads(lambda function, *qkv: function(*qkv)), rtol=0, atol=0)


def test_dropout_p_of_one_returns_zeros(backend_config):
    inputs = make_random_qkv(backend_config.device)
    actual = compute_outputs_and_grads(
        lambda *qkv: vgkern.attention(*qkv, dropout_p=1.0), inputs, torch.ones_like(inputs[0])
    )
    assert not any(tensor.any() for tensor in actual)


def test_zero_dropout_preserves_generator_state():
    inputs = make_random_qkv("cpu")
    initial_rng_state = torch.get_rng_state()
    vgkern.attention(*inputs)
    assert torch.equal(torch.get_rng_state(), initial_rng_state)


@pytest.mark.parametrize("dropout_p", [0.001, 0.1, 0.5])
class TestKeepMaskStatistics:
    """Every backend produces the reference mask, so the statistics are tested once, on millions of elements."""

    @pytest.fixture
    def standardized_masks(self, dropout_p):
        return standardize_mask(
            torch.stack([sample_keep_mask(dropout_p, (6, 8, 64, 64)) for _ in range(24)]), dropout_p
        )

    def test_keep_rate_matches_dropout_p(self, standardized_masks):
        assert abs(compute_z_score(standardized_masks)) < 4.5

    @pytest.mark.parametrize("sum_dims", [(0, 1, 2), (3, 4), (0, 3), (0, 4)])
    def test_counts_are_binomial_along_every_axis(self, standardized_masks, sum_dims):
        sums = standardized_masks.sum(sum_dims)
        assert sums.var().item() == pytest.approx(
            standardized_masks.numel() / sums.numel(), rel=7 / sums.numel() ** 0.5
        )

    def test_adjacent_elements_are_uncorrelated(self, standardized_masks):
        for dim in range(5):
            assert abs(compute_z_score(standardized_masks * standardized_masks.roll(1, dim))) < 4.5

    def test_spectral_norm_matches_torch_rand(self, standardized_masks, dropout_p):
        mask = standardize_mask(sample_keep_mask(dropout_p, (1, 1, 1024, 1024)), dropout_p)[0, 0]
        torch_mask = standardize_mask(torch.rand(1024, 1024) >= dropout_p, dropout_p)
        assert torch.linalg.matrix_norm(mask, 2) < 1.15 * torch.linalg.matrix_norm(torch_mask, 2)


def test_products_over_box_corners_are_unbiased():
    products = standardize_mask(sample_keep_mask(0.5, (1, 128, 128, 128)), 0.5)[0]
    for dim in range(3):
        products = products * products.roll(1, dim)
        assert abs(compute_z_score(products)) < 4.5


def count_duplicate_rows(keep_mask):
    """Count the rows of keep_mask [rows, 64] that equal an earlier row."""
    packed_rows = np.packbits(np.ascontiguousarray(keep_mask.numpy()), axis=1).view(np.uint64)
    return len(packed_rows) - len(np.unique(packed_rows))


@pytest.mark.parametrize(("num_heads", "seqlen_q"), [(1, 2**18), (2**9, 2**9), (2**18, 1)])
def test_mask_rows_are_distinct(num_heads, seqlen_q):
    """2^35 pairs of rows: about 16 duplicates with 31 bits of state per row, 2^-29 with independent elements."""
    assert count_duplicate_rows(sample_keep_mask(0.5, (1, num_heads, seqlen_q, 64)).view(-1, 64)) == 0


def test_mask_columns_are_distinct():
    assert count_duplicate_rows(sample_keep_mask(0.5, (1, 1, 64, 2**18))[0, 0].T) == 0
