"""Dispatches CPU tensors as if they were CUDA tensors, for tools that replace the CUDA driver with a stub."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

import vgkern
from vgkern.ops import backends, op, seeds


class _StubCudaGenerator:
    """The part of a CUDA generator that generate_host_seed uses."""

    def __init__(self) -> None:
        self._seed, self._offset = torch.zeros(1, dtype=torch.int64), torch.zeros(1, dtype=torch.int64)
        self._offset_memory = self._offset.numpy().data

    def philox_state(self, increment: int) -> tuple[torch.Tensor, torch.Tensor, None]:
        self._offset_memory[0] += increment
        return self._seed, self._offset, None


@contextlib.contextmanager
def force_gpu_dispatch(*, capturing: bool = False) -> Iterator[None]:
    """With `capturing`, the dropout seed is a tensor, as it is during CUDA graph capture."""
    generator: Any = _StubCudaGenerator()

    def generate_seed(like: torch.Tensor) -> seeds.Seed:
        is_on_host = backends.requested == "triton" and not capturing
        return seeds.generate_host_seed(generator) if is_on_host else seeds.generate_seed(like)

    with (
        vgkern.backend("triton"),
        mock.patch.object(backends, "_get_device_unsupported_reason", lambda name, device: None),
        mock.patch.object(op, "generate_seed", generate_seed),
    ):
        yield
