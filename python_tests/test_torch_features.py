"""Autocast, compilation, checkpointing, serialization, DDP and data loading, for every op, module and model."""

import copy
import inspect
import io
import pickle
import sys

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import vgkern
from python_tests.utils.profiling import record_op_names
from python_tests.utils.workloads import PRVG, WORKLOADS, Functions, IndexOps, Modules

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
parametrize_workloads = pytest.mark.parametrize("cls", WORKLOADS, ids=lambda cls: cls.__name__)


def make_workload(cls, dropout=0.0, length=6, device=DEVICE):
    workload = cls(dropout).to(device)
    return workload, [tensor.to(device) for tensor in workload.make_inputs(length)]


def compute_loss_and_grads(workload, inputs, run=None):
    torch.manual_seed(1)
    loss = (workload if run is None else run)(*inputs)
    return [loss.detach(), *torch.autograd.grad(loss, list(workload.parameters()))]


@parametrize_workloads
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_autocast_with_grad_scaler(cls, dtype):
    workload, inputs = make_workload(cls)
    expected = compute_loss_and_grads(workload, inputs)
    scaler, optimizer = torch.amp.GradScaler(DEVICE, 256.0), torch.optim.SGD(workload.parameters(), 0.0)
    with torch.autocast(DEVICE, dtype):
        loss = workload(*inputs)
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    assert loss.dtype == torch.float32
    torch.testing.assert_close(loss, expected[0], rtol=0.03, atol=0)
    actual = torch.cat([parameter.grad.flatten() for parameter in workload.parameters()])
    assert torch.cosine_similarity(actual, torch.cat([grad.flatten() for grad in expected[1:]]), 0) > 0.97


@pytest.mark.slow
@parametrize_workloads
def test_fullgraph_compile_with_dynamic_lengths(cls):
    torch.compiler.reset()
    workload, _ = make_workload(cls)
    # torch does not compile an LSTM.
    compiled_workload = torch.compile(
        workload, fullgraph=cls is not PRVG, dynamic=True, backend="inductor" if cls is Functions else "aot_eager"
    )
    for length in 6, 9, 21:
        inputs = [tensor.to(DEVICE) for tensor in workload.make_inputs(length)]
        with (
            torch.compiler.set_stance("default" if length == 6 else "fail_on_recompile"),
            record_op_names() as op_names,
        ):
            actual = compute_loss_and_grads(workload, inputs, compiled_workload)
        assert "attention_backward" in op_names
        torch.testing.assert_close(actual, compute_loss_and_grads(workload, inputs), rtol=1e-4, atol=1e-5)


