"""csrc/cuda/device_guard.h, compiled against the emulated CUDA runtime."""

import shutil
import subprocess
from pathlib import Path

import pytest

EMULATOR_DIRECTORY = Path(__file__).parent / "emulator"
CSRC_DIRECTORY = Path(__file__).parents[2] / "csrc"


@pytest.mark.skipif(not shutil.which("g++"), reason="requires g++")
def test_guard_restores_context_without_creating_one(tmp_path):
    source, executable = EMULATOR_DIRECTORY / "check_device_guard.cpp", tmp_path / "check_device_guard"
    include_flags = f"-I{EMULATOR_DIRECTORY}", f"-I{CSRC_DIRECTORY}"
    subprocess.run(["g++", "-std=c++17", *include_flags, source, "-o", executable], check=True)
    for initial_device, expected_devices in (-1, [1]), (0, [0, 1]), (1, [1]):
        output = subprocess.check_output([executable, str(initial_device)], text=True)
        inside_guard, after_guard, *devices_with_context = map(int, output.split())
        assert (inside_guard, after_guard, devices_with_context) == (1, initial_device, expected_devices)
