"""The interface between a published model's builder and the benchmark, and helpers that the builders share."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn


class Workload(NamedTuple):
    """A published model with one batch of random features."""

    modules: nn.ModuleDict  # "model", and "criterion" if the repository has one
    batch_description: str
    compute_loss: Callable[[Any], Tensor]  # takes a copy of `modules`
    apply_patch: Callable[[Any], object] | None = None  # makes the edits of docs/swapping.md in a copy of the model


def make_valid_mask(batch_size: int, min_length: int, max_length: int) -> Tensor:
    """Return a float mask [batch_size, max_length] that is 0 at padding. The first sample has no padding."""
    lengths = torch.randint(min_length, max_length + 1, (batch_size, 1))
    lengths[0] = max_length
    return (torch.arange(max_length) < lengths).float()


@contextlib.contextmanager
def stub_module(name: str) -> Iterator[None]:
    """Make imports of the module `name` yield a mock inside this context."""
    original_module = sys.modules.get(name)
    sys.modules[name] = mock.Mock()
    try:
        yield
    finally:
        del sys.modules[name]
        if original_module is not None:
            sys.modules[name] = original_module


def override_forward(model: nn.Module, cls: type, forward: Callable[..., Any]) -> None:
    """Give each instance of `cls` in `model` a subclass with this `forward`. Other copies of `model` are unchanged."""
    subclass = type(cls.__name__, (cls,), {"forward": forward})
    for module in model.modules():
        if type(module) is cls:
            module.__class__ = subclass
