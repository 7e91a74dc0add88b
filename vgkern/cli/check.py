"""The `vgkern check` command."""

import argparse
import contextlib
import warnings
from collections.abc import Iterator

import torch

from vgkern import environment, selfcheck
from vgkern.data.output_files import print_output
from vgkern.ops.backends import FallbackWarning
from vgkern.ops.extension import native


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", choices=["cpu", "cuda"], help="check only the CPU or only the GPUs (default: both)")


def run_command(arguments: argparse.Namespace) -> int:
    print_output(environment.format_versions())
    print_output(f"extension: {environment.describe_build()}")
    devices = [torch.device("cpu"), *(torch.device("cuda", index) for index in range(torch.cuda.device_count()))]
    devices = [device for device in devices if arguments.device in (None, device.type)]
    if not devices:
        print_output("--device=cuda requires a GPU, but torch.cuda.device_count() is 0")
        return 1
    results = [passed for device in devices for passed in _check_device(device)]
    print_output(f"\n{sum(results)} passed, {len(results) - sum(results)} failed")
    return int(not all(results))


def _check_device(device: torch.device) -> Iterator[bool]:
    """Run and print each check on `device`, and yield whether it passed."""
    print_output(f"\n{device}: {environment.get_device_name(device)}")
    with warnings.catch_warnings(record=True, action="always", category=FallbackWarning) as fallback_warnings:
        backend_names = environment.get_backend_names(device)
    for line in [
        *(f"{op_family}: {name}" for op_family, name in backend_names.items()),
        *(str(warning.message) for warning in fallback_warnings or ()),
    ]:
        print_output(f"  {line}")
    for instruction_set in native.get_instruction_sets() if device.type == "cpu" else [None]:
        with _use_instruction_set(instruction_set):
            for check in selfcheck.CHECKS:
                if backend_names[check.family] == environment.PYTORCH_FALLBACK:
                    continue
                passed, details = selfcheck.compare_with_reference(
                    check, device, "cpu" if device.type == "cpu" else "triton"
                )
                title = ", ".join(filter(None, [check.name, str(check.dtype).removeprefix("torch."), instruction_set]))
                print_output(f"  {'ok      ' if passed else 'MISMATCH'} {title}: {details}")
                yield passed


@contextlib.contextmanager
def _use_instruction_set(instruction_set: str | None) -> Iterator[None]:
    previous_instruction_set = native.get_active_instruction_set()
    native.use_instruction_set(instruction_set or previous_instruction_set)
    try:
        yield
    finally:
        native.use_instruction_set(previous_instruction_set)
