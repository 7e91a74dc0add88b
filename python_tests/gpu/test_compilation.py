import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from vgkern.ops.extension import native

MIN_CHECK_COUNT = 10  # a tool that checks no kernel also exits with 0


def run_with_compiled_kernels(root_directory, *module_and_arguments):
    """Run `python -m ...` without the interpreter, in a subprocess since it replaces Triton's driver."""
    pytest.importorskip("triton")
    process = subprocess.run(
        [sys.executable, "-m", *module_and_arguments],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        cwd=root_directory,
        text=True,
        capture_output=True,
    )
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def count_passed_checks(report):
    passed_count, total_count = map(int, re.search(r"(\d+) of (\d+) checks passed", report).groups())
    assert passed_count == total_count, report
    return passed_count


# The H100, and the architecture with the least shared memory. tools.compile_check covers the others.
@pytest.mark.slow
@pytest.mark.parametrize("architecture", [90, 120])
def test_kernels_compile_within_hardware_limits(architecture, pytestconfig):
    report = run_with_compiled_kernels(pytestconfig.rootpath, "tools.compile_check", f"--architectures={architecture}")
    assert report.count(f"sm_{architecture} ") >= count_passed_checks(report) >= MIN_CHECK_COUNT


@pytest.mark.slow
def test_direct_launch_matches_triton_launch(pytestconfig):
    report = run_with_compiled_kernels(pytestconfig.rootpath, "tools.launch_check")
    launch_count = int(re.search(r"checks passed, (\d+) direct launches", report)[1])
    assert launch_count >= count_passed_checks(report) >= MIN_CHECK_COUNT


def test_launch_and_allocation_counts(pytestconfig, tmp_path):
    run_with_compiled_kernels(pytestconfig.rootpath, "benchmarks", "host", "--rounds=0", f"--out={tmp_path / 'r.json'}")
    counts = {row["mode"]: row["counts"]["vgkern"] for row in json.loads((tmp_path / "r.json").read_text())["rows"]}
    # Forward allocates the output and the softmax statistics, and backward three gradients. Dropout allocates nothing.
    assert counts["attention, forward"] == {"launches": 1, "allocations": 2}
    assert counts["attention, forward + backward"] == {"launches": 2, "allocations": 5}
    assert counts["co_attention, forward + backward"]["launches"] == 2
    assert counts["span_loss, forward + backward"]["launches"] == 2


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_extension_is_built_with_installed_nvcc():
    assert native.CUDA_VERSION in subprocess.check_output(["nvcc", "--version"], text=True)
