"""Tests of the options and the output of `python -m benchmarks`."""

import contextlib
import json
import sys

import pytest

import vgkern
from benchmarks import fast_mkl_malloc, quick
from benchmarks.__main__ import main as run_benchmarks
from benchmarks.__main__ import parse_arguments
from benchmarks.case import VGKERN

SMALL_CASE = ["span_loss", "--shape=10", "--rounds=0", "--no-compile"]
requires_ld_preload = pytest.mark.skipif(sys.platform != "linux", reason="requires LD_PRELOAD")


def test_results_are_timed_saved_and_plotted(tmp_path):
    output_flags = f"--out={tmp_path / 'results.json'}", f"--plot={tmp_path / 'results.png'}"
    assert run_benchmarks(["span_loss", "--shape=1000", "--rounds=1", "--no-compile", *output_flags]) == 0
    (row,) = json.loads((tmp_path / "results.json").read_text())["rows"]
    assert row["seconds"].keys() == row["peak_bytes"].keys() == {"vgkern", "eager, naive", "eager, fewest ops"}
    assert row["peak_bytes"]["vgkern"] >= 8000
    assert (tmp_path / "results.png").stat().st_size


def test_failed_case_is_reported(monkeypatch, capsys):
    monkeypatch.setattr(vgkern, "span_loss", lambda *_: 1 / 0)
    assert run_benchmarks(SMALL_CASE) == 1
    assert "FAILED: ZeroDivisionError" in capsys.readouterr().out


def test_glue_is_alias_of_dropout_norm():
    assert parse_arguments(["glue"]).suites == ["dropout_norm"]


def test_quick_set_loss_runs_without_scipy(monkeypatch, capsys):
    for name in "scipy", "scipy.optimize":
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.setattr(quick, "TITLES", {key: title for key, title in quick.TITLES.items() if key.suite == "set_loss"})
    assert run_benchmarks(["--quick", "--rounds=0"]) == 0
    assert "results checked" in capsys.readouterr().out


def test_quick_table_lists_every_case(monkeypatch, capsys):
    """Generate the cases without running them, and without the host suite's stub CUDA driver."""
    timings = {name: dict.fromkeys(["median", "min", "max"], time) for name, time in ((VGKERN, 1), ("baseline", 2))}

    def make_row(case, *_):
        return {"label": case.label, "mode": case.mode, "skipped": {}, "seconds": timings, "graph_seconds": timings}

    monkeypatch.setattr("benchmarks.__main__.measure_case", make_row)
    monkeypatch.setattr("benchmarks.host.measure_case", make_row)
    monkeypatch.setattr("benchmarks.host.use_stub_gpu", contextlib.nullcontext)
    assert run_benchmarks(["--quick", "--rounds=0"]) == 0
    lines = capsys.readouterr().out.splitlines()
    for title in quick.TITLES.values():
        assert [line.count("2.00x") for line in lines if line.startswith(title)] == [2]


@requires_ld_preload
@pytest.mark.parametrize("options, expected", [([], None), (["--tuned"], fast_mkl_malloc.SETUP_LABEL)])
def test_results_record_mkl_and_malloc_overrides(options, expected, tmp_path):
    assert run_benchmarks([*SMALL_CASE, "--device=cpu", f"--out={tmp_path / 'results.json'}", *options]) == 0
    assert json.loads((tmp_path / "results.json").read_text()).get("setup") == expected


@requires_ld_preload
def test_failed_preload_exits_without_restart(monkeypatch):
    monkeypatch.setenv("LD_PRELOAD", "/path with spaces/fast_mkl.c.so")
    with pytest.raises(SystemExit, match="could not preload"):
        run_benchmarks([*SMALL_CASE, "--tuned"])
