"""Exclusive use of the machine for one of several concurrent benchmark processes.

Compilation takes far longer than timing, so tools.gpu_check runs its steps concurrently. A step that is about to time
suspends the others, so that no other uses the GPU or the CPU. This file imports only the standard library.
"""

import contextlib
import fcntl
import os
import signal
from collections.abc import Iterator
from pathlib import Path

# Names a directory with one empty file for each running step. The file's name is the step's process group ID.
REGISTRY_VARIABLE = "VGKERN_PROCESS_REGISTRY"


def signal_other_groups(registry: Path, signal_number: int) -> None:
    """Send `signal_number` to each process group in `registry`, except the caller's."""
    for group_id in {int(path.name) for path in registry.iterdir()} - {os.getpgrp()}:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(group_id, signal_number)


@contextlib.contextmanager
def lock_registry(registry: Path) -> Iterator[None]:
    """Acquire an exclusive lock on `registry`. A step holds this lock while it is timing."""
    descriptor = os.open(registry, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def suspend_other_steps() -> Iterator[None]:
    """Suspend the other steps of tools.gpu_check inside this context. Outside that tool it does nothing."""
    if REGISTRY_VARIABLE not in os.environ:
        yield
        return
    registry = Path(os.environ[REGISTRY_VARIABLE])
    with lock_registry(registry):
        signal_other_groups(registry, signal.SIGSTOP)
        try:
            yield
        finally:
            signal_other_groups(registry, signal.SIGCONT)
