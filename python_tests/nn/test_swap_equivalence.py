"""A swapped model returns the results of the unswapped model, with hooks, patches, masks and in-place updates."""

import copy
import functools
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.ao import quantization
from torch.ao.quantization import quantize_fx

import vgkern
from python_tests.utils.modules import patch_with_scaling
from python_tests.utils.profiling import record_op_names
from python_tests.utils.third_party import (
    AttentionSubclass,
    TrilinearAttention,
    UnprojectedAttention,
    make_subclass,
)
from vgkern.ops import backends

pytestmark = pytest.mark.filterwarnings(
    "ignore:The PyTorch API of nested", "ignore:enable_nested_tensor", "ignore:Support for mismatched"
)

# Batch size equals length, so that a shape is valid in both layouts. The fused dropout requires 4,096 elements.
LENGTH, EMBED_DIM = 16, 16
SHAPE = LENGTH, LENGTH, EMBED_DIM

ATTENTION_FACTORIES = {
    "attention": lambda: nn.MultiheadAttention(EMBED_DIM, 2),
    "batch_first": lambda: nn.MultiheadAttention(EMBED_DIM, 2, batch_first=True),
    "subclass": lambda: AttentionSubclass(0.0, batch_first=True),
    "copy": lambda: UnprojectedAttention(dropout=0.0, vdim=EMBED_DIM),
}
parametrize_attention = pytest.mark.parametrize("make_attention", ATTENTION_FACTORIES.values(), ids=ATTENTION_FACTORIES)


def make_layer(dropout=0.0, **options):
    return nn.TransformerEncoderLayer(EMBED_DIM, 2, 32, dropout, **{"batch_first": True} | options)


def make_padding_mask():
    return torch.arange(LENGTH) > torch.arange(LENGTH)[:, None]


def make_attn_mask():
    return (torch.rand(LENGTH, LENGTH) < 0.4).index_fill(1, torch.tensor([0]), False)


def assert_swap_preserves(baseline, compute_result, **assert_options):
    """Assert that compute_result(model, x) is equal for `baseline` and a swapped copy, with one seed."""
    results = []
    for model in vgkern.swap(copy.deepcopy(baseline), verbose=False), baseline:
        torch.manual_seed(1)
        results.append(compute_result(model, torch.randn(SHAPE, requires_grad=True)))
    torch.testing.assert_close(*results, **{"rtol": 1e-4, "atol": 1e-4} | assert_options)


def compute_output_and_grad(output, x):
    return output, torch.autograd.grad(output.sin().sum(), x)


@pytest.mark.parametrize(
    "owner, name",
    [
        (nn.MultiheadAttention, "forward"),
        (nn.TransformerEncoderLayer, "forward"),
        (nn.TransformerEncoderLayer, "_sa_block"),
        *((cls, "forward") for cls in (nn.Dropout, nn.LayerNorm, nn.Linear, nn.ReLU)),
        *((F, name) for name in ("multi_head_attention_forward", "scaled_dot_product_attention", "linear")),
        *((F, name) for name in ("dropout", "layer_norm", "relu")),
    ],
    ids=lambda value: getattr(value, "__name__", value),
)
@pytest.mark.parametrize("dropout_p", [0.0, 1e-9])
def test_patched_torch_function_runs(owner, name, dropout_p):
    def run_patched_module(layer, x):
        layer(x)  # fills the caches
        layer.dropout.p = dropout_p
        with patch_with_scaling(owner, name):
            return compute_output_and_grad(layer(x), x)

    assert_swap_preserves(make_layer(activation=nn.ReLU()), run_patched_module)


@pytest.mark.parametrize("name", ["attention", "subclass"])
@pytest.mark.parametrize("is_compiled", [False, True])
def test_patched_forward_receives_original_arguments(name, is_compiled):
    original_forward = nn.MultiheadAttention.forward

    def forward_without_weights(self, *args, output_scale=2, **kwargs):
        return output_scale * original_forward(self, *args, **kwargs, need_weights=False)[0]

    def run_patched_module(attention, x):
        torch.compiler.reset()
        with mock.patch.object(nn.MultiheadAttention, "forward", forward_without_weights):
            module = torch.compile(attention, backend="eager", fullgraph=True) if is_compiled else attention
            return module(x, x, x), module(x, x, x, output_scale=3)

    assert_swap_preserves(ATTENTION_FACTORIES[name](), run_patched_module)


@pytest.mark.parametrize("name", ["forward", "compute_scores"])
@pytest.mark.parametrize("patches_class", [False, True])
def test_patched_third_party_method_runs(name, patches_class):
    def run_patched_module(attention, x):
        with patch_with_scaling(UnprojectedAttention if patches_class else attention, name):
            return attention(x, x, x)

    assert_swap_preserves(ATTENTION_FACTORIES["copy"](), run_patched_module)


