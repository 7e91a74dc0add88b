"""Compile the benchmarks' C files for this machine."""

import contextlib
import platform
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def build_shared_library(source_name: str, *flags: str) -> Iterator[str]:
    """Compile benchmarks/<source_name>, and yield the library's temporary path. A loaded library stays usable."""
    architecture_flag = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
    source_path = Path(__file__).with_name(source_name)
    with tempfile.TemporaryDirectory() as directory:
        library_path = f"{directory}/{source_name}.so"
        subprocess.run(
            ["cc", architecture_flag, "-shared", "-fPIC", source_path, "-o", library_path, *flags], check=True
        )
        yield library_path
