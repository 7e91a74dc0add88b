"""CUDA runtime behavior, which requires a GPU: streams, devices, graphs and host synchronization."""

import threading

import pytest
import torch

import vgkern
from python_tests.utils.accuracy import DTYPES, compute_outputs_and_grads, make_random_qkv
from vgkern import selfcheck
from vgkern.ops import seeds, triton_launch

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def make_inputs(device):
    return [
        x.requires_grad_() for x in (*make_random_qkv(device, seqlen_q=70, seqlen_k=70), torch.rand(3000, 2).to(device))
    ]


def run_forward_backward(query, key, value, spans, dropout_p=0.0):
    outputs = [
        vgkern.attention(query, key, value, dropout_p=dropout_p),
        vgkern.span_loss(spans, spans.detach().flip(0)),
    ]
    grads = torch.autograd.grad(sum(output.square().sum() for output in outputs), (query, key, value, spans))
    return [*(output.detach() for output in outputs), *grads]


def test_ops_use_current_stream():
    inputs = make_inputs("cuda")
    expected = run_forward_backward(*inputs)
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        delayed_inputs = [torch.zeros_like(tensor) for tensor in inputs]
        torch.cuda._sleep(200_000_000)  # a kernel on any other stream would now read the zeros
        actual = run_forward_backward(
            *(
                destination.copy_(source.detach()).requires_grad_()
                for destination, source in zip(delayed_inputs, inputs, strict=True)
            )
        )
    stream.synchronize()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_ops_run_on_non_current_device():
    inputs = make_inputs("cuda:0")
    actual = run_forward_backward(*(tensor.detach().to("cuda:1").requires_grad_() for tensor in inputs))
    assert torch.cuda.current_device() == 0
    assert all(tensor.device.index == 1 for tensor in actual)
    torch.testing.assert_close(actual, run_forward_backward(*inputs), check_device=False)


def test_graph_replay_generates_new_dropout_mask():
    inputs = make_inputs("cuda")
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run_forward_backward(*inputs, 0.5)
    with torch.cuda.graph(graph, stream=stream):
        captured_outputs = run_forward_backward(*inputs, 0.5)
    torch.manual_seed(1)
    replay_outputs = []
    for _ in range(2):
        graph.replay()
        replay_outputs.append([tensor.clone() for tensor in captured_outputs])
    assert not torch.equal(replay_outputs[0][0], replay_outputs[1][0])
    torch.manual_seed(1)
    torch.testing.assert_close(replay_outputs, [run_forward_backward(*inputs, 0.5) for _ in range(2)])


@pytest.mark.parametrize("seed", [0, 5, 2**63 + 11])
def test_host_seed_matches_device_seed(seed):
    device = torch.device("cuda", 0)

    def sample_seeds(generate_seed):
        torch.manual_seed(seed)
        torch.rand(100_000, device=device)
        return [int(generate_seed()) | 1 for _ in range(3)], torch.rand(5, device=device).tolist()

    assert sample_seeds(lambda: seeds.generate_seed(torch.empty(0, device=device))) == sample_seeds(
        lambda: seeds.generate_device_seed(device)
    )


def test_direct_launch_matches_triton_launch(monkeypatch):
    inputs = make_inputs("cuda")
    torch.manual_seed(1)
    expected = run_forward_backward(*inputs, 0.1)
    monkeypatch.delattr(triton_launch, "_launch_through_triton")
    torch.manual_seed(1)
    torch.testing.assert_close(run_forward_backward(*inputs, 0.1), expected, rtol=0, atol=0)


def test_ops_run_in_new_thread():
    inputs = make_inputs("cuda")
    expected, actual = run_forward_backward(*inputs), []
    thread = threading.Thread(target=lambda: actual.extend(run_forward_backward(*inputs)))
    thread.start()
    thread.join()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore::vgkern.FallbackWarning")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_large_head_dim_falls_back(dtype):
    padding = torch.arange(11, device="cuda") >= torch.tensor([[7], [0]], device="cuda")
    qkv = make_random_qkv("cuda", dtype, head_dim=256)
    actual = compute_outputs_and_grads(
        lambda *qkv: vgkern.attention(*qkv, key_padding_mask=padding), qkv, torch.ones_like(qkv[0])
    )
    with vgkern.backend("reference"):
        expected = compute_outputs_and_grads(
            lambda *qkv: vgkern.attention(*qkv, key_padding_mask=padding), qkv, torch.ones_like(qkv[0])
        )
    for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
        assert not actual_tensor[1].any()
        assert (actual_tensor - expected_tensor).abs().max() <= selfcheck.TOLERANCE[dtype] * torch.finfo(
            dtype
        ).eps * expected_tensor.abs().max()


def test_ops_do_not_synchronize():
    inputs = make_inputs("cuda")
    run_forward_backward(*inputs, 0.1)
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = run_forward_backward(*inputs, 0.1)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(tensor.isfinite().all() for tensor in actual)
