"""Count the host syncs, the attention calls and the kernel launches of a training step."""

import itertools
import re
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode

SYNCHRONIZING_OPS = ("_local_scalar_dense", "equal", "nonzero", "masked_select")


class _OpCounter(TorchDispatchMode):
    sync_count = attention_launch_count = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = op.__name__.split(".")[0]
        self.sync_count += name in SYNCHRONIZING_OPS or "unique" in name or _is_boolean_indexing(name, args)
        self.attention_launch_count += name == "attention_forward"
        return op(*args, **(kwargs or {}))


def _is_boolean_indexing(op_name: str, args: Any) -> bool:
    if op_name.strip("_") not in ("index", "index_put", "index_put_impl"):
        return False
    accumulates = len(args) > 3 and args[3]
    if op_name != "index" and args[2].numel() == 1 and not accumulates:  # torch runs this as masked_fill
        return False
    return any(index is not None and index.dtype == torch.bool for index in args[1])


def count_cpu_ops(modules: nn.Module, compute_loss: Callable[[Any], Tensor]) -> dict[str, int]:
    """Count the attention calls, and the ops that would synchronize on a GPU, in forward, the loss and backward."""
    counter, copy_to_cpu = _OpCounter(), Tensor.cpu
    cumulative_launch_counts = [0]  # one entry after each call of an attention module

    def record_attention_call(*_: object) -> None:
        cumulative_launch_counts.append(counter.attention_launch_count)

    def count_copy(tensor: Tensor) -> Tensor:
        counter.sync_count += 1
        return copy_to_cpu(tensor)

    attention_modules = [module for module in modules.modules() if re.search("Attention|MHCA", type(module).__name__)]
    hooks = [module.register_forward_hook(record_attention_call) for module in attention_modules]
    with mock.patch.object(Tensor, "cpu", count_copy), counter:
        compute_loss(modules).backward()
    for hook in hooks:
        hook.remove()
    modules.zero_grad()
    is_fused = [after > before for before, after in itertools.pairwise(cumulative_launch_counts)]
    return {"syncs": counter.sync_count, "attention_calls": len(is_fused), "fused_attention_calls": sum(is_fused)}


def count_cuda_calls(run_step: Callable[[], object]) -> dict[str, int]:
    """Count the launch calls, the kernels and copies on the device, and the host syncs of `run_step()`.

    The replay of a CUDA graph is one launch call. The profiler stays attached, and can slow later launches.
    """
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiler:
        run_step()
    events = profiler.events() or []
    return {
        "launches": sum(bool(re.match(r"cu(da)?(Launch\w*Kernel|GraphLaunch)", event.name)) for event in events),
        "kernels": sum(event.device_type.name == "CUDA" and not event.is_user_annotation for event in events),
        # cudaDeviceSynchronize is excluded: the profiler calls it on exit.
        "syncs": sum(bool(re.match(r"cuda(Stream|Event)Synchronize", event.name)) for event in events),
    }
