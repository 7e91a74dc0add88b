import copy
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import vgkern
from benchmarks import torch_models
from benchmarks.batches import make_prvg_batch, make_vigt_batch
from python_tests.utils.profiling import record_op_names
from python_tests.utils.workloads import SMALL_MODEL_OPTIONS
from vgkern.models import PRVG, ViGT
from vgkern.models.layers import FeedForward
from vgkern.models.length_bucketing import run_in_length_buckets

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def compute_loss(model, clips, words, padding, target):
    output = model(clips, words, padding, target) if isinstance(model, PRVG) else model(clips, words, padding)
    return model.loss(output, target)


def compute_gradients(model, loss):
    names, parameters = zip(*model.named_parameters(), strict=True)
    return {"loss": loss.detach(), **dict(zip(names, torch.autograd.grad(loss, parameters), strict=True))}


def compute_max_relative_error(actual, expected):
    assert actual.keys() == expected.keys()
    scale = max(tensor.norm() for tensor in expected.values())
    return max(
        ((actual[name] - expected[name]).norm() / (expected[name].norm() + 1e-4 * scale)).item() for name in expected
    )


def make_small_batch(model_class, batch_size=3, clip_count=12):
    return [
        tensor.to(DEVICE)
        for tensor in (make_vigt_batch if model_class is ViGT else make_prvg_batch)(batch_size, clip_count, 10, 6)
    ]


