import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import vgkern
from python_tests.utils.accuracy import compute_outputs_and_grads
from python_tests.utils.threads import use_num_threads


@pytest.mark.all_cpu_builds
@given(
    seed=st.integers(0, 2**16),
    shape=st.lists(st.integers(1, 4), max_size=7),
    long_dim_size=st.sampled_from([1, 17, 300]),
    dtype=st.sampled_from([torch.float32, torch.float64]),
    has_valid_mask=st.booleans(),
    options=st.fixed_dictionaries(
        {
            "fmt": st.sampled_from(["start_end", "center_width", "offsets"]),
            "beta": st.sampled_from([0.0, 1.5]),
            "l1_weight": st.sampled_from([0.0, 0.5]),
            "overlap": st.sampled_from(["giou", "iou", "diou"]),
            "reduction": st.sampled_from(["none", "sum", "mean"]),
        }
    ),
)
def test_random_shapes_and_strides_match_reference(
    extension_backend, seed, shape, long_dim_size, dtype, has_valid_mask, options
):
    torch.manual_seed(seed)
    shape = [*shape[:5], long_dim_size, *[1] * len(shape[5:])] if shape else []

    def make_permuted_tensor(sizes):
        # Small integers, so that endpoints often tie.
        empty_tensor = torch.empty_permuted(
            sizes, torch.randperm(len(sizes)).tolist(), dtype=dtype, device=extension_backend.device
        )
        return empty_tensor.copy_(torch.randint(4, sizes))

    inputs = [make_permuted_tensor([*(size if torch.rand(()) < 0.7 else 1 for size in shape), 2]) for _ in range(2)]
    pair_shape = torch.broadcast_shapes(*(x.shape[:-1] for x in inputs))
    valid_mask = make_permuted_tensor(pair_shape[1:]) > 0 if has_valid_mask else None
    grad_output = make_permuted_tensor(pair_shape if options["reduction"] == "none" else ()) + 1

    def compute_loss(a, b):
        return vgkern.span_loss(a, b, valid=valid_mask, **options)

    actual_values = compute_outputs_and_grads(compute_loss, inputs, grad_output)
    with vgkern.backend("reference"):
        expected_values = compute_outputs_and_grads(compute_loss, [x.double() for x in inputs], grad_output)
    terms_per_sum = max(1, pair_shape.numel() // min(x.numel() // 2 for x in inputs))
    for actual, expected in zip(actual_values, expected_values, strict=True):
        torch.testing.assert_close(
            actual.double(), expected, rtol=1e-6, atol=32 * torch.finfo(dtype).eps * terms_per_sum
        )


def test_pairwise_matches_elementwise(extension_backend):
    a, b = torch.rand(3, 1, 5, 2, device=extension_backend.device), torch.rand(2, 7, 2, device=extension_backend.device)
    actual = vgkern.pairwise_giou_1d(a, b)
    assert actual.shape == (3, 2, 5, 7)
    assert torch.equal(actual[2, 1, 4], vgkern.giou_1d(a[2, 0, 4], b[1]))
    assert vgkern.pairwise_giou_1d(a, b[:, :0]).shape == (3, 2, 5, 0)


@pytest.mark.all_cpu_builds
def test_large_reduction_is_accurate_and_deterministic(extension_backend):
    pred, target = torch.rand(2, 300_001, 2, device=extension_backend.device)
    valid_mask = torch.rand(300_001, device=extension_backend.device) < 0.7
    loss = vgkern.span_loss(pred, target, valid=valid_mask)
    torch.testing.assert_close(
        loss, vgkern.span_loss(pred, target, reduction="none")[valid_mask].double().mean().float()
    )
    with use_num_threads(torch.get_num_threads() if extension_backend.backend == "reference" else 3):
        assert torch.equal(vgkern.span_loss(pred, target, valid=valid_mask), loss)


@pytest.mark.parametrize("input_index", [0, 1])
def test_gradient_of_single_input(extension_backend, input_index):
    inputs = list(torch.rand(2, 9, 2, device=extension_backend.device))
    expected = compute_outputs_and_grads(vgkern.span_loss, inputs, torch.ones((), device=extension_backend.device))[
        1 + input_index
    ]
    inputs[input_index] = inputs[input_index].clone().requires_grad_()
    vgkern.span_loss(*inputs).backward()
    assert torch.equal(inputs[input_index].grad, expected)


def test_integer_spans(extension_backend):
    a, b = torch.tensor([[0, 10], [5, 20]], device=extension_backend.device)
    assert vgkern.iou_1d(a, b) == 0.25


def test_meta_tensors_give_output_shapes():
    inputs = torch.empty(2, 5, 2, device="meta")
    valid_mask = torch.empty(5, dtype=torch.bool, device="meta")
    actual = compute_outputs_and_grads(
        lambda a, b: vgkern.span_loss(a, b, valid=valid_mask), inputs, torch.empty((), device="meta")
    )
    assert [tensor.shape for tensor in actual] == [(), (5, 2), (5, 2)]


@pytest.mark.parametrize(
    "overrides, error, message",
    [
        ({"pred": [0, 1]}, TypeError, "pred must be a tensor, got list"),
        ({"pred": torch.zeros(4, 3)}, ValueError, r"pred must be \(..., 2\), got \(4, 3\)"),
        ({"target": torch.zeros(5, 2)}, ValueError, r"pred and target must broadcast, got \(4, 2\) and \(5, 2\)"),
        ({"target": torch.zeros(4, 2, device="meta")}, ValueError, "target must be on cpu"),
        ({"target": torch.zeros(4, 2).bool()}, TypeError, "target must have a floating-point or integer dtype"),
        ({"valid": torch.ones(4)}, TypeError, "valid must be bool, got torch.float32"),
        ({"valid": torch.ones(4, 2).bool()}, ValueError, r"valid must broadcast to .*\(4,\), got \(4, 2\)"),
        ({"fmt": "cw"}, ValueError, "fmt must be one of 'start_end', 'center_width', 'offsets', got 'cw'"),
        ({"overlap": "ciou"}, ValueError, "overlap must be one of"),
        ({"reduction": "max"}, ValueError, "reduction must be one of"),
        ({"beta": -1}, ValueError, "beta must be 0 or more, got -1"),
    ],
)
def test_invalid_argument_raises(overrides, error, message):
    with pytest.raises(error, match=message):
        vgkern.span_loss(**{"pred": torch.zeros(4, 2), "target": torch.zeros(4, 2)} | overrides)


def test_pairwise_requires_span_dimension():
    with pytest.raises(ValueError, match=r"b must be \(..., spans, 2\), got \(2,\)"):
        vgkern.pairwise_giou_1d(torch.zeros(4, 2), torch.zeros(2))
