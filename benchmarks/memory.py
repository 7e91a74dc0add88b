"""Measure the memory that a call allocates and saves for backward."""

import itertools
from typing import Any

import torch
from torch import Tensor

from vgkern.timing import BenchmarkFn

MATMUL_OPS = {
    f"aten::{name}"
    for name in ("mm", "addmm", "bmm", "baddbmm", "_addmm_activation", "mkldnn_rnn_layer", "mkldnn_rnn_layer_backward")
}


def measure_saved_bytes(forward: BenchmarkFn) -> int:
    """Return the total size of the storages that autograd saves for backward in `forward()`, inputs included."""
    storages = {}

    def record_storage(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(record_storage, lambda tensor: tensor):
        forward()
    return sum(storage.nbytes() for storage in storages.values())


def profile_call(function: BenchmarkFn, device: torch.device) -> tuple[int, float | None]:
    """Return the peak bytes that `function()` allocates through torch and, on a CPU, its seconds in MATMUL_OPS."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        initial_bytes = torch.cuda.memory_allocated(device)
        function()
        return torch.cuda.max_memory_allocated(device) - initial_bytes, None
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        function()
    results: Any = profile.kineto_results
    events = results.events()
    allocations = sorted((event.start_ns(), event.nbytes()) for event in events if event.name() == "[memory]")
    intervals = sorted((event.start_ns(), event.end_ns()) for event in events if event.name() in MATMUL_OPS)
    matmul_ns = previous_end = 0
    for start, end in intervals:  # the length of their union, since matmul ops can nest
        matmul_ns += max(end - max(start, previous_end), 0)
        previous_end = max(previous_end, end)
    return max(itertools.accumulate(size for _, size in allocations), default=0), matmul_ns / 1e9