@pytest.mark.slow
def test_compiled_dropout_matches_eager(kernel_backend):
    torch.compiler.reset()
    workload, inputs = make_workload(Modules, 0.3, device=kernel_backend.device)
    compiled_workload = torch.compile(workload, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(
        compute_loss_and_grads(workload, inputs, compiled_workload), compute_loss_and_grads(workload, inputs)
    )


def test_aliased_arguments_under_compile():
    def compute_loss(x, spans, padding_mask):
        outputs = vgkern.co_attention((x, x, x), (x, x, x), x_padding_mask=padding_mask, y_padding_mask=padding_mask)
        return vgkern.attention(x, x, x).sin().sum() + (outputs[0] * outputs[1]).sum() + vgkern.span_loss(spans, spans)

    leaves = [torch.rand(shape, device=DEVICE, requires_grad=True) for shape in ((2, 2, 5, 8), (4, 2))]
    padding_mask = torch.rand(2, 5, device=DEVICE) < 0.3
    compiled_function = torch.compile(compute_loss, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(
        *(torch.autograd.grad(run(*leaves, padding_mask), leaves) for run in (compiled_function, compute_loss))
    )


@pytest.mark.slow
def test_opcheck_on_every_registered_op():
    class CallRecorder(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace == "vgkern":
                calls.append((op, torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, args)))
            return op(*args, **(kwargs or {}))

    calls = []
    for cls in Functions, Modules:
        workload, inputs = make_workload(cls, 0.2)
        with CallRecorder():
            compute_loss_and_grads(workload, inputs)
    with CallRecorder():
        IndexOps()(*(tensor.to(DEVICE) for tensor in IndexOps().make_inputs(6)))
    assert {op.name() for op, _ in calls} == {
        name for name in torch._C._dispatch_get_all_op_names() if "vgkern::" in name
    }
    for op, args in calls:
        torch.library.opcheck(op, args)


@parametrize_workloads
def test_activation_checkpointing_with_dropout(cls):
    workload, inputs = make_workload(cls, 0.3)
    actual = compute_loss_and_grads(workload, inputs, lambda *args: checkpoint(workload, *args, use_reentrant=False))
    torch.testing.assert_close(actual, compute_loss_and_grads(workload, inputs))


@parametrize_workloads
def test_inference_mode_deepcopy_and_pickle(cls):
    workload, inputs = make_workload(cls)
    expected = workload.eval()(*inputs)
    buffer = io.BytesIO()
    torch.save(workload, buffer)
    buffer.seek(0)
    for model in (
        workload,
        copy.deepcopy(workload),
        pickle.loads(pickle.dumps(workload)),
        torch.load(buffer, weights_only=False),
    ):
        with torch.inference_mode(), record_op_names() as op_names:
            torch.testing.assert_close(model(*inputs), expected)
        assert "attention_forward" in op_names


@parametrize_workloads
def test_meta_tensors(cls):
    workload, inputs = make_workload(cls, 0.1, device="meta")
    assert [x.shape for x in compute_loss_and_grads(workload, inputs)] == [
        (),
        *(x.shape for x in workload.parameters()),
    ]


@parametrize_workloads
def test_distributed_data_parallel(cls, tmp_path):
    workload, inputs = make_workload(cls)
    expected = compute_loss_and_grads(workload, inputs)[1:]
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        ddp_workload = torch.nn.parallel.DistributedDataParallel(workload)
        for _ in range(2):  # the second step fails if the first left a parameter unused
            workload.zero_grad()
            ddp_workload(*inputs).backward()
    finally:
        torch.distributed.destroy_process_group()
    torch.testing.assert_close([parameter.grad for parameter in workload.parameters()], expected)


def run_all_ops_on_cpu():
    """Return the result of every op and module. Two inputs are large enough for the kernels to use multiple threads."""
    torch.manual_seed(0)
    tokens, spans = torch.randn(4, 4, 100, 32), torch.rand(50_000, 2)
    results = [
        vgkern.attention(tokens, tokens, tokens).sum(),
        vgkern.scaled_dot_product_attention(tokens, tokens, tokens).sum(),
        vgkern.span_loss(spans, spans.flip(0)),
        vgkern.activation_dropout(tokens, 0.1).sum(),
        vgkern.dropout_add_layer_norm(tokens, tokens, None, None, 0.1)[0, 0],
        vgkern.nn.ContextQueryAttention(32)(tokens[0], tokens[1])[0],
        *IndexOps()(*IndexOps().make_inputs(6)),
    ]
    for cls in WORKLOADS:
        workload, inputs = make_workload(cls, 0.1, device="cpu")
        results.append(workload(*inputs))
    return [result.detach() for result in results]


def run_in_worker(_):
    """Return the results of run_all_ops_on_cpu, and the names of the public ops and modules that it did not call."""
    excluded_names = {"data", "models", "nn", "FallbackWarning", "backend", "swap", "unswap"}
    excluded_names |= {"load_checkpoint", "predict", "explain", "register_transformers"}
    public_functions = {name: getattr(vgkern, name) for name in set(vgkern.__all__) - excluded_names}
    public_functions |= {name: getattr(vgkern.nn, name).forward for name in vgkern.nn.__all__}
    called_code = set()
    sys.setprofile(lambda frame, event, _: called_code.add(frame.f_code))
    results = run_all_ops_on_cpu()
    sys.setprofile(None)
    return results, [
        name for name, function in public_functions.items() if inspect.unwrap(function).__code__ not in called_code
    ]


def test_ops_run_in_data_loader_worker_of_multithreaded_parent():
    thread_count = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        expected = run_all_ops_on_cpu()
        ((actual, uncalled_names),) = torch.utils.data.DataLoader(
            [0], num_workers=1, collate_fn=run_in_worker, timeout=120
        )
    finally:
        torch.set_num_threads(thread_count)
    assert not uncalled_names
    torch.testing.assert_close(actual, expected)


@pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
@parametrize_workloads
def test_cuda_graph_capture(cls):
    workload, inputs = make_workload(cls)
    parameters = list(workload.parameters())
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.autograd.grad(workload(*inputs), parameters)
    with torch.cuda.graph(graph, stream=stream):
        grads = torch.autograd.grad(workload(*inputs), parameters)
    for tensor, new_tensor in zip(inputs, workload.make_inputs(6), strict=True):
        tensor.copy_(new_tensor)
    graph.replay()
    torch.testing.assert_close(list(grads), compute_loss_and_grads(workload, inputs)[1:])
