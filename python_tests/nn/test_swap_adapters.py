"""swap on third-party classes: accepted modules, skipped modules, and isolation of the equivalence check."""

import copy
import inspect
import pickle
import random
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import vgkern
from python_tests.utils.modules import assert_all_close, run_forward_backward
from python_tests.utils.profiling import record_op_names
from python_tests.utils.third_party import (
    AttentionSubclass,
    DummyTokenAttention,
    ScipyMatcher,
    TrilinearAttention,
    UnprojectedAttention,
    make_subclass,
)


def make_inputs(module, device="cpu"):
    if isinstance(module, TrilinearAttention):
        masks = [(torch.arange(length, device=device) < 4).expand(3, -1).float() for length in (9, 6)]
        return [torch.randn(3, length, 8, device=device, requires_grad=True) for length in (9, 6)] + masks
    shapes = (6, 3, 16), (9, 3, 16), (9, 3, module.vdim)
    return [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]


def is_kernel_called(module, *args, **kwargs):
    with record_op_names() as op_names:
        module(*args, **kwargs)
    return "attention_forward" in op_names


def make_swapped_pair(baseline):
    return vgkern.swap(copy.deepcopy(baseline.eval()), verbose=False), baseline


MODULE_CLASSES = [UnprojectedAttention, DummyTokenAttention, AttentionSubclass, TrilinearAttention]
parametrize_module_classes = pytest.mark.parametrize("cls", MODULE_CLASSES)


@pytest.mark.parametrize("cls", MODULE_CLASSES[:3])
def test_swapped_attention_matches_original(kernel_backend, cls):
    device = kernel_backend.device
    fused, baseline = make_swapped_pair(cls().to(device))
    inputs = make_inputs(baseline, device)
    padding, mask = (F.pad(torch.rand(*shape, 8, device=device) < 0.4, (0, 1)) for shape in ([3], [6, 6]))
    kwargs = {"key_padding_mask": padding, "attn_mask": mask}
    assert_all_close(run_forward_backward(fused, inputs, **kwargs), run_forward_backward(baseline, inputs, **kwargs))
    assert is_kernel_called(fused, *inputs, padding, False, mask)


def test_dummy_flag_and_weights_before_dropout():
    fused, baseline = make_swapped_pair(DummyTokenAttention(dropout=0.5))
    inputs = make_inputs(baseline)
    assert is_kernel_called(fused, *inputs, None, True, None, False)
    assert_all_close(
        run_forward_backward(fused, inputs, dummy=False), run_forward_backward(baseline, inputs, dummy=False)
    )
    output, weights = vgkern.swap(fused, need_weights=False, verbose=False).train()(*inputs)
    torch.testing.assert_close(weights, baseline(*inputs)[1])
    assert not torch.allclose(output, baseline(*inputs)[0])


def test_matcher_in_criterion_is_swapped(capsys):
    device, baseline = "cuda" if torch.cuda.is_available() else "cpu", ScipyMatcher()
    criterion = vgkern.swap(nn.ModuleDict({"matcher": ScipyMatcher()}))
    assert capsys.readouterr().out == "vgkern.swap: swapped 1 matcher: matcher\n"
    assert isinstance(criterion.matcher, vgkern.nn.HungarianMatcher)
    outputs = {name: torch.rand(4, 5, 2, device=device) for name in ("pred_spans", "pred_logits")}
    targets = {"span_labels": [{"spans": torch.rand(count, 2, device=device)} for count in (2, 0, 7, 1)]}
    with mock.patch(
        "scipy.optimize.linear_sum_assignment", side_effect=AssertionError("the original forward was called")
    ):
        actual = pickle.loads(pickle.dumps(criterion)).matcher(outputs, targets)
    torch.testing.assert_close(actual, baseline(outputs, targets), check_device=False)
    assert all(indices.device.type == device for pair in actual for indices in pair)
    assert type(vgkern.unswap(criterion).matcher) is ScipyMatcher


