"""The C++/CUDA extension."""

import functools

import torch  # before the extension, so that both use torch's OpenMP runtime

from vgkern.ops.private_api import make_stream_getter

try:
    import vgkern._C as native
except ImportError as error:
    raise ImportError(
        f"vgkern's compiled extension did not load ({error}). Build it for this Python: `pip install -e .`"
    ) from error

__all__ = ["get_cuda_unsupported_reason", "native"]


@functools.cache
def get_cuda_unsupported_reason(device: torch.device) -> str | None:
    """Return why the extension's CUDA kernels cannot run on `device`, or None."""
    if native.CUDA_VERSION is None:
        return "vgkern was built without nvcc; install again with nvcc on the PATH to get its CUDA kernels"
    if torch.version.hip:
        return "the extension's kernels require an NVIDIA GPU, got a ROCm build of torch"
    # If the driver is older than nvcc, the build succeeds and only a launch fails.
    if error := native.get_cuda_launch_error(device.index, make_stream_getter(device)()):
        return f"kernels built by nvcc {native.CUDA_VERSION} do not launch on {device} ({error})"
    return None
