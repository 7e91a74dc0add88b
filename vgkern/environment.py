"""Describes the installed versions, the extension build, the devices and the selected backends."""

import importlib.metadata
import platform
import re
from pathlib import Path

import torch

import vgkern
from vgkern.ops import backends
from vgkern.ops.attention.checks import get_head_dim_unsupported_reason
from vgkern.ops.extension import native

ATTENTION_OPS = "attention, co_attention and proposal_attention"
LOSS_OPS = "span ops, matching, NMS and attention losses"
PYTORCH_FALLBACK = "PyTorch fallback"


def describe_build() -> str:
    cuda_description = (
        f"CUDA kernels by nvcc {native.CUDA_VERSION}" if native.CUDA_VERSION else "no CUDA kernels (nvcc was not used)"
    )
    openmp_description = "OpenMP" if native.OPENMP else "no OpenMP (single-threaded)"
    cpu_description = f"CPU kernels for {', '.join(native.get_instruction_sets())}"
    return f"compiler {native.COMPILER}; {openmp_description}; {cuda_description}; {cpu_description}"


def get_versions() -> dict[str, str]:
    try:
        triton_version = importlib.metadata.version("triton")
    except importlib.metadata.PackageNotFoundError:
        triton_version = "not installed"
    return {
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "triton": triton_version,
        "vgkern": vgkern.__version__,
    }


def format_versions() -> str:
    return ", ".join(f"{package} {version}" for package, version in get_versions().items())


def get_device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    name = platform.processor() or platform.machine()
    if (cpuinfo := Path("/proc/cpuinfo")).exists():
        cpu_fields = dict(re.findall(r"^(model name|cpu family)\s*: (.*)", cpuinfo.read_text(), re.MULTILINE))
        if len(cpu_fields) == 2:
            name = f"{cpu_fields['model name']} (family {cpu_fields['cpu family']})"
    return f"{name}, {torch.get_num_threads()} threads, {native.get_active_instruction_set()}"


def get_backend_names(device: torch.device) -> dict[str, str]:
    """Return the backend that each op family uses for float32 tensors on `device`."""
    unsupported_reasons = {
        ATTENTION_OPS: get_head_dim_unsupported_reason(torch.zeros(1, device=device), head_dim=64),
        LOSS_OPS: backends.get_extension_unsupported_reason(device),
    }
    gpu_backend_names = {ATTENTION_OPS: "triton", LOSS_OPS: f"cuda (C++, nvcc {native.CUDA_VERSION})"}
    backend_names = {}
    for op_family, unsupported_reason in unsupported_reasons.items():
        display_names = {
            "cpu": f"cpu (C++, {native.get_active_instruction_set()})",
            "triton": gpu_backend_names[op_family],
        }
        backend_names[op_family] = display_names.get(
            backends.select_backend(backends.requested, op_family, device, unsupported_reason), PYTORCH_FALLBACK
        )
    return backend_names
