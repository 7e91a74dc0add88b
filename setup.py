"""Builds vgkern._C by driving CMakeLists.txt with ninja. Package metadata is in pyproject.toml."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class CMakeBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        build_dir = Path(self.build_temp).resolve()
        configure = [
            "cmake",
            "--fresh",  # CMakeCache.txt would retain the paths of pip's previous, deleted build environment
            "-GNinja",
            f"-S{Path(__file__).resolve().parent}",
            f"-B{build_dir}",
            "-DCMAKE_BUILD_TYPE=Release",
            f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={Path(self.get_ext_fullpath(ext.name)).resolve().parent}",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
            *shlex.split(os.environ.get("CMAKE_ARGS", "")),
        ]
        subprocess.run(configure, check=True)
        subprocess.run(["cmake", "--build", build_dir], check=True)


setup(ext_modules=[Extension("vgkern._C", sources=[])], cmdclass={"build_ext": CMakeBuild})
