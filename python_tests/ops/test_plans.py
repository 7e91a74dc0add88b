"""A cached plan is used only for the calls that it is valid for."""

import copy
import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import vgkern
from python_tests.utils.accuracy import compute_outputs_and_grads, make_random_qkv
from python_tests.utils.backend_configs import fill_new_tensors_with_nan
from python_tests.utils.op_cases import DEVICE, OP_CASES, parametrize_op_cases
from python_tests.utils.workloads import Functions, IndexOps, Modules
from vgkern.ops import kernel, op, plans
from vgkern.ops.attention.api import ATTENTION
from vgkern.ops.extension import native
from vgkern.ops.plans import clear_plan_cache


def copy_with_layout(tensor, offset, is_transposed):
    """Return a copy of `tensor` with the storage offset `offset`, and optionally with transposed strides."""
    storage = tensor.new_empty(tensor.numel() + offset)[offset:]
    view = storage.view(tensor.mT.shape).mT if is_transposed and tensor.dim() > 1 else storage.view(tensor.shape)
    return view.copy_(tensor)


@parametrize_op_cases
@given(layouts=st.lists(st.tuples(st.sampled_from([0, 1, 4]), st.booleans()), min_size=2, max_size=2))
def test_same_shapes_with_other_layouts(name, layouts):
    call, inputs = OP_CASES[name]()
    inputs = [x * (0.9 + 0.01 * layouts[0][0]) for x in inputs]
    grad_output = torch.randn_like(call(*inputs))
    with vgkern.backend("reference"):
        expected = compute_outputs_and_grads(call, inputs, grad_output)
    for layout in layouts:
        torch.testing.assert_close(
            compute_outputs_and_grads(call, [copy_with_layout(x, *layout) for x in inputs], grad_output),
            expected,
            rtol=1e-4,
            atol=1e-4,
        )


def test_plan_traced_with_aliased_inputs(kernel_backend):
    query, key, value = make_random_qkv(kernel_backend.device, seqlen_k=9)
    expected = vgkern.attention(query, key, value)
    plans.clear_plan_cache()
    vgkern.attention(query, query, query)
    assert torch.equal(vgkern.attention(query, key, value), expected)


@parametrize_op_cases
def test_saved_tensor_hook_changes_layout(name):
    call, inputs = OP_CASES[name]()
    grad_output = torch.randn_like(call(*inputs))
    expected = compute_outputs_and_grads(call, inputs, grad_output)

    def change_layout(tensor):
        return copy_with_layout(tensor, 1, is_transposed=True)

    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, change_layout):
        torch.testing.assert_close(compute_outputs_and_grads(call, inputs, grad_output), expected)


def test_cache_key_includes_autocast_and_backend():
    qkv = make_random_qkv(DEVICE)
    assert vgkern.attention(*qkv).dtype == torch.float32
    for dtype in torch.bfloat16, torch.float16:
        with torch.autocast(DEVICE, dtype):
            assert vgkern.attention(*qkv).dtype == dtype
    assert vgkern.attention(*qkv).dtype == torch.float32
    with vgkern.backend("reference"):
        assert "Vgkern" not in vgkern.attention(qkv[0].requires_grad_(), *qkv[1:]).grad_fn.name()


def test_backward_inside_autocast():
    call, inputs = OP_CASES["MultiheadAttention"]()
    output = call(inputs[0].requires_grad_(), inputs[1]).sum()
    expected = torch.autograd.grad(output, inputs[0], retain_graph=True)
    with torch.autocast(DEVICE, torch.bfloat16):
        torch.testing.assert_close(torch.autograd.grad(output, inputs[0]), expected)


def test_cache_evicts_oldest_entries(monkeypatch):
    monkeypatch.setattr(plans, "MAX_KEY_COUNT", 5)
    monkeypatch.setattr(plans, "MAX_PLANS_PER_KEY", 3)
    for denominator in range(1, 10):
        vgkern.attention(*make_random_qkv("cpu"), scale=1 / denominator)
    for head_dim in range(1, 10):
        vgkern.attention(*make_random_qkv("cpu", head_dim=head_dim))
    assert [len(cached_plans) for cached_plans in plans._cache.values()] == [1, 1, 1, 1, 3]


@pytest.mark.parametrize("make_workload", [Functions, Modules, IndexOps], ids=lambda cls: cls.__name__)
def test_new_length_reuses_plans(make_workload, monkeypatch):
    workload = (IndexOps() if make_workload is IndexOps else make_workload(0.1)).to(DEVICE)

    def run_step(length):
        torch.manual_seed(0)
        output = workload(*(tensor.to(DEVICE) for tensor in workload.make_inputs(length)))
        return output, torch.autograd.grad(output, list(workload.parameters())) if make_workload is not IndexOps else ()

    with vgkern.backend("reference"):
        expected = run_step(13)
    run_step(9)
    for module in op, kernel:
        monkeypatch.delattr(module, "trace_plan")
    torch.testing.assert_close(run_step(13), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", [name for name in OP_CASES if "activation_dropout" not in name])
def test_cached_plan_validates_every_size(name):
    """After a valid call, shrinking any dimension of any input gives the reference's result or an error."""
    call, inputs = OP_CASES[name]()
    call(*inputs)
    for index, tensor in enumerate(inputs):
        for dim, size in enumerate(tensor.shape):
            resized_inputs = *inputs[:index], tensor.narrow(dim, 0, size - 1), *inputs[index + 1 :]
            try:
                with vgkern.backend("reference"):
                    expected = call(*resized_inputs)
            except ValueError as error:
                with pytest.raises(ValueError, match=re.escape(str(error))):
                    call(*resized_inputs)
            else:
                torch.testing.assert_close(call(*resized_inputs), expected, rtol=1e-4, atol=1e-4, equal_nan=True)


@pytest.mark.parametrize("name", ["attention", "dropout_add_layer_norm", "positionwise_attention_loss", "set_loss"])
def test_backward_rejects_resized_saved_tensor(name):
    call, inputs = OP_CASES[name]()
    grad_output = torch.randn_like(call(*inputs))
    compute_outputs_and_grads(call, inputs, grad_output)

    def truncate_first_input(tensor):
        return tensor[:1] if tensor.data_ptr() == inputs[0].data_ptr() else tensor

    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, truncate_first_input):
        output = call(inputs[0].requires_grad_(), *inputs[1:])
    with pytest.raises(ValueError, match="must"):
        output.backward(grad_output)


