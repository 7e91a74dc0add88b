"""The torch.compile backend with dynamic shapes, graph breaks, checkpointing, autocast and DDP."""

import copy
import importlib.metadata
import tomllib
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from python_tests.utils.compilation import (
    assert_rewrite_preserves,
    assert_same_results,
    compile_with_rewrite,
    run_forward_and_backward,
)
from vgkern.compiler.backend import compile_graph


class InlineAttention(nn.Module):
    def __init__(self, embed_dim=8):
        super().__init__()
        self.projection, self.scale, self.dropout_p = nn.Linear(embed_dim, 3 * embed_dim), 0.25, 0.0

    def forward(self, x):
        query, key, value = self.projection(x).chunk(3, -1)
        scores = query @ key.mT * self.scale
        weights = F.dropout(scores.softmax(-1), self.dropout_p, self.training)
        return (weights @ value).view(scores.size(0), weights.size(1), -1)


def test_entry_point_loads_backend():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    value = project["entry-points"]["torch_dynamo_backends"]["vgkern"]
    assert importlib.metadata.EntryPoint("vgkern", value, "torch_dynamo_backends").load() is compile_graph


def test_inductor_compiles_the_fused_graph():
    def compute_attention(query, key, value):
        return (query @ key.mT).softmax(-1) @ value

    torch.compiler.reset()
    compiled_function = torch.compile(compute_attention, backend=compile_graph, mode="reduce-overhead")
    assert_same_results(compiled_function, compute_attention, *torch.randn(3, 2, 5, 8))
    with torch.profiler.profile() as profile:
        run_forward_and_backward(compiled_function, *torch.randn(3, 2, 5, 8))
    op_names = {event.name for event in profile.events()}
    assert {"vgkern::attention_forward", "vgkern::attention_backward"} <= op_names and "aten::bmm" not in op_names


def test_options_are_passed_to_inductor():
    torch.compiler.reset()
    with pytest.raises(Exception, match="Unexpected optimization option no_such_option"):
        torch.compile(torch.sin, backend=compile_graph, options={"no_such_option": True})(torch.ones(1))


def test_changing_lengths_compile_twice():
    model = InlineAttention()
    compiled_model, backend = compile_with_rewrite(model, "aot_eager")
    for length in range(3, 23):
        assert_same_results(compiled_model, model, torch.randn(2, length, 8))
    assert backend.get_reasons() == [None, None]


def test_changed_scale_attribute_updates_result():
    model, x = InlineAttention(), torch.randn(2, 5, 8)
    compiled_model, backend = compile_with_rewrite(model, "aot_eager")
    for scale in 0.25, 0.5, 0.125:
        model.scale = scale
        assert_same_results(compiled_model, model, x)
    assert set(backend.get_reasons()) == {None}


def test_graph_break():
    def forward(x):
        x = (x @ x.mT).softmax(-1) @ x
        scores = x @ x.mT
        torch._dynamo.graph_break()
        return scores.softmax(-1) @ x

    backend = assert_rewrite_preserves(forward, torch.randn(2, 5, 8) / 2)
    assert backend.get_reasons() == [None, "the scores are computed outside this graph"]


def test_activation_checkpoint():
    model = InlineAttention()
    backend = assert_rewrite_preserves(
        lambda x: checkpoint(model, x, use_reentrant=False), torch.randn(2, 5, 8), runner="aot_eager"
    )
    assert backend.get_reasons() == [None]


def test_autocast():
    model, x = InlineAttention(), torch.randn(2, 5, 8)
    compiled_model, backend = compile_with_rewrite(model, "aot_eager")
    float64_results = run_forward_and_backward(copy.deepcopy(model).double(), x.double())
    with torch.autocast("cpu"):
        actual, expected = (run_forward_and_backward(module, x) for module in (compiled_model, model))
    assert backend.get_reasons() == [None]
    for results in zip(*([*outputs, *grads] for outputs, grads in (actual, expected, float64_results)), strict=True):
        actual_error, expected_error = ((result - results[2]).norm() for result in results[:2])
        assert results[0].dtype == results[1].dtype and actual_error <= 2 * expected_error


def test_distributed_data_parallel(tmp_path):
    class Stack(nn.ModuleList):
        def forward(self, x):
            return self[2](self[1](self[0](x)))

    model = Stack(InlineAttention(320) for _ in range(3))  # each layer fills one gradient bucket
    reference, x = copy.deepcopy(model), torch.randn(2, 5, 320)
    dist.init_process_group("gloo", store=dist.FileStore(str(tmp_path / "store"), 1), rank=0, world_size=1)
    try:
        compiled_model, backend = compile_with_rewrite(nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1))
        compiled_model(x).square().sum().backward()
    finally:
        dist.destroy_process_group()
    reference(x).square().sum().backward()
    assert backend.get_reasons() == [None] * 3 and len(backend.graphs) > 1
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (model, reference)), atol=1e-4, rtol=1e-4)


def test_loop_over_heads():
    def compute_attention(x):
        heads = x.split(4, -1)
        weights = [(head @ head.mT).softmax(2) for head in heads]
        return torch.cat([w @ head for w, head in zip(weights, heads, strict=True)], -1), torch.stack(weights, 1)

    assert assert_rewrite_preserves(compute_attention, torch.randn(2, 5, 8)).get_reasons() == [None, None]


def test_context_query_attention():
    def compute_attention(context, query):
        scores = context @ query.mT + context[..., :1].expand(-1, -1, 3)
        query_weights, context_weights = scores.softmax(2), scores.softmax(1).transpose(1, 2)
        return query_weights @ query, query_weights @ context_weights @ context

    backend = assert_rewrite_preserves(compute_attention, torch.randn(2, 5, 8), torch.randn(2, 3, 8))
    assert backend.get_reasons() == [None, None] and "softmax" not in backend.get_code()


def test_out_of_range_key_slice():
    def compute_attention(x):
        weights = (x @ x.mT).softmax(-1)
        return weights[..., 7:] @ x[:, 7:], weights

    assert assert_rewrite_preserves(compute_attention, torch.randn(2, 5, 8)).get_reasons() == [None]


def test_attention_pooling():
    def pool_tokens(x, weight):
        return x.mT @ F.linear(x, weight).softmax(1), torch.tensordot(x, weight.T, dims=1).softmax(1).mT @ x

    assert assert_rewrite_preserves(pool_tokens, torch.randn(2, 5, 8), torch.randn(1, 8)).get_reasons() == [None, None]


def test_additive_attention_is_not_fused():
    def compute_attention(x, weight):
        return F.linear(x.tanh(), weight).softmax(1).mT @ x

    (reason,) = assert_rewrite_preserves(compute_attention, torch.randn(2, 5, 8), torch.randn(1, 8)).get_reasons()
    assert "additive or deformable" in reason


def test_class_probabilities_are_not_reported():
    assert assert_rewrite_preserves(lambda x: x.softmax(-1)[..., 0], torch.randn(2, 5)).calls == []