@pytest.mark.filterwarnings("ignore::vgkern.FallbackWarning")
@pytest.mark.parametrize(
    "model_class, clip_count", [(ViGT, 128), (PRVG, 256), (PRVG, 512)], ids=["vigt", "activitynet", "tacos"]
)
def test_full_size_models_match_reference_and_torch_baseline(model_class, clip_count, monkeypatch):
    """Compare with the torch baseline in float64, since float32 rounding can flip a ReLU near zero."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    model = model_class(500, 300, dropout=0.0).to(DEVICE)
    batch = [
        tensor.to(DEVICE)
        for tensor in (make_vigt_batch if model_class is ViGT else make_prvg_batch)(2, clip_count, 500, 300)
    ]
    float64_model, float64_batch = (
        copy.deepcopy(model).double(),
        [tensor.double() if tensor.is_floating_point() else tensor for tensor in batch],
    )
    float64_gradients = compute_gradients(float64_model, compute_loss(float64_model, *float64_batch))
    baseline = torch_models.convert_model(float64_model, 500, 300)
    assert (
        compute_max_relative_error(
            compute_gradients(baseline, baseline(*float64_batch)),
            baseline.convert_state_dict(float64_gradients) | {"loss": float64_gradients["loss"]},
        )
        < 1e-5
    )
    actual = compute_gradients(model, compute_loss(model, *batch))
    with vgkern.backend("reference"):
        reference = compute_gradients(model, compute_loss(model, *batch))
    torch.testing.assert_close([actual["loss"], reference["loss"]], [float64_gradients["loss"].float()] * 2)
    assert (
        compute_max_relative_error(actual, float64_gradients)
        < 2 * compute_max_relative_error(reference, float64_gradients) + 5e-3
    )


@pytest.mark.parametrize("model_class", [ViGT, PRVG])
def test_backend_gradients_match_reference_with_dropout(kernel_backend, model_class):
    model = model_class(10, 6, **SMALL_MODEL_OPTIONS, **({"layers": 1} if model_class is ViGT else {})).to(
        kernel_backend.device
    )
    batch = [tensor.to(kernel_backend.device) for tensor in make_small_batch(model_class, 2)]
    torch.manual_seed(1)
    actual = compute_gradients(model, compute_loss(model, *batch))
    torch.manual_seed(1)
    with vgkern.backend("reference"):
        assert compute_max_relative_error(actual, compute_gradients(model, compute_loss(model, *batch))) < 1e-3


VIGT_ABLATIONS = [
    {"reg_token": False},
    {"feature_encoder": False},
    {"co_attention": False},
    {"feature_encoder": False, "co_attention": False},
    {"shared_encoder": False},
    {"co_attention_first": True},
    {"layers": 1},
    {"width": 32},
    {"l1_weight": 0.0},
    {"overlap_weight": 0.0},
    {"foreground_weight": 0.0},
]
PRVG_ABLATIONS = [
    {"attention_loss": "none"},
    {"attention_loss": "positionwise"},
    {"overlap": "iou"},
    {"attention_weight": 1.443},
]
VARIANTS = [(ViGT, options) for options in [{}, *VIGT_ABLATIONS]] + [
    (PRVG, options) for options in [{}, *PRVG_ABLATIONS]
]
parametrize_variants = pytest.mark.parametrize(
    "model_class, options", VARIANTS, ids=lambda value: getattr(value, "__name__", str(value))
)


@parametrize_variants
def test_option_changes_loss_and_uses_all_parameters(model_class, options):
    batch = make_small_batch(model_class, 8)
    default_model, variant_model = (
        model_class(10, 6, **SMALL_MODEL_OPTIONS | {"dropout": 0.0} | changes).to(DEVICE) for changes in ({}, options)
    )
    if "width" not in options:
        variant_model.load_state_dict(default_model.state_dict(), strict=False)
    gradients = compute_gradients(variant_model, compute_loss(variant_model, *batch))
    assert all(tensor.isfinite().all() for tensor in gradients.values())
    assert (gradients["loss"] != compute_loss(default_model, *batch)) == bool(options)


@parametrize_variants
def test_prediction_is_independent_of_padding_and_other_samples(model_class, options, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    model = model_class(10, 6, **SMALL_MODEL_OPTIONS | options).to(DEVICE).eval()
    clips, words, padding, _ = make_small_batch(model_class)
    with torch.no_grad():
        batched_spans = model(clips, words.masked_fill(padding[..., None], math.nan), padding).spans
        for batch_idx, valid_mask in enumerate(~padding):
            slices = (
                slice(batch_idx, batch_idx + 1),
                *(slice(int(valid_mask.sum(axis).max())) for axis in range(valid_mask.dim())),
            )
            single_spans = model(clips[slices[0]], words[slices], padding[slices]).spans
            torch.testing.assert_close(batched_spans[slices[: valid_mask.dim()]], single_spans)


def test_prvg_step_calls_fused_loss_ops():
    model = PRVG(10, 6).to(DEVICE)
    with record_op_names() as op_names:
        compute_loss(model, *make_small_batch(PRVG, 2, 256)).backward()
    assert {f"{op}_{stage}" for op in ("attention_loss", "span") for stage in ("forward", "backward")} <= set(op_names)


def test_prvg_loss_requires_target_in_forward():
    model = PRVG(10, 6, **SMALL_MODEL_OPTIONS).to(DEVICE)
    *inputs, target = make_small_batch(PRVG)
    with pytest.raises(ValueError, match="pass target to forward"):
        model.loss(model(*inputs), target)


@pytest.mark.parametrize("options", [{}, {"reg_token": False}, {"co_attention_first": True}], ids=str)
def test_vigt_predict_matches_forward(options):
    model = ViGT(10, 6, **SMALL_MODEL_OPTIONS | options).to(DEVICE).eval()
    clips, words, padding, _ = make_small_batch(ViGT, 7)
    video_indices = torch.tensor([1, 1, 0, 2, 0, 1, 2], device=DEVICE)
    torch.testing.assert_close(
        model.predict(clips[:3], words, padding, video_indices), model(clips[video_indices], words, padding).spans
    )


@given(st.lists(st.integers(0, 40), min_size=1, max_size=30), st.sampled_from([0, 20, 1e9]))
def test_length_buckets_cover_each_word_once(lengths, bucket_cost):
    padding = torch.arange(40) >= torch.tensor(lengths)[:, None]
    token_counts = []

    def count_words(words, padding):
        token_counts.append(words.numel())
        return [(words * ~padding).sum(1)]

    assert (
        run_in_length_buckets(count_words, torch.ones(padding.shape), padding, bucket_cost=bucket_cost)[0].tolist()
        == lengths
    )
    assert sum(token_counts) + bucket_cost * len(token_counts) <= len(lengths) * max(1, *lengths) + bucket_cost
    assert bucket_cost > 0 or sum(token_counts) == sum(max(1, length) for length in lengths)


def test_feed_forward_dropout_matches_reference():
    network = FeedForward(8, 32, dropout=0.25)
    tokens = torch.randn(3, 50, 8)
    torch.manual_seed(1)
    actual = compute_gradients(network, network(tokens).sin().sum())
    torch.manual_seed(1)
    keep_mask = vgkern.activation_dropout(torch.ones(3, 50, 32), 0.25) > 0
    expected = network.contract(network.expand(tokens).relu() * keep_mask / 0.75)
    torch.testing.assert_close(actual, compute_gradients(network, expected.sin().sum()))


def test_chunked_feed_forward_matches_unchunked(monkeypatch):
    network, tokens = FeedForward(8, 32), torch.randn(3, 5, 8)
    expected = compute_gradients(network, network(tokens).sin().sum())
    monkeypatch.setattr(vgkern.models.fast_paths, "_MAX_CHUNK_ELEMENTS", 4 * 32)
    torch.testing.assert_close(compute_gradients(network, network(tokens).sin().sum()), expected)
