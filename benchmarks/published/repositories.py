"""The repositories of the published models."""

import contextlib
import functools
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensor

from benchmarks.published import actionformer, detr, vslnet
from benchmarks.published.workload import Workload


class Repository(NamedTuple):
    github_path: str
    tested_commit: str
    build_workload: Callable[[torch.device], Workload]  # must run inside `activate_clone`


REPOSITORIES = {
    "Moment-DETR": Repository("jayleicn/moment_detr", "b7e553a", functools.partial(detr.build_workload, "moment_detr")),
    "QD-DETR": Repository("wjun0830/QD-DETR", "f8628f7", functools.partial(detr.build_workload, "qd_detr")),
    "CG-DETR": Repository("wjun0830/CGDETR", "212b2e4", functools.partial(detr.build_workload, "cg_detr")),
    "ActionFormer": Repository("happyharrycn/actionformer_release", "61ea7eb", actionformer.build_workload),
    "VSLNet": Repository("26hzhang/VSLNet", "3793c62", vslnet.build_workload),
}


@contextlib.contextmanager
def activate_clone(clone: Path, device: torch.device) -> Iterator[None]:
    """Make `clone` importable, and direct the `.cuda()` calls in QD-DETR's and CG-DETR's forward to `device`."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(sys, "path", [str(clone), *sys.path]))
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        else:
            for cls in Tensor, FunctionalTensor:  # torch.compile traces with this subclass, which overrides cuda()
                stack.enter_context(mock.patch.object(cls, "cuda", lambda tensor: tensor))
        yield


def get_commit(clone: Path) -> str | None:
    """Return the abbreviated hash of the commit that `clone` has checked out, or None if it has no .git."""
    if not (clone / ".git").exists():
        return None
    return subprocess.check_output(["git", "-C", clone, "rev-parse", "--short", "HEAD"], text=True).strip()
