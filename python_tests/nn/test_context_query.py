"""vgkern.nn.ContextQueryAttention against a naive implementation."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import vgkern
from python_tests.utils.modules import assert_all_close
from python_tests.utils.profiling import record_op_names
from python_tests.utils.third_party import TrilinearAttention


def make_module_pair(device="cpu"):
    baseline, fused = TrilinearAttention(16, 0.3).to(device), vgkern.nn.ContextQueryAttention(16, 0.3, device=device)
    fused.load_state_dict(baseline.state_dict())
    return fused, baseline


def make_inputs(device="cpu", batch_size=3):
    masks = [
        (torch.rand(batch_size, length, device=device) < 0.7).index_fill(1, torch.tensor([2], device=device), True)
        for length in (33, 7)
    ]
    return *(torch.randn(*mask.shape, 16, device=device, requires_grad=True) for mask in masks), *masks


def compute_output_and_grads(module, inputs):
    torch.manual_seed(1)
    output = module(*inputs)
    return [output, *torch.autograd.grad(output.square().sum(), [*inputs[:2], *module.parameters()])]


def test_matches_naive_implementation_with_dropout(kernel_backend):
    fused, baseline = make_module_pair(kernel_backend.device)
    inputs = make_inputs(kernel_backend.device)
    assert_all_close(compute_output_and_grads(fused, inputs), compute_output_and_grads(baseline, inputs))


@given(batch_size=st.integers(8, 20), has_masks=st.booleans(), training=st.booleans(), is_transposed=st.booleans())
def test_materialized_scores_match_kernels(batch_size, has_masks, training, is_transposed):
    fused = make_module_pair()[0].train(training)
    context, *other_inputs = make_inputs(batch_size=batch_size)[: 4 if has_masks else 2]
    inputs = context.mT.contiguous().mT if is_transposed else context, *other_inputs
    with record_op_names() as op_names:
        actual = compute_output_and_grads(fused, inputs)
    assert "attention_forward" not in op_names
    assert ("dropout_forward" in op_names) == training
    with vgkern.backend("cpu"):
        assert_all_close(actual, compute_output_and_grads(fused, inputs))


@pytest.mark.parametrize("batch_size", [3, 16])
def test_nan_in_padding_does_not_affect_valid_clips(batch_size):
    fused = make_module_pair()[0].eval()
    context, query, c_mask, q_mask = make_inputs(batch_size=batch_size)
    nan_padded_inputs = (
        tokens.where(mask[..., None], torch.nan) for tokens, mask in ((context, c_mask), (query, q_mask))
    )
    torch.testing.assert_close(
        fused(*nan_padded_inputs, c_mask, q_mask)[c_mask], fused(context, query, c_mask, q_mask)[c_mask]
    )


def test_float_and_omitted_masks():
    fused, baseline = (module.eval() for module in make_module_pair())
    context, query, *masks = make_inputs()
    assert torch.equal(fused(context, query, *masks), fused(context, query, *(mask.float() for mask in masks)))
    torch.testing.assert_close(fused(context, query), baseline(context, query, *map(torch.ones_like, masks)))


@pytest.mark.parametrize("batch_size", [3, 16])
def test_autocast_and_empty_batch(batch_size):
    fused, baseline = (module.eval() for module in make_module_pair())
    inputs = make_inputs(batch_size=batch_size)
    with torch.autocast("cpu"):
        actual, expected = fused(*inputs), baseline(*inputs)
    float32_output = baseline(*inputs)
    assert actual.dtype == expected.dtype
    assert (actual - float32_output).norm() <= 2 * (expected - float32_output).norm()
    assert fused(*make_inputs(batch_size=0)).shape == (0, 33, 16)


def test_shape_errors_name_argument():
    fused, _ = make_module_pair()
    context, query, c_mask, q_mask = make_inputs()
    with pytest.raises(ValueError, match=r"query must be \(batch, length, 16\), got \(3, 7, 8\)"):
        fused(context, query[..., :8])
    with pytest.raises(ValueError, match=r"c_mask must be \(batch, length\) = \(3, 33\), got \(3, 7\)"):
        fused(context, query, q_mask, c_mask)
    with pytest.raises(ValueError, match="equal batch sizes, got 3 and 2"):
        fused(context, query[:2])


@pytest.mark.parametrize("batch_size", [3, 16])
@pytest.mark.parametrize("value", [1e37, torch.finfo(torch.float32).max, torch.nan])
def test_word_padding_acts_as_zeros(batch_size, value):
    module = make_module_pair()[0].eval()
    context, query, c_mask, q_mask = make_inputs(batch_size=batch_size)
    actual, expected = (
        compute_output_and_grads(
            module, (context, query.where(q_mask[..., None], fill).detach().requires_grad_(), c_mask, q_mask)
        )
        for fill in (value, 0.0)
    )
    assert_all_close(actual, expected)
