"""Tests of benchmarks.tables, on synthetic results files with the names that tools.gpu_check gives them."""

import json

import pytest

from benchmarks.tables import TABLES, results
from benchmarks.tables.markdown import NO_RESULTS, format_duration

GPU_TABLES = [name for name in TABLES if name.startswith("gpu ")]


def make_timings(**milliseconds):
    return {name: dict.fromkeys(["median", "min", "max"], value / 1e3) for name, value in milliseconds.items()}


@pytest.fixture
def write_gpu_results(tmp_path, monkeypatch):
    monkeypatch.setattr(results, "RESULTS_DIRECTORY", tmp_path)
    (tmp_path / "gpu").mkdir()

    def write_file(name, *rows):
        rows = [{"label": "shape", "skipped": {}} | row for row in rows]
        document = {"device": "GPU", "host": "CPU, 16 threads", "dtype": "float32", "rows": rows}
        (tmp_path / "gpu" / name).write_text(json.dumps(document))

    return write_file


def render_table_rows(table_name):
    return TABLES[table_name]().splitlines()[2:]


@pytest.mark.parametrize("table_name", GPU_TABLES)
def test_failed_cases_produce_no_table(table_name, write_gpu_results):
    for name in "papers-float32.json", "models-float32.json", "published.json":
        write_gpu_results(name, {"suite": "attention", "mode": "forward", "failure": "error"})
    assert TABLES[table_name]() == NO_RESULTS


def test_gpu_case_names_fastest_baseline_with_requested_dropout_rate(write_gpu_results):
    row = {
        "suite": "attention",
        "mode": "forward + backward, dropout 0.1",
        "seconds": make_timings(vgkern=2, cudnn=1, math=8, flash=4),
        "graph_seconds": make_timings(vgkern=1, cudnn=0.5, math=3, flash=5),
        "dropout_rates": {"vgkern": 0.1, "cudnn": 0.125},
        "non_baselines": ["cudnn"],
    }
    write_gpu_results("papers-float32.json", row)
    assert render_table_rows("gpu cases")[0].endswith(
        "| shape | 2 ms | 4 ms (flash) | 2.0x | 1 ms | 3 ms (math) | 3.0x |"
    )
    assert render_table_rows("gpu dropout rates") == ["| vgkern | 0.100 |", "| cudnn | 0.125 |"]
    assert render_table_rows("gpu headline") == ["| `attention`, training with dropout | 2.0x | 3.0x |"]
    assert {TABLES[name]() for name in ("headline", "papers", "slower")} == {NO_RESULTS}


def test_eager_and_compiled_model_steps_are_separate_rows(write_gpu_results):
    row = {"suite": "models", "mode": "vigt training", "peak_bytes": {"vgkern": 1, "torch": 2}}
    write_gpu_results("models-eager-float32.json", row | {"seconds": make_timings(vgkern=2, torch=4)})
    write_gpu_results("models-float32.json", row | {"seconds": make_timings(vgkern=1, torch=4)})
    assert render_table_rows("gpu steps") == [
        "| GPU, float32 | vigt training, uncompiled; shape | 2 ms | 4 ms (torch) | 2.0x |  | 0.50 |",
        "| GPU, float32 | vigt training; shape | 1 ms | 4 ms (torch) | 4.0x |  | 0.50 |",
    ]
    assert render_table_rows("gpu headline") == [
        "| ViGT's training step, uncompiled | 2.0x |",
        "| ViGT's training step | 4.0x |",
    ]


def test_published_table_uses_run_with_most_providers(write_gpu_results):
    eager_row = {
        "label": "QD-DETR",
        "seconds": make_timings(**{"as published": 9, "vgkern": 3}),
        "cuda_counts": {"vgkern": {"launches": 3, "kernels": 2, "syncs": 1}},
    }
    compiled_row = {
        "label": "QD-DETR",
        "seconds": make_timings(**{"as published": 8, "vgkern": 4, "vgkern backend": 2}),
        "skipped": {"torch.compile": "error"},
    }
    write_gpu_results("published-eager.json", eager_row)
    write_gpu_results("published.json", compiled_row)
    assert render_table_rows("gpu published models") == [
        "| GPU, float32 | QD-DETR | 8 ms | 4 ms (2.0x) | failed | 2 ms (4.0x) |"
    ]
    assert render_table_rows("gpu published counts") == ["| QD-DETR |  | 3 / 2 / 1 |  |  |"]


@pytest.mark.parametrize("seconds, expected", [(999.7e-6, "1 ms"), (12.34e-6, "12.3 µs"), (6.97, "6.97 s")])
def test_duration_has_three_significant_digits(seconds, expected):
    assert format_duration(seconds) == expected
