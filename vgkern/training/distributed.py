"""The device and rank of this process, with or without torchrun."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from vgkern.data.files import InputError


@dataclass(frozen=True)
class DistributedContext:
    """The device, DataLoader worker count, rank and world size of this process."""

    device: torch.device
    num_workers: int = 0  # DataLoader workers
    rank: int = 0
    world_size: int = 1

    @property
    def is_main_process(self) -> bool:
        """Whether this is rank 0, the only process that prints and writes files."""
        return self.rank == 0

    def all_reduce_sum(self, tensor: Tensor) -> Tensor:
        """Sum `tensor` over all ranks, in place, and return it."""
        if self.world_size > 1:
            dist.all_reduce(tensor)
        return tensor

    def wait_for_all_ranks(self) -> None:
        self.all_reduce_sum(torch.zeros(1, device=self.device)).item()


@contextlib.contextmanager
def init_distributed_context(device_name: str = "auto", num_workers: int | None = None) -> Iterator[DistributedContext]:
    """Select the device and, under torchrun, initialize the process group for the duration of the block."""
    device = resolve_device(device_name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cudnn.deterministic = True  # so that a resumed run matches an uninterrupted one
    if num_workers is None:
        # On a CPU, the model's threads use all cores.
        num_workers = (
            0
            if device.type == "cpu"
            else min(8, (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)) - 1)
        )
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield DistributedContext(device, max(num_workers, 0))
        return
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield DistributedContext(device, max(num_workers, 0), dist.get_rank(), dist.get_world_size())
    finally:
        dist.destroy_process_group()


def resolve_device(name: str) -> torch.device:
    """Convert "auto", "cpu", "cuda" or "cuda:N" to an available device."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cuda":
        name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    available_names = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if name not in available_names:
        raise InputError(f"device must be one of {', '.join(available_names)}, got {name!r}")
    return torch.device(name)
