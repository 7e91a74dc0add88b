"""Measure this machine's peak arithmetic rate and memory bandwidth. Each is the best of several rounds."""

import ctypes
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch

from benchmarks.c_helpers import build_shared_library
from benchmarks.case import BenchmarkConfig, Case
from tools.exclusive import suspend_other_steps
from vgkern.ops.extension import native
from vgkern.timing import BenchmarkFn, run_benchmark

UNCACHED_BYTES = 2**29  # larger than any cache
LOOP_ITERATIONS = 1_000_000  # of the multiply-add loop: a few milliseconds, so that some rounds run without a stall


def compute_roofline_seconds(case: Case, config: BenchmarkConfig) -> float:
    """Return the time of `case` at the peak arithmetic rate or at the peak bandwidth, whichever is longer."""
    bandwidth = measure_bandwidth(config.device)
    if config.device.type == "cpu" and 0 < case.bytes < UNCACHED_BYTES:
        # A small case runs from the caches. Backward rereads tensors, so the working set may be half of case.bytes.
        working_set_bytes = max(2 ** (int(case.bytes).bit_length() - 2), 2**20)
        bandwidth = max(bandwidth, measure_bandwidth(config.device, working_set_bytes))
    return max(case.flops / measure_peak_flops(config.device, config.dtype), case.bytes / bandwidth)


@functools.cache
def measure_peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """Return the peak number of floating-point operations per second."""
    if device.type != "cpu":
        return _measure_matmul_flops(device, dtype, size=8192)
    if dtype == torch.float32 or "amx" not in native.get_instruction_sets():
        return _measure_multiply_add_flops(dtype)
    # torch's matmul uses AMX where available, which is faster than any vector instruction.
    return max(_measure_multiply_add_flops(dtype), _measure_matmul_flops(device, dtype, size=1024))


@functools.cache
def measure_bandwidth(device: torch.device, byte_count: int = UNCACHED_BYTES) -> float:
    """Return the bytes per second of a copy or of a read, whichever is higher, over `byte_count` bytes in total."""
    buffer = torch.ones(byte_count // 4, device=device)
    source, destination = buffer.chunk(2)
    return byte_count / _measure_min_seconds(device, copy=lambda: destination.copy_(source), read=buffer.sum)


def _measure_matmul_flops(device: torch.device, dtype: torch.dtype, size: int) -> float:
    matrix = torch.randn(size, size, device=device, dtype=dtype)
    return 2 * size**3 / _measure_min_seconds(device, matmul=lambda: matrix @ matrix)


def _measure_multiply_add_flops(dtype: torch.dtype) -> float:
    """Run the multiply-add loop on torch's number of threads. ctypes releases the GIL, so they run in parallel."""
    run_loop, thread_count = _build_multiply_add_loop(dtype), torch.get_num_threads()
    with ThreadPoolExecutor(thread_count) as pool:
        seconds = _measure_min_seconds(
            torch.device("cpu"), loop=lambda: list(pool.map(run_loop, [LOOP_ITERATIONS] * thread_count))
        )
    return thread_count * LOOP_ITERATIONS * run_loop(1) / seconds


@functools.cache
def _build_multiply_add_loop(dtype: torch.dtype) -> Callable[[int], float]:
    flags = ["-O2", "-ffp-contract=fast", *["-DBFLOAT16"] * (dtype == torch.bfloat16)]
    with build_shared_library("multiply_adds.c", *flags) as path:
        run_loop = ctypes.CDLL(path).run_multiply_adds
    run_loop.argtypes, run_loop.restype = [ctypes.c_long], ctypes.c_double
    return run_loop


def _measure_min_seconds(device: torch.device, **functions: BenchmarkFn) -> float:
    with suspend_other_steps():
        times = run_benchmark(functions, device, round_count=30 if device.type == "cpu" else 4, round_seconds=0.002)
    return min(map(min, times.values()))