def forward_with_reordered_parameters(
    self, query, key, value, attn_mask=None, key_padding_mask=None, need_weights=False
):
    return UnprojectedAttention.forward(self, query, key, value, key_padding_mask, need_weights, attn_mask)


def forward_with_positions(self, query, key, value, pos=0, **options):
    return nn.MultiheadAttention.forward(self, query + pos, key, value, **options)


def test_parameter_order_and_defaults_are_preserved():
    fused, baseline = make_swapped_pair(
        make_subclass(UnprojectedAttention, forward=forward_with_reordered_parameters)()
    )
    inputs = [*make_inputs(baseline), torch.randn(6, 9)]
    assert is_kernel_called(fused, *inputs)
    assert_all_close(run_forward_backward(fused, inputs), run_forward_backward(baseline, inputs))
    assert inspect.signature(fused.forward) == inspect.signature(baseline.forward)


@pytest.mark.parametrize(
    "cls, extra_args, kwargs",
    [
        (UnprojectedAttention, [], {"key_padding_mask": torch.eye(3, 9, dtype=torch.uint8)}),
        (UnprojectedAttention, [], {"attn_mask": torch.ones(2, 1, 9).cumsum(2)}),
        (make_subclass(AttentionSubclass, forward=forward_with_positions), [], {"pos": torch.ones(16)}),
        (make_subclass(AttentionSubclass, forward=forward_with_positions), [torch.ones(16)], {}),
    ],
)
def test_untested_arguments_use_original_forward(cls, extra_args, kwargs):
    fused, baseline = make_swapped_pair(cls())
    inputs = make_inputs(baseline)
    assert is_kernel_called(fused, *inputs)
    assert torch.equal(fused(*inputs, *extra_args, **kwargs)[0], baseline(*inputs, *extra_args, **kwargs)[0])


def test_modified_attribute_uses_original_forward():
    temperature_class = make_subclass(
        UnprojectedAttention,
        temperature=1.0,
        compute_scores=lambda self, *args: UnprojectedAttention.compute_scores(self, *args) / self.temperature,
    )
    fused, baseline = make_swapped_pair(temperature_class())
    inputs = make_inputs(baseline)
    fused.dropout = 0.2
    assert is_kernel_called(fused, *inputs)
    fused.temperature = baseline.temperature = 2.0
    assert torch.equal(fused(*inputs)[0], baseline(*inputs)[0])
    assert type(vgkern.swap(fused, verbose=False)) is temperature_class


def test_second_swap_checks_modified_attribute():
    fused, baseline = make_swapped_pair(DummyTokenAttention())
    inputs = make_inputs(baseline)
    fused.num_dummies = baseline.num_dummies = 0
    assert not is_kernel_called(fused, *inputs)
    assert is_kernel_called(vgkern.swap(fused, verbose=False), *inputs, dummy=True)
    assert_all_close(run_forward_backward(fused, inputs), run_forward_backward(baseline, inputs))


def test_hook_on_called_submodule_runs():
    fused, _ = make_swapped_pair(make_subclass(UnprojectedAttention, project_output=lambda self, x: self.out_proj(x))())
    inputs = make_inputs(fused)
    assert is_kernel_called(fused, *inputs)
    fused.out_proj.register_forward_hook(lambda module, args, output: output * 0)
    assert not fused(*inputs)[0].any()


def make_modified_class(method_name, transform, base_class=UnprojectedAttention, **members):
    """Return a subclass of `base` that applies `transform` to the result of method `method_name`."""
    return make_subclass(
        base_class,
        **{method_name: lambda self, *args: transform(self, getattr(base_class, method_name)(self, *args))},
        **members,
    )


def store_weights(self, weights):
    self.last_weights = weights
    return weights


def keep_top_100(self, scores):
    return scores.masked_fill(scores < scores.topk(min(100, scores.shape[-1])).values[..., -1:], -torch.inf)


