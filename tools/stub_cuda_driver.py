"""A stub CUDA driver that runs no kernels, under Triton's real compiler and launcher and vgkern's direct launch.

It replaces the driver for the whole process, so it must be created before the real driver is loaded.
"""

import contextlib
import ctypes
import os
import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import triton
from triton.backends.nvidia.driver import CudaDriver


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.c_void_p),
        ("attribute_count", ctypes.c_uint),
    )


_Observer = ctypes.CFUNCTYPE(None, ctypes.POINTER(_LaunchConfig), ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p))


class ReceivedLaunch(NamedTuple):
    """The arguments of one cuLaunchKernelEx call."""

    function: int
    grid: list[int]
    block: list[int]
    shared_bytes: int
    stream: int | None
    attribute_count: int
    parameters: list[bytes]


class StubCudaDriver:
    def __init__(self) -> None:
        self.stream = 0
        self._directory = tempfile.TemporaryDirectory()
        path, source = Path(self._directory.name, "libcuda.so.1"), Path(__file__).with_suffix(".c")
        subprocess.run(["cc", "-shared", "-fPIC", f"-Wl,-soname,{path.name}", source, "-o", path], check=True)
        self._library = ctypes.CDLL(str(path))  # any later dlopen of libcuda.so.1 returns this library
        os.environ["TRITON_LIBCUDA_PATH"] = self._directory.name
        self.context = ctypes.c_void_p.in_dll(self._library, "current_context")

        driver = CudaDriver()
        driver.get_current_device = lambda: 0
        driver.get_current_stream = lambda device: self.stream
        driver.get_device_capability = lambda device: (9, 0)
        triton.runtime.driver.set_active(driver)
        self._parameter_sizes: dict[int, list[int]] = {}
        triton.knobs.runtime.kernel_load_end_hook.add(self._record_parameter_sizes)

    @property
    def launch_count(self) -> int:
        return ctypes.c_long.in_dll(self._library, "launch_count").value

    @contextlib.contextmanager
    def record_launches(self) -> Iterator[list[ReceivedLaunch]]:
        launches = []

        def record_launch(config: Any, function: int, parameters: Any) -> None:
            sizes, launch_config = self._parameter_sizes[function], config.contents
            launches.append(
                ReceivedLaunch(
                    function=function,
                    grid=list(launch_config.grid),
                    block=list(launch_config.block),
                    shared_bytes=launch_config.shared_bytes,
                    stream=launch_config.stream,
                    attribute_count=launch_config.attribute_count,
                    parameters=[ctypes.string_at(parameters[index], size) for index, size in enumerate(sizes)],
                )
            )

        observer, hook = _Observer(record_launch), ctypes.c_void_p.in_dll(self._library, "launch_observer")
        hook.value = ctypes.cast(observer, ctypes.c_void_p).value
        try:
            yield launches
        finally:
            hook.value = None

    def _record_parameter_sizes(
        self, module: int, function: int, name: str, artifact_paths: dict[str, str], *_: Any
    ) -> None:
        """Read the parameter sizes from the kernel's PTX."""
        (ptx,) = (Path(path).read_text() for path in artifact_paths.values() if path.endswith(".ptx"))
        declarations = ptx.partition(f".entry {name}(")[2].partition(")")[0]
        self._parameter_sizes[function] = [
            int(bit_count) // 8 for bit_count in re.findall(r"\.param \.\D(\d+)", declarations)
        ]
