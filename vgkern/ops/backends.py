"""Backend selection."""

import contextlib
import functools
import importlib.util
import os
import warnings
from collections.abc import Iterator, Sequence
from contextvars import ContextVar

import torch

from vgkern.ops.checks import check_choice
from vgkern.ops.extension import get_cuda_unsupported_reason, native
from vgkern.ops.private_api import assume_constant_result

KERNELS = ("cpu", "triton")
KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
BACKENDS = ("auto", "reference", "fallback", *KERNELS)

# Process-wide, like torch's sdpa_kernel: checkpointed forwards are rerun on autograd's threads.
requested = "auto"
# If set, plan cache misses in this thread select the reference, whatever `requested` is.
force_reference = ContextVar("force_reference", default=False)


class FallbackWarning(UserWarning):
    """No kernel supports an input, so PyTorch ops compute it."""


@contextlib.contextmanager
def backend(name: str) -> Iterator[None]:
    """Run vgkern's ops on one backend: "auto", "reference", "fallback", "cpu" or "triton".

    "triton" selects the GPU kernels, including the CUDA extension's, and "fallback" the fastest PyTorch ops. "cpu" and
    "triton" never fall back: an unsupported input raises an error with the reason. The setting applies to every thread.
    """
    global requested
    check_choice("name", name, BACKENDS)
    previous_backend, requested = requested, name
    try:
        yield
    finally:
        requested = previous_backend


@assume_constant_result
def select_backend(requested_backend: str, op_name: str, device: torch.device, unsupported_reason: str | None) -> str:
    """Return one of KERNELS, "reference" or "fallback".

    `unsupported_reason` is the op's reason, if any, why no kernel supports the input.
    """
    if force_reference.get():
        return "reference"
    if requested_backend in ("reference", "fallback"):
        return requested_backend
    backend_name = requested_backend if requested_backend != "auto" else "cpu" if device.type == "cpu" else "triton"
    reason = _get_device_unsupported_reason(backend_name, device) or unsupported_reason
    if not reason:
        return backend_name
    if requested_backend != "auto":
        raise RuntimeError(f"the {backend_name} backend cannot run {op_name}: {reason}")
    _warn_once(f"falling back to PyTorch for {op_name}: {reason}")
    return "fallback"


def get_row_kernel_unsupported_reason(
    tensors: Sequence[torch.Tensor], row_size: int, *, max_triton_size: int, size_name: str
) -> str | None:
    """Return why a row-wise kernel cannot run on `tensors`, or None.

    The op has a C++ kernel, and a Triton kernel that holds rows of `row_size` elements in registers.
    """
    for tensor in tensors:
        if tensor.dtype not in KERNEL_DTYPES:
            return f"the kernels require float32, float16 or bfloat16, got {tensor.dtype}"
    if tensors[0].is_cpu and requested != "triton":
        return None
    if row_size > max_triton_size:
        return f"the Triton kernels require {size_name} <= {max_triton_size}, got {int(row_size)}"
    return get_triton_unsupported_reason(tensors[0].device)


@assume_constant_result
def get_triton_unsupported_reason(device: torch.device) -> str | None:
    """Return why Triton kernels cannot run on `device`, or None."""
    return _query_triton_unsupported_reason(device)


@assume_constant_result
def get_extension_unsupported_reason(device: torch.device) -> str | None:
    """Return why the extension's kernels cannot run on `device`, or None."""
    return get_cuda_unsupported_reason(device) if device.type == "cuda" else None


@functools.cache
def _query_triton_unsupported_reason(device: torch.device) -> str | None:
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    if device.type == "cuda" and (torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0)):
        return f"the kernels require an NVIDIA GPU of sm_80 or later, got {torch.cuda.get_device_name(device)}"
    return None


def _get_device_unsupported_reason(backend_name: str, device: torch.device) -> str | None:
    if device.type == "meta":
        return None
    if not native.HAS_DLPACK_EXCHANGE_API:
        return f"the kernels require version 1 of DLPack's C exchange API, which torch {torch.__version__} lacks"
    if backend_name == "cpu":
        return None if device.type == "cpu" else f"the CPU kernels require CPU tensors, got {device}"
    if device.type == "cuda" or (device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"):
        return None
    return f"the GPU kernels require CUDA tensors (or CPU tensors under TRITON_INTERPRET=1), got {device}"


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, FallbackWarning, stacklevel=2)
