"""Tests of the step runner of tools.gpu_check."""

import json
import sys

import pytest

from benchmarks.published.__main__ import parse_arguments
from benchmarks.published.providers import PROVIDERS
from tools.gpu_check import Runner, Step, make_published_steps


@pytest.fixture
def runner(tmp_path):
    (tmp_path / "registry").mkdir()
    return Runner(tmp_path, tmp_path / "registry", timeout=300)


def make_step(name, script, **options):
    return Step(name, [sys.executable, "-c", script], **options)


def read_outcomes(directory):
    summary = json.loads((directory / "summary.json").read_text())
    return {name: step["outcome"].split(":")[0] for name, step in summary.items()}


def test_failed_step_does_not_stop_later_steps(runner, tmp_path):
    missing_step = Step("missing", [str(tmp_path / "missing")])
    runner.run_steps([missing_step, make_step("fails", "exit(1)"), make_step("passes", "print('output')")])
    runner.deadline = 0
    runner.run_steps([Step("hangs", ["sleep", "999"])])
    expected = {"missing": "failed to start", "fails": "failed", "passes": "passed", "hangs": "timed out"}
    assert read_outcomes(tmp_path) == expected
    assert (tmp_path / "logs" / "passes.log").read_text().endswith("output\n")


def test_rows_of_several_steps_are_merged(runner, tmp_path):
    script = "import json, sys; json.dump({{'rows': [{{'mode': '{}'}}]}}, open(sys.argv[1][len('--out='):], 'w'))"
    runner.run_steps([make_step(mode, script.format(mode), results_file="papers.json") for mode in "ba"])
    assert json.loads((tmp_path / "results" / "papers.json").read_text()) == {"rows": [{"mode": "a"}, {"mode": "b"}]}


def test_timed_out_step_keeps_its_rows(runner, tmp_path):
    rows_path = tmp_path / "logs" / "hangs.json"
    rows_path.parent.mkdir()
    rows_path.write_text('{"rows": [{"mode": "a"}]}')
    runner.deadline = 0
    runner.run_steps([make_step("hangs", "import time; time.sleep(999)", results_file="published.json")])
    assert read_outcomes(tmp_path) == {"hangs": "timed out"}
    assert json.loads((tmp_path / "results" / "published.json").read_text()) == {"rows": [{"mode": "a"}]}


def test_published_steps_select_one_model_each(tmp_path):
    for name in "moment_detr", "QD-DETR":
        (tmp_path / name).mkdir()
    steps = make_published_steps(tmp_path, ["--compile"], "published.json")
    arguments = [parse_arguments(step.command[3:]) for step in steps]
    assert [list(step_arguments.clones) for step_arguments in arguments] == [["Moment-DETR"], ["QD-DETR"]]
    assert arguments[0].providers == list(PROVIDERS.values())
    assert make_published_steps(None, [], "published.json") == []


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_timing_step_suspends_other_steps_until_it_exits(runner, tmp_path):
    waiting_script = f"""
import os, pathlib, time
pathlib.Path(r'{tmp_path}', f'{{os.getpid()}}.pid').touch()
while not os.path.exists(r'{tmp_path}/suspended'):
    time.sleep(0.01)
"""
    crashing_script = f"""
import os, pathlib, time
from tools.exclusive import suspend_other_steps
while not (paths := list(pathlib.Path(r'{tmp_path}').glob('*.pid'))):
    time.sleep(0.01)
with suspend_other_steps():
    while 'stopped' not in pathlib.Path('/proc', paths[0].stem, 'status').read_text():
        time.sleep(0.01)
    pathlib.Path(r'{tmp_path}/suspended').touch()
    os._exit(1)
"""
    runner.run_steps([make_step("waiting", waiting_script), make_step("crashing", crashing_script)], worker_count=2)
    assert read_outcomes(tmp_path) == {"waiting": "passed", "crashing": "failed"}
