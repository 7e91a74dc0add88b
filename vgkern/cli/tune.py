"""The `vgkern tune` command."""

import argparse
import json
import os
from pathlib import Path

import torch

from vgkern.data.files import InputError
from vgkern.data.output_files import require_replaceable, write_text
from vgkern.ops.backends import get_triton_unsupported_reason


def add_arguments(parser: argparse.ArgumentParser) -> None:
    dtypes, head_dims = ["float32", "bfloat16"], [32, 64, 128]
    parser.add_argument("--dtypes", nargs="+", choices=dtypes, default=dtypes, help="bfloat16 also tunes float16")
    parser.add_argument("--head-dims", nargs="+", type=int, choices=head_dims, default=head_dims, help="default: all")
    parser.add_argument("--gpu", type=int, default=0, metavar="INDEX", help="the GPU to tune for (default: 0)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every candidate's timings here")


def run_command(arguments: argparse.Namespace) -> int:
    device = _select_device(arguments.gpu)
    if arguments.json:
        require_replaceable(arguments.json, _is_report, "a report of `vgkern tune`")
    from vgkern.tuning.tuner import tune_attention  # deferred, because it imports Triton

    dtypes = [getattr(torch, name) for name in arguments.dtypes]
    report = tune_attention(device, dtypes, arguments.head_dims)
    if arguments.json:
        write_text(arguments.json, json.dumps(report, indent=1) + "\n")
    return int(not report["entries"])


def _is_report(path: Path) -> bool:
    content = json.loads(path.read_bytes())
    return isinstance(content, dict) and content.keys() >= {"entries", "rows"}


def _select_device(index: int) -> torch.device:
    if os.environ.get("TRITON_INTERPRET") == "1":
        return torch.device("cpu")
    if not 0 <= index < torch.cuda.device_count():
        raise InputError(f"--gpu must be the index of a GPU, got {index}; torch finds {torch.cuda.device_count()} GPUs")
    if reason := get_triton_unsupported_reason(torch.device("cuda", index)):
        raise InputError(f"the Triton kernels cannot run on --gpu={index}: {reason}")
    return torch.device("cuda", index)
