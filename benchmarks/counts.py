"""Counts the kernel launches and the tensor allocations of a call."""

from typing import Any

import torch

from vgkern.timing import BenchmarkFn

_NO_KERNEL_PREFIXES = (
    "empty",
    "new_empty",
    "resolve_",
    "resize_",
    "_unsafe_view",
    "item",
    "_local_scalar_dense",
    "is_",
)


def count_launches_and_allocations(function: BenchmarkFn, device: torch.device) -> dict[str, int]:
    """Return exact counts on a GPU. On a CPU, each op that would launch a kernel on a GPU counts as one launch."""
    is_cuda = device.type == "cuda"
    with torch.autograd.profiler.profile(
        profile_memory=True, use_kineto=True, use_device="cuda" if is_cuda else None
    ) as profile:
        function()
    results: Any = profile.kineto_results
    events: Any = profile.function_events
    if is_cuda:
        launch_count = sum(event.device_type.name == "CUDA" and not event.is_user_annotation for event in events)
    else:
        launch_count = sum(_count_launches(event) for event in events if event.cpu_parent is None)
    allocation_count = sum(event.name() == "[memory]" and event.nbytes() > 0 for event in results.events())
    return {"launches": launch_count, "allocations": allocation_count}


def _count_launches(event: Any) -> int:
    return max(sum(map(_count_launches, event.cpu_children)), _launches_kernel(event.name))


def _launches_kernel(event_name: str) -> bool:
    namespace, _, name = event_name.partition("::")
    if namespace != "aten":
        return namespace == "vgkern"
    op = getattr(torch.ops.aten, name)
    return not name.startswith(_NO_KERNEL_PREFIXES) and not any(
        getattr(op, overload).is_view for overload in op.overloads()
    )