def drop_entire_keys(self, weights):
    return weights * UnprojectedAttention.apply_dropout(self, torch.ones_like(weights[:, :, :1]))


def ignore_attn_mask(self, query, key, padding, mask):
    return UnprojectedAttention.compute_weights(self, query, key, padding, None)


def forward_with_doubled_output(self, *args, **kwargs):
    output, weights = nn.MultiheadAttention.forward(self, *args, **kwargs)
    return 2 * output, weights


MODIFIED_CLASSES = {
    "outputs differ from vgkern's with default arguments": make_modified_class(
        "compute_scores", lambda _, scores: scores * 1.001
    ),
    "outputs differ from vgkern's on large scores": make_modified_class(
        "compute_scores", lambda _, scores: scores.clamp(max=50)
    ),
    "forward runs aten.topk": make_modified_class("compute_scores", keep_top_100),
    "gradients differ": make_modified_class("compute_scores", lambda _, scores: scores.detach()),
    "with a padding mask": make_subclass(UnprojectedAttention, mask_padding=lambda _, scores, padding: scores),
    "fully padded": make_subclass(
        UnprojectedAttention, mask_padding=lambda _, scores, padding: scores.masked_fill(padding, -1e9)
    ),
    "with a 2-D bool attn_mask": make_subclass(UnprojectedAttention, compute_weights=ignore_attn_mask),
    "in evaluation": make_subclass(
        UnprojectedAttention, apply_dropout=lambda self, weights: F.dropout(weights, self.dropout)
    ),
    "outputs differ from vgkern's with dropout": make_modified_class(
        "project_output", UnprojectedAttention.apply_dropout
    ),
    "with dropout": make_subclass(UnprojectedAttention, apply_dropout=drop_entire_keys),
    "assigns self.last_weights": make_modified_class("compute_weights", store_weights),
    "reads self.gate": make_modified_class(
        "project_output", lambda self, output: output + self.gate, gate=nn.Parameter(torch.zeros(1))
    ),
    "reads self.log": make_modified_class("compute_weights", lambda self, weights: self.log.append(weights), log=[]),
    "forward runs aten.tril": make_modified_class(
        "compute_scores", lambda self, scores: scores.tril(self.window_size), window_size=500
    ),
    "forward returns float[": make_subclass(
        UnprojectedAttention, forward=lambda *args, **kwargs: UnprojectedAttention.forward(*args, **kwargs)[0]
    ),
    "raises with default arguments: TypeError": make_subclass(UnprojectedAttention, forward=lambda self, x: x),
    "cost matrix": make_modified_class("compute_giou", lambda _, giou: giou.clamp(min=0), base_class=ScipyMatcher),
    "cost matrix differs": make_modified_class(
        "compute_scores", lambda _, probability: probability**1.2, base_class=ScipyMatcher
    ),
    "reads the entry 'pred_iou'": make_subclass(
        ScipyMatcher,
        compute_scores=lambda self, outputs: outputs.get("pred_iou", ScipyMatcher.compute_scores(self, outputs)),
    ),
    "outputs differ": make_subclass(AttentionSubclass, forward=forward_with_doubled_output),
    "with default arguments: maximum error": make_subclass(
        TrilinearAttention, mask_scores=lambda _, scores, mask: scores
    ),
}


@pytest.mark.parametrize("reason", MODIFIED_CLASSES)
def test_nonequivalent_class_is_skipped_with_reason(reason, capsys):
    model = vgkern.swap(nn.ModuleDict({"modified": MODIFIED_CLASSES[reason]()}))
    assert type(model.modified) is MODIFIED_CLASSES[reason]
    summary_line, reason_line = capsys.readouterr().out.splitlines()[:2]
    assert summary_line.startswith("vgkern.swap: skipped 1 ") and summary_line.endswith(": modified")
    assert reason in reason_line
    assert not getattr(model.modified, "log", [])


