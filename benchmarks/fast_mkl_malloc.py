"""Override two defaults that slow torch on a CPU. Both slow the baselines more than vgkern, and vary by machine.

torch computes float32 matmuls with Intel's MKL, which selects slower code on other vendors' processors. glibc returns
each large freed tensor to the operating system, so the next allocation incurs a page fault for every 4 KiB.
"""

import ctypes
import os
import subprocess
import sys
from collections.abc import Sequence

from benchmarks.c_helpers import build_shared_library

SETUP_LABEL = "MKL and malloc overrides"
MALLOC_VARIABLES = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}


def is_enabled() -> bool:
    return hasattr(ctypes.CDLL(None), "mkl_serv_intel_cpu_true") and MALLOC_VARIABLES.items() <= os.environ.items()


def run_module(module: str, arguments: Sequence[str]) -> int:
    """Run `python -m module` with both overrides, which take effect only at process start. Return its exit code."""
    if sys.platform != "linux":
        raise SystemExit(f"--tuned requires Linux, got sys.platform={sys.platform!r}")
    ld_preload = os.environ.get("LD_PRELOAD", "")
    if "fast_mkl.c.so" in ld_preload:  # this is the child process, and another child would fail in the same way
        raise SystemExit(f"--tuned could not preload LD_PRELOAD={ld_preload!r}; set TMPDIR to a path without spaces")
    with build_shared_library("fast_mkl.c") as path:
        environment = os.environ | MALLOC_VARIABLES | {"LD_PRELOAD": f"{path} {ld_preload}"}
        return subprocess.run([sys.executable, "-m", module, *arguments], env=environment).returncode
