"""Backend configurations that are available on this machine."""

import contextlib
import importlib.util
import os
from dataclasses import dataclass
from unittest import mock

import torch

import vgkern
from vgkern.ops import reduction
from vgkern.ops.extension import native


@dataclass(frozen=True)
class BackendConfig:
    backend: str
    device: str
    instruction_set: str | None = None
    emulator_thread_order: str | None = None  # "up" or "down": the order in which emulated CUDA threads run

    def __str__(self):
        if self.emulator_thread_order:
            return f"emulated-{self.emulator_thread_order}"
        return "-".join(filter(None, [self.backend, self.instruction_set or self.device]))

    @property
    def is_interpreted(self):
        return self.backend == "triton" and self.device == "cpu"

    @contextlib.contextmanager
    def activate(self):
        with contextlib.ExitStack() as stack:
            stack.enter_context(vgkern.backend(self.backend))
            stack.enter_context(fill_new_tensors_with_nan())
            if self.instruction_set:
                stack.callback(native.use_instruction_set, native.get_active_instruction_set())
                native.use_instruction_set(self.instruction_set)
            if self.emulator_thread_order:
                stack.enter_context(emulate_cuda_kernels(self.emulator_thread_order))
            if self.is_interpreted:
                from python_tests.utils.interpreter_guard import guard_interpreter

                stack.enter_context(guard_interpreter())
            yield


@contextlib.contextmanager
def fill_new_tensors_with_nan():
    # The public setter imports torch._inductor, which is slow.
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(False)


@contextlib.contextmanager
def emulate_cuda_kernels(thread_order):
    """Redirect the extension's CPU calls to its CUDA entry points, which the sanitized build runs on fibers."""
    device, stream = 1, 0x51  # the emulator rejects any other device or stream

    def make_redirect(name):
        prepare = getattr(native, f"cuda_{name}")
        return lambda fields, get_num_threads: prepare(fields, device=device, get_stream=lambda: stream)

    names = [f"{loss}_{stage}" for loss in ("span", "attention_loss", "set_loss") for stage in ("forward", "backward")]
    names += ["assign", "pair_spans", "nms"]
    with (
        mock.patch.dict(os.environ, VGKERN_THREAD_ORDER=thread_order),
        mock.patch.multiple(native, **{name: make_redirect(name) for name in names}),
        mock.patch.object(reduction, "uses_cuda_blocks", return_value=True),
    ):
        yield


HAS_GPU = torch.cuda.is_available()
REFERENCES = [BackendConfig("reference", device) for device in ["cpu"] + ["cuda"] * HAS_GPU]
CPU_BUILDS = [BackendConfig("cpu", "cpu", name) for name in native.get_instruction_sets()]  # fastest first
TRITON = [BackendConfig("triton", "cuda" if HAS_GPU else "cpu")] if importlib.util.find_spec("triton") else []
EMULATED_CUDA = [
    BackendConfig("cpu", "cpu", None, order) for order in ("up", "down") if native.CUDA_VERSION == "emulated"
]
CUDA_EXTENSION = [BackendConfig("triton", "cuda")] if HAS_GPU and native.CUDA_VERSION else []