def test_equivalence_cache_distinguishes_attribute_values():
    temperature_class = make_subclass(
        UnprojectedAttention,
        compute_scores=lambda self, *args: UnprojectedAttention.compute_scores(self, *args) / self.temperature,
    )
    layers = nn.ModuleList([temperature_class(), temperature_class(), temperature_class()])
    for layer, temperature in zip(layers, (1.0, 2.0, 1.0), strict=True):
        layer.temperature = temperature
    assert [type(layer) is temperature_class for layer in vgkern.swap(layers, verbose=False)] == [False, True, False]


def test_report_lists_unmatched_attention_without_containers(capsys):
    block, layer, patched_attention = nn.Linear(2, 2), nn.Module(), nn.MultiheadAttention(16, 2)
    block.n_head, layer.nhead, layer.block, patched_attention.forward = 2, 2, block, print
    vgkern.swap(nn.ModuleDict({"layer": layer, "patched": patched_attention}))
    assert capsys.readouterr().out.splitlines() == [
        "vgkern.swap: skipped 1 attention module: patched",
        "  reason: forward is replaced on the instance; call swap before assigning module.forward",
        "vgkern.swap: skipped 1 attention module: layer.block",
        "  reason: no replacement rule matches class Linear; call vgkern.attention in its forward",
    ]


def test_equivalence_check_has_no_side_effects():
    def consume_random_number(self, scores):
        random.random()
        return scores

    model = nn.ModuleList(
        [
            make_modified_class("compute_scores", consume_random_number)().eval(),
            AttentionSubclass(),
            TrilinearAttention(),
            MODIFIED_CLASSES["with dropout"](),
        ]
    )
    calls = []
    for module in model.modules():
        module.register_forward_pre_hook(lambda *_: calls.append("module"))
    for parameter in model.parameters():
        parameter.register_hook(lambda _: calls.append("parameter"))

    def get_state():
        modes = [(module.training, getattr(module, "p", None)) for module in model.modules()]
        return torch.get_rng_state().tolist(), random.getstate(), modes, [p.tolist() for p in model.parameters()]

    initial_state = get_state()
    vgkern.swap(model, verbose=False)
    assert [hasattr(module, "original_class") for module in model] == [False, True, True, False]
    assert get_state() == initial_state
    assert not calls
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.filterwarnings("ignore:Anomaly Detection")
@pytest.mark.parametrize("placement", [{"device": "meta"}, {"dtype": torch.bfloat16}], ids=str)
def test_equivalence_check_ignores_caller_context(placement):
    model = (
        nn.ModuleList([DummyTokenAttention(), AttentionSubclass(), TrilinearAttention(), ScipyMatcher()])
        .to(**placement)
        .requires_grad_(False)
    )
    with (
        torch.inference_mode(),
        torch.autograd.detect_anomaly(),
        torch.autocast("cpu"),
        torch.device("meta"),
        vgkern.backend("triton"),
    ):
        vgkern.swap(model, verbose=False)
    assert all(hasattr(module, "original_class") for module in model)


@parametrize_module_classes
def test_deepcopy_pickle_state_dict_and_unswap(cls):
    fused, baseline = make_swapped_pair(cls())
    inputs = make_inputs(baseline)
    assert isinstance(fused, cls)
    assert repr(fused) == repr(baseline)
    baseline.load_state_dict(fused.state_dict())
    for module in copy.deepcopy(fused), pickle.loads(pickle.dumps(fused)), fused:
        assert is_kernel_called(module, *inputs)
        assert_all_close(run_forward_backward(module, inputs), run_forward_backward(baseline, inputs))
        assert type(vgkern.unswap(vgkern.swap(module, need_weights=False, verbose=False))) is cls
        assert vars(module).keys() == vars(baseline).keys()
        assert not any(submodule._forward_pre_hooks for submodule in module.modules())


