"""Runs the op tests again on a sanitized build, in which the CUDA kernels run on CPU fibers."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from vgkern.ops.extension import native

TEST_DIRECTORY = Path(__file__).parent
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("g++"), reason="needs GCC's sanitizers")]


def run_command(*command, **options):
    process = subprocess.run(command, text=True, capture_output=True, **options)
    assert process.returncode == 0, process.stdout[-6000:] + process.stderr[-6000:]
    return process.stdout.strip()


def test_ops_pass_under_address_sanitizer(tmp_path):
    instruction_set = next(name for name in native.get_instruction_sets() if name != "amx")
    build_environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    run_command(
        *("cmake", "-GNinja", f"-S{TEST_DIRECTORY / 'emulator'}", f"-B{tmp_path}", "-DCMAKE_CXX_COMPILER=g++"),
        f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={tmp_path}",
        f"-DTESTED_INSTRUCTION_SET={instruction_set}",
        f"-DPython_EXECUTABLE={sys.executable}",
        f"-Dpybind11_DIR={run_command(sys.executable, '-m', 'pybind11', '--cmakedir')}",
        env=build_environment,
    )
    run_command("cmake", "--build", tmp_path, env=build_environment)
    environment = os.environ | {
        "VGKERN_SANITIZED_EXTENSION": str(next(tmp_path.glob("_C.*"))),
        "LD_PRELOAD": " ".join(
            run_command("g++", f"-print-file-name={name}") for name in ("libasan.so", "libstdc++.so")
        ),
        "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0",
        "CUDA_VISIBLE_DEVICES": "",
    }
    arguments = (
        "-v",
        "--capture=sys",
        "-k",
        f"emulated or cpu-{instruction_set} or cpu-portable or thread_count",
        TEST_DIRECTORY.parent / "ops",
    )
    report = run_command(sys.executable, "-m", "pytest", "-p", "no:cacheprovider", *arguments, env=environment)
    assert "[emulated-down] PASSED" in report
