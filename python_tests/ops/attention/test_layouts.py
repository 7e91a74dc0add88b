import pytest
import torch

import vgkern
from python_tests.utils.accuracy import check_attention, compute_outputs_and_grads, make_random_qkv
from vgkern.ops.attention.api import ATTENTION
from vgkern.ops.attention.params import Inputs, Options


def surround_with_nan(tensor):
    """Copy `tensor` into a buffer with NaN guard elements on both sides of every dimension."""
    buffer = tensor.new_full([size + 2 for size in tensor.shape], torch.nan)
    return buffer[1:-1, 1:-1, 1:-1, 1:-1].copy_(tensor)


LAYOUTS = {
    "batch first": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "sequence first": lambda x: x.permute(2, 0, 1, 3).contiguous().permute(1, 2, 0, 3),
    "transposed": lambda x: x.mT.contiguous().mT,
    "every other column": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "shared by heads": lambda x: x[:, :1].expand_as(x),
    "broadcast scalar": lambda x: x[:1, :1, :1, :1].expand_as(x),
    "guard elements": surround_with_nan,
}


@pytest.mark.all_cpu_builds
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_strided_inputs_match_contiguous(backend_config, dtype, layout):
    inputs = make_random_qkv(backend_config.device, dtype, 2, 2, 35, 35, 24)
    *inputs, grad_output = map(LAYOUTS[layout], [*inputs, torch.randn_like(inputs[0])])
    actual = compute_outputs_and_grads(vgkern.attention, inputs, grad_output)
    expected = compute_outputs_and_grads(vgkern.attention, [x.contiguous() for x in inputs], grad_output.contiguous())
    tolerances = {"rtol": 0, "atol": 0} if backend_config.backend == "cpu" else {}
    torch.testing.assert_close(actual, expected, **tolerances)


def test_zero_stride_grad_output(backend_config):
    inputs = make_random_qkv(backend_config.device)
    check_attention(*inputs, grad_output=inputs[0].new_ones(()).expand_as(inputs[0]))


def test_packed_projection_has_packed_gradient(kernel_backend):
    packed_qkv = torch.randn(2, 35, 3 * 48, device=kernel_backend.device, requires_grad=True)
    grad_output = torch.randn(2, 2, 35, 24, device=kernel_backend.device)

    def split_heads(tokens):
        return tokens.unflatten(2, (-1, 2, 24)).permute(2, 0, 3, 1, 4).unbind()

    expected = check_attention(*split_heads(packed_qkv), grad_output=grad_output)
    output = ATTENTION(Options(heads=2), Inputs(packed_qkv)).output
    (grad,) = torch.autograd.grad(output, packed_qkv, grad_output.transpose(1, 2).flatten(2))
    torch.testing.assert_close([*split_heads(output), *split_heads(grad)], expected)
    assert grad.is_contiguous()


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3)])
def test_output_layout_matches_query(kernel_backend, order):
    query, key, value = make_random_qkv(kernel_backend.device, head_dim_v=8)
    query = torch.empty_permuted(query.shape, order, device=kernel_backend.device).copy_(query)
    assert vgkern.attention(query, key, value).permute(order).is_contiguous()


@pytest.mark.parametrize("dim", range(4))
def test_offsets_above_int32_range(kernel_backend, dim):
    """The stride fits in int32 and twice the stride does not. Only the accessed pages are allocated."""
    query, key, value = make_random_qkv(kernel_backend.device, torch.float16, 3, 3, 3, 3, 3)
    strides = list(key.stride())
    strides[dim] = 2**30 + 128
    storage = torch.UntypedStorage(2 * (2**31 + 512), device=kernel_backend.device)
    strided_key = key.new_empty(0).set_(storage, 0, key.shape, strides).copy_(key)
    check_attention(query, strided_key, value)