def test_function_mode_sees_attention_function():
    class ScalingMode(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            return (2 * result[0], result[1]) if function is F.multi_head_attention_forward else result

    def run_in_mode(layer, x):
        with ScalingMode():
            return layer(x)

    assert_swap_preserves(make_layer(), run_in_mode)


def test_pre_hook_receives_float_attn_mask():
    def add_bias(module, args, kwargs):
        return args, kwargs | {"attn_mask": kwargs["attn_mask"] + torch.randn(LENGTH, LENGTH)}

    layer = make_layer()
    layer.self_attn.register_forward_pre_hook(add_bias, with_kwargs=True)
    assert_swap_preserves(layer, lambda model, x: model(x, make_padding_mask()))


def test_pre_hook_may_update_feed_forward_activation_in_place():
    layer = make_layer()
    layer.dropout.p = 1e-9
    layer.linear2.register_forward_pre_hook(lambda _, args: args[0].mul_(2))
    assert_swap_preserves(layer, lambda model, x: compute_output_and_grad(model(x), x))


@pytest.mark.parametrize("uses_numpy_view", [False, True])
@pytest.mark.parametrize(
    "name, mask_name, dtype",
    [
        *((name, "key_padding_mask", torch.bool) for name in ATTENTION_FACTORIES),
        *((name, "attn_mask", torch.float32) for name in ATTENTION_FACTORIES),
        ("attention", "key_padding_mask", torch.float32),
        ("layer", "src_key_padding_mask", torch.bool),
    ],
    ids=str,
)
def test_mask_may_be_updated_before_backward(name, mask_name, dtype, uses_numpy_view):
    def run_and_clear_mask(model, x):
        mask = make_padding_mask().to(dtype)
        output = model(x, **{mask_name: mask}) if name == "layer" else model(x, x, x, **{mask_name: mask})[0]
        (mask.numpy() if uses_numpy_view else mask)[:] = 0
        return compute_output_and_grad(output, x)

    assert_swap_preserves(ATTENTION_FACTORIES.get(name, make_layer)(), run_and_clear_mask)


@pytest.mark.parametrize("name", ["attention", "batch_first", "subclass"])
def test_input_may_be_updated_before_backward(name):
    def add_residual_in_place(attention, x):
        tokens = x.clone() if attention.batch_first else x.clone().transpose(0, 1)
        tokens += attention(tokens, tokens, tokens)[0]
        return compute_output_and_grad(tokens, x)

    assert_swap_preserves(ATTENTION_FACTORIES[name](), add_residual_in_place)


@pytest.mark.parametrize("bias_name", ["in_proj_bias", "out_proj.bias"])
@pytest.mark.parametrize("name", ["attention", "batch_first"])
def test_bias_may_be_updated_before_backward(name, bias_name):
    def run_and_update_bias(attention, x):
        output = attention(x, x, x)[0]
        attention.get_parameter(bias_name).detach().add_(1)
        return torch.autograd.grad(output.sin().sum(), [x, *attention.parameters()])

    assert_swap_preserves(ATTENTION_FACTORIES[name](), run_and_update_bias)


@pytest.mark.parametrize("name", ["attention", "batch_first"])
def test_input_weight_may_be_updated_before_backward_if_no_input_requires_grad(name):
    def run_and_update_weight(attention, x):
        x = x.detach()
        output = attention(x, x, x)[0]
        attention.in_proj_weight.detach().add_(1)
        return torch.autograd.grad(output.sin().sum(), list(attention.parameters()))

    assert_swap_preserves(ATTENTION_FACTORIES[name](), run_and_update_weight)


def test_class_patch_does_not_affect_an_earlier_instance_wrapper():
    def run_with_patches(attention, x):
        with patch_with_scaling(attention, "forward"), patch_with_scaling(nn.MultiheadAttention, "forward"):
            return compute_output_and_grad(attention(x, x, x)[0], x)

    assert_swap_preserves(ATTENTION_FACTORIES["attention"](), run_with_patches)


def test_double_backward_rejects_updated_bias():
    attention, x = vgkern.swap(ATTENTION_FACTORIES["attention"](), verbose=False), torch.randn(SHAPE).requires_grad_()
    output = attention(x, x, x)[0]
    attention.in_proj_bias.detach().add_(1)
    with pytest.raises(RuntimeError, match="in_bias was modified in place"):
        torch.autograd.grad(output.sum(), attention.in_proj_weight, create_graph=True)


def test_default_swap_returns_stackable_weights():
    def stack_weights(attentions, x):
        weights = torch.stack([attention(x, x, x, make_padding_mask())[1] for attention in attentions])
        return compute_output_and_grad(weights, x)

    assert_swap_preserves(nn.ModuleList(factory() for factory in ATTENTION_FACTORIES.values()), stack_weights)


@pytest.mark.parametrize("name", ["attention", "layer"])
def test_unused_causal_mask_is_not_copied(name):
    model = vgkern.swap(ATTENTION_FACTORIES.get(name, make_layer)(), verbose=False)
    x, mask = torch.randn(SHAPE), nn.Transformer.generate_square_subsequent_mask(LENGTH)
    with mock.patch.object(mask, "clone", wraps=mask.clone) as clone:
        if name == "layer":
            model(x, mask, is_causal=True)
        else:
            model(x, x, x, need_weights=False, attn_mask=mask, is_causal=True)
    clone.assert_not_called()


@pytest.mark.parametrize("name", ["dropout", "dropout1", "dropout2"])
def test_dropout_may_be_replaced_by_layer_norm(name):
    layer = make_layer()
    setattr(layer, name, nn.LayerNorm(32 if name == "dropout" else EMBED_DIM))
    assert_swap_preserves(layer, lambda model, x: compute_output_and_grad(model(x), x))


def test_replica_in_evaluation_mode_keeps_float_mask():
    def run_replica(layer, x):
        # The replicas of nn.DataParallel store each weight as a tensor attribute, and have no parameters.
        for module in layer.modules():
            for name, parameter in list(module.named_parameters(recurse=False)):
                delattr(module, name)
                setattr(module, name, parameter.clone())
        return layer(x.detach(), torch.randn(LENGTH, LENGTH).tril(-1))

    assert_swap_preserves(make_layer().eval(), run_replica)


@parametrize_attention
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("grad_enabled", [False, True])
def test_attention_output_strides(make_attention, training, grad_enabled):
    with torch.set_grad_enabled(grad_enabled):
        assert_swap_preserves(
            make_attention().train(training), lambda model, x: (model(x, x, x), model(x, x + 1, x)), check_stride=True
        )


def test_context_query_output_strides():
    valid_mask = ~make_padding_mask()
    assert_swap_preserves(
        TrilinearAttention(EMBED_DIM, 0.0), lambda model, x: model(x, x, valid_mask, valid_mask), check_stride=True
    )


@pytest.mark.parametrize("batch_size", [3, LENGTH])
def test_context_query_samples_with_only_padding(batch_size):
    c_mask, q_mask = (~make_padding_mask()[:batch_size] for _ in range(2))
    c_mask[1], q_mask[2] = False, False
    assert_swap_preserves(
        TrilinearAttention(EMBED_DIM, 0.0),
        lambda model, x: compute_output_and_grad(model(x[:batch_size], x[-batch_size:].flip(1), c_mask, q_mask), x),
    )


@pytest.mark.parametrize("norm", [None, nn.LayerNorm(EMBED_DIM)], ids=["no_norm", "norm"])
@pytest.mark.parametrize("is_left_aligned", [False, True])
def test_encoder_inference_at_padded_positions(norm, is_left_aligned):
    encoder = nn.TransformerEncoder(make_layer(), 2, norm).eval()
    mask = make_padding_mask() if is_left_aligned else make_attn_mask()
    with torch.no_grad():
        assert_swap_preserves(encoder, lambda model, x: model(x, src_key_padding_mask=mask))


INFERENCE_CALLS = {
    "is_causal_without_mask": lambda layer, x: layer(x, is_causal=True),
    "is_causal_with_other_mask": lambda layer, x: layer(x, make_attn_mask(), is_causal=True),
    "finite_float_mask": lambda layer, x: layer(x, -make_attn_mask().float()),
    "attention_is_causal_without_mask": lambda layer, x: layer.self_attn(x, x, x, is_causal=True),
    "dropout_in_training_mode": lambda layer, x: (layer.dropout.train(), layer(x))[1],
    "replaced_activation": lambda layer, x: (setattr(layer, "activation", F.silu), layer(x))[1],
}


@pytest.mark.parametrize("call", INFERENCE_CALLS.values(), ids=INFERENCE_CALLS)
def test_layer_inference_follows_torch_fast_path(call):
    with torch.no_grad():
        assert_swap_preserves(make_layer(0.5).eval(), call)


def test_spectral_norm_runs_the_same_power_iterations():
    def run_parametrized_module(attention, x):
        nn.utils.parametrizations.spectral_norm(attention, "in_proj_weight")
        return attention(x, x, x), attention.state_dict()

    assert_swap_preserves(ATTENTION_FACTORIES["attention"](), run_parametrized_module, rtol=1e-6, atol=1e-6)


@parametrize_attention
def test_weights_are_float32_under_cuda_autocast(make_attention, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (9, 0))
    attention = vgkern.swap(make_attention(), verbose=False)
    with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad(), vgkern.backend("reference"):
        parameters = {name: torch.empty(value.shape, device="cuda") for name, value in attention.named_parameters()}
        x = torch.empty(SHAPE, device="cuda")
        # torch.autocast disables itself on a machine without a GPU.
        torch.set_autocast_enabled("cuda", True)
        try:
            output, weights = torch.func.functional_call(attention, parameters, (x, x, x))
        finally:
            torch.set_autocast_enabled("cuda", False)
    assert (output.dtype, weights.dtype) == (torch.float16, torch.float32)


class ExportModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.copy, self.prelu = make_layer(), ATTENTION_FACTORIES["copy"](), nn.PReLU()

    def forward(self, x):
        x = self.layer(x)
        return self.prelu(self.copy(x, x, x)[0])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx_export(dynamo, tmp_path):
    reference = pytest.importorskip("onnx.reference")
    pytest.importorskip("onnxscript")
    model, x, path = ExportModel().eval(), torch.randn(SHAPE), str(tmp_path / "model.onnx")
    expected = model(x)
    torch.onnx.export(vgkern.swap(model, verbose=False), (x,), path, dynamo=dynamo, input_names=["x"], verbose=False)
    (actual,) = reference.ReferenceEvaluator(path).run(None, {"x": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(actual), expected)


class QuantizationModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.quantize, self.dequantize = quantization.QuantStub(), quantization.DeQuantStub()
        self.attention, self.dropout, self.prelu = nn.MultiheadAttention(EMBED_DIM, 2), nn.Dropout(), nn.PReLU()

    def forward(self, x):
        x = self.prelu(self.dropout(self.quantize(x)))
        return self.dequantize(self.attention(x, x, x)[0])


def quantize_eager_model(model, x):
    model.qconfig = quantization.default_qconfig
    return quantization.quantize(model, lambda prepared_model, x: prepared_model(x), [x])(x)


def quantize_fx_graph(model, x):
    prepared_model = quantize_fx.prepare_fx(model, quantization.get_default_qconfig_mapping(), (x,))
    prepared_model(x)
    return quantize_fx.convert_fx(prepared_model)(x)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("quantize", [quantize_eager_model, quantize_fx_graph])
def test_static_quantization(quantize):
    assert_swap_preserves(QuantizationModel().eval(), quantize, rtol=0, atol=0)


def test_concurrent_swaps_leave_global_state_unchanged():
    second_started, first_started, first_finished = (threading.Event() for _ in range(3))

    def make_synchronized_swap(started_event, resume_event):
        def compute_scores(self, query, key):
            if not started_event.is_set():
                started_event.set()
                resume_event.wait(timeout=0.5)
            return UnprojectedAttention.compute_scores(self, query, key)

        return functools.partial(
            vgkern.swap, make_subclass(UnprojectedAttention, compute_scores=compute_scores)(), verbose=False
        )

    # If the two checks overlap, the first to start is the first to finish.
    swap_first = make_synchronized_swap(first_started, second_started)
    swap_second = make_synchronized_swap(second_started, first_finished)
    rng_state = torch.get_rng_state()
    with vgkern.backend("auto"), ThreadPoolExecutor(2) as executor:
        first_future = executor.submit(swap_first)
        first_started.wait()
        second_future = executor.submit(swap_second)
        first_future.add_done_callback(lambda _: first_finished.set())
        modules = first_future.result(), second_future.result()
        assert backends.requested == "auto"
    assert torch.equal(torch.get_rng_state(), rng_state)
    for module in modules:
        with record_op_names() as op_names:
            module(torch.randn(SHAPE), torch.randn(SHAPE), torch.randn(LENGTH, LENGTH, 8))
        assert "attention_forward" in op_names


def test_swap_does_not_interleave_with_backend_context():
    check_started, context_entered = threading.Event(), threading.Event()

    def compute_scores(self, query, key):
        check_started.set()
        assert context_entered.wait(timeout=60)
        return UnprojectedAttention.compute_scores(self, query, key)

    attention = make_subclass(UnprojectedAttention, compute_scores=compute_scores)()
    with vgkern.backend("auto"), ThreadPoolExecutor(1) as executor:
        future = executor.submit(vgkern.swap, attention, verbose=False)
        assert check_started.wait(timeout=60)
        with record_op_names() as op_names:
            vgkern.attention(*torch.randn(3, 1, 1, 4, 16))
        with vgkern.backend("cpu"):
            context_entered.set()
            future.result()
            backend_in_context = backends.requested
        assert (op_names, backend_in_context, backends.requested) == (["attention_forward"], "cpu", "auto")
    assert attention.vgkern_equivalence is not None
