import copy
import functools
import sys

import pytest
import torch

import vgkern
from examples import detr_vg
from python_tests.utils.profiling import record_op_names


@pytest.mark.parametrize("model", ["detr", "language"])
def test_swap_preserves_loss_and_gradients(model, monkeypatch):
    """Repeat each step on a swapped copy of the model, since two separate runs would diverge through rounding."""
    original_step, gradient_errors = detr_vg.compute_step_loss, []

    def compare_step(baseline, batch, set_loss):
        replace_relu_with_gelu(baseline)
        loss = original_step(baseline, batch, set_loss)
        swapped_model = vgkern.swap(copy.deepcopy(baseline), verbose=False)
        fused_loss = original_step(swapped_model, batch, detr_vg.compute_fused_set_loss)
        torch.testing.assert_close(fused_loss, loss, rtol=1e-5, atol=0)
        gradient_errors.append(
            compute_relative_error(compute_gradients(fused_loss, swapped_model), compute_gradients(loss, baseline))
        )
        return loss

    monkeypatch.setattr(detr_vg, "compute_step_loss", compare_step)
    losses = detr_vg.main(["--model", model, "--dropout", "0", "--device", "cpu", "--steps", "20"])
    assert losses[-1] < losses[0]
    assert len(gradient_errors) == 20
    assert max(gradient_errors) < 1e-5


def replace_relu_with_gelu(model):
    """Remove the ReLUs: in float32, an input near zero can round to either sign, which changes the gradient."""
    model.span_head[1] = torch.nn.GELU()
    for layer in *model.transformer.encoder.layers, *model.transformer.decoder.layers:
        layer.activation = torch.nn.functional.gelu


def compute_gradients(loss, model):
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return torch.cat([grad.flatten() for grad in torch.autograd.grad(loss, parameters, retain_graph=True)])


def compute_relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


@pytest.mark.slow
def test_fused_step_compiles_to_one_graph_without_scipy(monkeypatch):
    from torch._dynamo.testing import CompileCounterWithBackend

    arguments = ["--vgkern", "--dropout", "0", "--steps", "3"]
    counter = CompileCounterWithBackend("aot_eager")
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=counter))
    monkeypatch.setitem(sys.modules, "scipy.optimize", None)
    assert detr_vg.main([*arguments, "--compile"]) == pytest.approx(detr_vg.main(arguments), rel=1e-4)
    (graph,) = counter.graphs
    assert "vgkern.set_loss_forward" in graph.code


@pytest.mark.parametrize("model", ["detr", "language"])
def test_checkpoints_load_with_and_without_swap(model, tmp_path, capsys):
    common_flags = ["--model", model, "--dropout", "0", "--device", "cpu"]
    detr_vg.main([*common_flags, "--steps", "3", "--save", str(tmp_path / "baseline.pt")])
    baseline_scores = capsys.readouterr().out.splitlines()[-1]
    detr_vg.main([*common_flags, "--steps", "3", "--save", str(tmp_path / "swapped.pt"), "--vgkern"])
    swapped_scores = capsys.readouterr().out.splitlines()[-1]

    with record_op_names() as op_names:
        detr_vg.main([*common_flags, "--steps", "0", "--load", str(tmp_path / "baseline.pt"), "--vgkern"])
    assert "attention_forward" in op_names
    assert capsys.readouterr().out.splitlines()[-1] == baseline_scores
    detr_vg.main([*common_flags, "--steps", "0", "--load", str(tmp_path / "swapped.pt")])
    assert capsys.readouterr().out.splitlines()[-1] == swapped_scores


def test_lstm_weights_from_earlier_release_load(tmp_path):
    common_flags = ["--steps", "0", "--device", "cpu", "--save", str(tmp_path / "saved.pt")]
    detr_vg.main(common_flags)
    state = torch.load(tmp_path / "saved.pt")
    layer = torch.nn.LSTM(state["lstm.weight_ih"].shape[1], 64)
    other_weights = {name: weights for name, weights in state.items() if not name.startswith("lstm.")}
    torch.save(other_weights | layer.state_dict(prefix="lstm."), tmp_path / "old.pt")
    detr_vg.main([*common_flags, "--load", str(tmp_path / "old.pt")])
    assert torch.equal(torch.load(tmp_path / "saved.pt")["lstm.weight_hh"], layer.weight_hh_l0)


def test_beam_search_prioritizes_order_over_confidence():
    spans = torch.tensor([[0.7, 0.9], [0.1, 0.3], [0.4, 0.6], [0.0, 0.1]]).expand(2, 4, 2)
    logits = torch.tensor([[3.0, 2.0, 1.0, -9.0], [-9.0, 0.0, 3.0, 1.0]])
    torch.testing.assert_close(detr_vg.run_ordered_beam_search(spans, logits), spans[0, [1, 2]])
