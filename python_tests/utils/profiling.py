"""Records which vgkern ops run."""

import contextlib

import torch


@contextlib.contextmanager
def record_op_names():
    """Yield a list that, on exit, contains the name of each vgkern op that was called.

    This uses the profiler, because a dispatch mode disables torch's fused fast paths.
    """
    names = []
    with torch.autograd.profiler.profile() as profile:
        yield names
    names += [
        event.name.removeprefix("vgkern::") for event in profile.function_events if event.name.startswith("vgkern::")
    ]