def test_pickle_loads_in_new_process(tmp_path):
    fused, baseline = make_swapped_pair(nn.ModuleList(cls() for cls in MODULE_CLASSES))
    inputs = list(map(make_inputs, baseline))
    torch.save(
        (fused, inputs, [module(*module_inputs) for module, module_inputs in zip(fused, inputs, strict=True)]),
        tmp_path / "all.pt",
    )
    script = """
import sys, torch
torch.load("python_tests/nn/swapped-0.1.0.pt", weights_only=False)  # resolves legacy names before vgkern is imported
torch.set_num_threads(int(sys.argv[2]))  # the rounding of torch's matmul depends on the thread count
for module, inputs, expected in zip(*torch.load(sys.argv[1], weights_only=False), strict=True):
    torch.testing.assert_close(module(*inputs), expected, rtol=0, atol=0)
    assert module.vgkern_equivalence.is_valid_for(module)
"""
    subprocess.run(
        [sys.executable, "-c", script, tmp_path / "all.pt", str(torch.get_num_threads())],
        check=True,
        cwd=Path(__file__).parents[2],
    )


@parametrize_module_classes
def test_fullgraph_compile_contains_kernel(cls):
    fused, baseline = make_swapped_pair(cls())
    inputs, graphs = make_inputs(baseline), []
    torch.compiler.reset()
    compiled_module = torch.compile(fused, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    assert_all_close(run_forward_backward(compiled_module, inputs), run_forward_backward(baseline, inputs))
    assert "attention_forward" in graphs[0].code


def get_first_output(result):
    return result[0] if isinstance(result, tuple) else result


def compute_gradient_penalty_grads(module, inputs):
    (gradient,) = torch.autograd.grad(get_first_output(module(*inputs)).square().sum(), inputs[0], create_graph=True)
    return torch.autograd.grad(gradient.square().sum(), inputs[:2])


def compute_jvp(module, inputs):
    return torch.func.jvp(lambda x: get_first_output(module(x, *inputs[1:])), (inputs[0],), (inputs[0].detach().sin(),))


def run_exported(module, inputs):
    return run_forward_backward(torch.export.export(module, tuple(inputs)).module(), inputs)


@pytest.mark.parametrize("run_feature", [compute_gradient_penalty_grads, compute_jvp, run_exported])
@parametrize_module_classes
def test_double_backward_jvp_and_export_match_original(cls, run_feature):
    fused, baseline = make_swapped_pair(cls())
    inputs = make_inputs(baseline)
    assert_all_close(run_feature(fused, inputs), run_feature(baseline, inputs))


def clamp_endpoints(self, spans):
    return ScipyMatcher.compute_endpoints(self, spans).clamp(0, 1)


def add_iou_if_present(self, outputs):
    return ScipyMatcher.compute_scores(self, outputs) + sum(outputs[key] for key in outputs if key == "pred_iou")


@pytest.mark.parametrize(
    "overrides, reason",
    [
        ({"compute_endpoints": clamp_endpoints}, "cost matrix"),
        ({"compute_endpoints": lambda self, x: ScipyMatcher.compute_endpoints(self, x).clamp(-1, 2)}, "cost matrix"),
        ({"compute_giou": lambda *args: ScipyMatcher.compute_giou(*args) * 1.001}, "cost matrix"),
        ({"compute_scores": lambda *args: ScipyMatcher.compute_scores(*args).clamp(min=1e-3)}, "cost matrix"),
        ({"compute_scores": add_iou_if_present}, "iterates"),
        ({"gain": 1.0, "compute_giou": lambda *args: ScipyMatcher.compute_giou(*args) * args[0].gain}, "self.gain"),
    ],
)
def test_matcher_with_different_costs_is_skipped(overrides, reason, capsys):
    cls = make_subclass(ScipyMatcher, **overrides)
    assert type(vgkern.swap(cls())) is cls
    assert reason in capsys.readouterr().out