@pytest.mark.parametrize("inference_mode", [False, True])
def test_allocations_match_torch_empty(inference_mode):
    x = torch.randn(5, device=DEVICE)
    with torch.inference_mode(inference_mode):
        actual, expected = vgkern.activation_dropout(x), torch.empty_like(x)
    assert (actual.device, actual.is_inference()) == (expected.device, expected.is_inference())
    assert actual.untyped_storage().resizable()


def test_cached_plan_follows_deterministic_fill(monkeypatch):
    monkeypatch.setattr(ATTENTION, "launch", lambda *_: None)
    qkv = make_random_qkv(DEVICE)
    vgkern.attention(*qkv)
    with fill_new_tensors_with_nan():
        assert vgkern.attention(*qkv).isnan().all()


def test_size_overflow_is_rejected():
    spans = torch.rand(1, 2).expand(2**40, 2)
    vgkern.pairwise_giou_1d(spans[:3], spans[:3])
    with pytest.raises((OverflowError, RuntimeError), match="overflow"):
        vgkern.pairwise_giou_1d(spans, spans)


def test_fallback_backend_runs_no_kernel(monkeypatch):
    qkv = make_random_qkv(DEVICE)
    expected = vgkern.attention(*qkv)
    monkeypatch.setattr(ATTENTION, "execute", None)
    monkeypatch.setattr(ATTENTION, "reference", None)
    with vgkern.backend("fallback"):
        torch.testing.assert_close(vgkern.attention(*qkv), expected)


def test_plan_does_not_retain_tensors():
    vgkern.attention(*make_random_qkv(DEVICE))  # Triton's compiler holds its first arguments until a collection
    clear_plan_cache()
    qkv = make_random_qkv(DEVICE)
    weak_storages = [
        torch.multiprocessing.reductions.StorageWeakRef(x.untyped_storage()) for x in (*qkv, vgkern.attention(*qkv))
    ]
    del qkv
    assert all(storage.expired() for storage in weak_storages)


def test_outputs_allow_in_place_updates():
    torch_module, x = torch.nn.MultiheadAttention(16, 2, device=DEVICE), torch.randn(5, 2, 16, device=DEVICE)

    def compute_grads(module):
        output, weights = module(x, x, x)
        output += x
        weights *= 2
        loss = vgkern.span_loss(output[..., :2], weights.permute(1, 0, 2)[..., :2])
        loss *= 3
        return torch.autograd.grad(loss, list(module.parameters()))

    torch.testing.assert_close(
        compute_grads(vgkern.swap(copy.deepcopy(torch_module), verbose=False)), compute_grads(torch_module)
    )


@pytest.mark.parametrize("need_weights", [False, True])
def test_module_creates_one_autograd_node(need_weights):
    x, y = (torch.randn(5, 2, 16, requires_grad=True) for _ in range(2))
    output, _ = vgkern.nn.MultiheadAttention(16, 2, 0.1)(x, x, y, need_weights=need_weights)
    node = output.grad_fn
    assert [next_node.name() for next_node, _ in node.next_functions if next_node] == [
        "torch::autograd::AccumulateGrad"
    ] * 6


def test_philox_matches_known_answer():
    """The first known-answer test of Random123: a zero key and a zero counter."""
    assert native.compute_philox_bits(seed=0, offset=0) == 0x6627E8D5_E169C58D


@parametrize_op_cases
def test_default_device_keeps_fast_path(name, monkeypatch):
    call, inputs = OP_CASES[name]()
    grad_output = torch.randn_like(call(*inputs))
    expected = compute_outputs_and_grads(call, inputs, grad_output)
    monkeypatch.delattr(torch._ops.OpOverload, "__call__")  # the slow path calls the registered op
    with torch.device("meta"):
        torch.testing.assert_close(compute_outputs_and_grads(call, inputs, grad_output), expected)
        assert torch.empty(1).is_meta


def test_function_mode_sees_op_under_default_device():
    class RecordingMode(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            function_names.append(str(function))
            return function(*args, **(kwargs or {}))

    function_names, qkv = [], make_random_qkv(DEVICE)
    vgkern.attention(*qkv)
    with torch.device(DEVICE), RecordingMode():
        vgkern.attention(*qkv)
    assert "vgkern.attention_forward.default" in function_names
