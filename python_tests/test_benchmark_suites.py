"""Tests that each benchmark suite runs, and that its providers compute the same results."""

import json

import pytest
import torch

from benchmarks import models
from benchmarks.__main__ import main as run_benchmarks
from benchmarks.case import VGKERN, BenchmarkConfig
from python_tests.utils.profiling import record_op_names

SKIPPABLE_BASELINES = ("SDPA flash", "SDPA efficient", "SDPA cudnn", "flash-attn")  # they support only some inputs
SMALL_SHAPES = {
    "attention": "2x2x9x40x16",
    "local_attention": "2x2x70x5x16",
    "co_attention": "2x2x9x5x16",
    "co_attention_module": "2x2x9x5x16",
    "proposal_attention": "2x2x3x20x16",
    "proposal_module": "2x2x3x20x16",
    "attention_loss": "2x2x3x20",
    "span_loss": "10",
    "span_overlaps": "5x3",
    "assign": "3x5x4",
    "set_loss": "2x6x4x5",
    "nms": "300x3",
    "multihead": "2x2x9x16",
    "swap": "2x2x9x16",
    "dropout_norm": "9x16x40",
    "context_query": "2x9x5x16",
    "models": "2x8",
    "loading": "150x1",
}


@pytest.mark.parametrize("suite", SMALL_SHAPES)
def test_suite_providers_match_reference(suite, tmp_path):
    path = tmp_path / "results.json"
    assert run_benchmarks([suite, "--shape", SMALL_SHAPES[suite], "--rounds=0", "--no-compile", f"--out={path}"]) == 0
    rows = json.loads(path.read_text())["rows"]
    assert rows
    for name, reason in (entry for row in rows for entry in row["skipped"].items()):
        assert name.startswith(SKIPPABLE_BASELINES) and "differs" not in reason, f"{name}: {reason}"


def test_torch_ops_provider_runs_no_kernel():
    config = BenchmarkConfig(torch.device("cpu"), torch.float32, compile_baselines=False)
    case = models.make_case(config, "prvg", "tiny", (2, 8), training=False)
    inputs = case.make_inputs()
    for provider in VGKERN, models.ON_TORCH_OPS, VGKERN:
        with record_op_names() as op_names:
            case.providers[provider](*inputs)
        assert bool(op_names) == (provider == VGKERN)
