"""Tests of benchmarks.published, with a small model in place of a cloned repository."""

import json
import subprocess

import pytest
import torch
from torch import nn

from benchmarks.published import providers, repositories
from benchmarks.published.__main__ import main
from benchmarks.published.measure import compute_gradient
from benchmarks.published.repositories import Repository
from benchmarks.published.workload import Workload
from python_tests.utils.profiling import record_op_names


class IdentityAttention(nn.Identity):
    """Counts as an attention module by its name, and swap does not replace it."""


class TinyModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.identity = nn.TransformerEncoderLayer(16, 2), IdentityAttention()

    def forward(self, tokens):
        return self.identity(self.layer(tokens))


def build_workload(device, apply_patch=None):
    tokens, grad_output = torch.randn(2, 5, 3, 16, device=device)

    def compute_loss(modules):
        output = modules.model(tokens) * grad_output
        output[output > 9] = 0  # runs as masked_fill, which does not synchronize
        return output[output > 0].sum() / output.detach().cpu().abs().max().item()

    model = TinyModel()
    return Workload(nn.ModuleDict({"model": model}), "tiny", compute_loss, apply_patch)


@pytest.fixture
def run_benchmark(tmp_path, monkeypatch):
    """Return a function that runs the command on one repository, and returns its exit code and its row."""
    (tmp_path / "tiny").mkdir()

    def run_command(*options, build_workload=build_workload):
        monkeypatch.setitem(repositories.REPOSITORIES, "Tiny", Repository("owner/tiny", "0", build_workload))
        exit_code = main([str(tmp_path), "--rounds=1", f"--out={tmp_path / 'results.json'}", *options])
        return exit_code, read_row(tmp_path)

    return run_command


def read_row(directory):
    (row,) = json.loads((directory / "results.json").read_text())["rows"]
    return row


def replace_provider(monkeypatch, key, prepare_modules):
    provider = providers.PROVIDERS[key]._replace(prepare_modules=prepare_modules, prepare_gradient_check=None)
    monkeypatch.setitem(providers.PROVIDERS, key, provider)


def test_default_providers_are_counted_and_timed(run_benchmark):
    exit_code, row = run_benchmark("--device=cpu")
    assert exit_code == 0
    # The syncs are boolean indexing in forward and in backward, .cpu() and .item().
    assert row["op_counts"] == {
        "vgkern": {"syncs": 4, "attention_calls": 2, "fused_attention_calls": 1},
        "as published": {"syncs": 4, "attention_calls": 2, "fused_attention_calls": 0},
    }
    assert row["seconds"].keys() == row["op_counts"].keys()
    assert "commit" not in row


@pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a GPU")
def test_cuda_launches_and_syncs_are_counted(run_benchmark):
    exit_code, row = run_benchmark("--device=cuda")
    assert exit_code == 0
    published_counts, swapped_counts = row["cuda_counts"]["as published"], row["cuda_counts"]["vgkern"]
    assert published_counts["launches"] > 0
    assert published_counts["syncs"] == swapped_counts["syncs"] >= 2


def test_commit_of_clone_is_recorded(run_benchmark, tmp_path):
    git = ["git", "-C", tmp_path / "tiny", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    subprocess.run([*git, "init", "-q"], check=True)
    subprocess.run([*git, "commit", "-q", "--allow-empty", "--no-gpg-sign", "-m", "Initial commit"], check=True)
    _, row = run_benchmark("--provider=published", "--rounds=0")
    assert subprocess.check_output([*git, "rev-parse", "HEAD"], text=True)[:7] == row["commit"]


def test_provider_with_wrong_gradient_is_skipped(run_benchmark):
    def apply_patch(model):
        model.layer.linear1.weight.data *= 2

    exit_code, row = run_benchmark(build_workload=lambda device: build_workload(device, apply_patch))
    assert exit_code == 1
    assert "relative error" in row["skipped"]["vgkern"]
    assert row["seconds"].keys() == {"as published"}


def test_backend_gradient_check_runs_fused_attention():
    workload = build_workload(torch.device("cpu"))
    expected = compute_gradient(workload, providers.prepare_published, torch.device("cpu"))
    with record_op_names() as op_names:
        actual = compute_gradient(workload, providers.prepare_rewritten, torch.device("cpu"))
    assert "attention_forward" in op_names
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_compiled_cuda_call_stays_on_cpu(tmp_path):
    with repositories.activate_clone(tmp_path, torch.device("cpu")):
        add_zeros = torch.compile(lambda x: x + torch.zeros(3).cuda(), backend="aot_eager", fullgraph=True)
        assert add_zeros(torch.ones(3, requires_grad=True)).is_cpu


def test_failed_provider_does_not_stop_later_providers(run_benchmark, monkeypatch):
    replace_provider(monkeypatch, "backend", lambda *_: 1 / 0)
    replace_provider(monkeypatch, "compile", providers.prepare_published)
    _, row = run_benchmark("--provider=published", "--compile")
    assert row["skipped"] == {"vgkern backend": "division by zero"}
    assert row["seconds"].keys() == {"as published", "torch.compile"}


def test_timings_are_saved_before_compilation(run_benchmark, monkeypatch, tmp_path):
    def interrupt_compilation(*_):
        raise KeyboardInterrupt

    replace_provider(monkeypatch, "compile", interrupt_compilation)
    with pytest.raises(KeyboardInterrupt):
        run_benchmark("--provider=published", "--provider=compile")
    assert read_row(tmp_path)["seconds"].keys() == {"as published"}


def test_build_error_is_recorded(run_benchmark):
    exit_code, row = run_benchmark(build_workload=lambda _: 1 / 0)
    assert exit_code == 1
    assert "ZeroDivisionError" in row["failure"]


@pytest.mark.parametrize("options", [[], ["--model=Moment-DETR"]])
def test_missing_clone_error_names_repository(options, tmp_path, capsys):
    with pytest.raises(SystemExit):
        main([str(tmp_path), *options])
    assert "no clone of jayleicn/moment_detr" in capsys.readouterr().err
