"""Checks, without a GPU, that a direct launch passes the CUDA driver exactly what Triton's own launch would.

    python -m tools.launch_check [--all]

Every call runs twice on the same tensors: from the cached plan, which may have been traced with other sizes, strides
and addresses, and as untraced Python that launches through Triton. The function, grid, block, shared memory, stream
and parameter bytes must be equal. When `--all` passes on a new Triton, add its version to
DIRECT_LAUNCH_TRITON_VERSIONS in vgkern/ops/triton_launch.py.
"""

import argparse
import gc
import itertools
import sys
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
import triton
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from tools.force_gpu_dispatch import force_gpu_dispatch
from tools.kernel_cases import (
    ALL_FEATURES,
    LARGEST_CASES,
    MOMENT_DETR,
    PAPER_CASES,
    POINTWISE_CASES,
    AttentionCase,
    PointwiseCase,
    generate_all_cases,
)
from tools.stub_cuda_driver import ReceivedLaunch, StubCudaDriver
from vgkern.ops import triton_launch
from vgkern.ops.add_norm.triton_kernels import add_norm_forward
from vgkern.ops.extension import native
from vgkern.ops.kernel import Kernel
from vgkern.ops.plans import clear_plan_cache
from vgkern.ops.symbolic_tensor import SymTensor


def generate_layout_variants(case: AttentionCase) -> Iterator[AttentionCase]:
    """Yield calls that differ only in sizes, strides and alignment, to detect an incorrectly reused plan."""
    yield from (case, case._replace(offset=1), case._replace(offset=16), case._replace(transposed=True))
    for length in 1, 16, 17, 48, 200:
        yield case._replace(seqlen_q=length, seqlen_k=length, batch_size=1 + length % 3)
    yield from (case._replace(row_padding=row_padding) for row_padding in (16, 1, 32))
    yield case._replace(
        transposed=True, batch_size=16
    )  # the same key as the transposed call above, with aligned strides
    yield case._replace(batch_stride=2**31 + 16)  # an int64 stride; the memory is never touched
    yield case._replace(dropout_p=0.5)  # its threshold is 0, a multiple of 16


class AllocationRecorder(TorchDispatchMode):
    """A mode that records every tensor allocated while it is active."""

    def __init__(self) -> None:
        super().__init__()
        self.tensors: list[Tensor] = []

    def __torch_dispatch__(self, op: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        result = op(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and not op.is_view and not op._schema.is_mutable:
            self.tensors.append(result)
        return result


def normalize_workspace_pointers(launches: Iterable[ReceivedLaunch], workspaces: Sequence[Tensor]) -> list[object]:
    """Replace each pointer into a workspace, whose address differs between runs, with its shape and byte offset."""

    def normalize_param(param: bytes) -> object:
        offsets = ((int.from_bytes(param, "little") - tensor.data_ptr(), tensor) for tensor in workspaces)
        return next(((tensor.shape, offset) for offset, tensor in offsets if 0 <= offset < tensor.nbytes), param)

    return [(launch._replace(parameters=[]), list(map(normalize_param, launch.parameters))) for launch in launches]


class LaunchChecker:
    """Wraps Kernel.execute, through which every plan runs."""

    def __init__(self, driver: StubCudaDriver) -> None:
        self.driver = driver
        self.direct_launch_count = self.triton_launch_count = 0
        self.failures: list[str] = []
        triton.knobs.runtime.launch_enter_hook.add(self._count_triton_launch)

    def _count_triton_launch(self, _: object) -> None:
        self.triton_launch_count += 1

    def execute_and_compare(self, kernel: Kernel[Any, Any], call: native.Call) -> object:
        call.run()  # a plan's first launch goes through Triton
        self.driver.stream += 8
        initial_count = self.triton_launch_count
        with self.driver.record_launches() as direct_launches:
            results = call.run()
        if self.triton_launch_count != initial_count:
            self.failures.append(f"{kernel.name} was not launched directly")

        buffers = map(call.get_buffer, range(call.count_buffers()))
        seed, _size = itertools.islice(buffers, 2)
        groups = [cls._make(itertools.islice(buffers, len(cls._fields))) for cls in kernel.input_types.values()]
        workspaces = [buffer for buffer in buffers if not any(buffer is result for result in results)]
        with (
            self.driver.record_launches() as triton_launches,
            AllocationRecorder() as recorder,
            torch.no_grad(),
            # torch's unflatten also replaces the stride of every dimension of size 1, which addresses nothing.
            mock.patch.object(Tensor, "unflatten", SymTensor.unflatten),
        ):
            kernel.launch(call.options, seed, *groups, results)

        actual = normalize_workspace_pointers(direct_launches, workspaces)
        expected = normalize_workspace_pointers(triton_launches, recorder.tensors)
        if not actual or actual != expected or self.triton_launch_count != initial_count + len(expected):
            self.failures.append(f"{kernel.name}:\n    direct {actual}\n    Triton {expected}")
        self.direct_launch_count += len(actual)
        return results

    def check_case(self, case: AttentionCase | PointwiseCase) -> bool:
        self.failures.clear()
        with mock.patch.object(Kernel, "execute", lambda kernel, call: self.execute_and_compare(kernel, call)):
            case.run()
        print(f"{case}: {'FAILED: ' + '; '.join(self.failures) if self.failures else 'same'}", flush=True)
        return not self.failures

    def count_triton_launches(self, case: AttentionCase) -> int:
        initial_count = self.triton_launch_count
        case.run()
        return self.triton_launch_count - initial_count

    def check_launch_path(self) -> bool:
        """A new length must launch directly. Another CUDA context or an untested version must go through Triton."""
        AttentionCase().run()
        triton_launch_counts = [self.count_triton_launches(AttentionCase(171, 171, batch_size=5))]
        self.driver.context.value = 2
        triton_launch_counts.append(self.count_triton_launches(AttentionCase()))
        clear_plan_cache()
        with mock.patch.object(triton_launch, "DIRECT_LAUNCH_TRITON_VERSIONS", ()):
            AttentionCase().run()
            triton_launch_counts.append(self.count_triton_launches(AttentionCase()))
        print(
            f"launches through Triton for a new length, another context and an untested version: {triton_launch_counts}"
        )
        return triton_launch_counts[0] == 0 < triton_launch_counts[1] == triton_launch_counts[2]


def check_kernel_lifetime() -> bool:
    """Triton unloads a CompiledKernel when it is garbage-collected, so a cached launch must keep a reference."""
    PointwiseCase(hidden_size=48).run()
    compiled_kernels = [
        weakref.ref(compiled_kernel)
        for kernel_cache, *_ in add_norm_forward.device_caches.values()
        for compiled_kernel in kernel_cache.values()
    ]
    add_norm_forward.device_caches.clear()  # as when two threads compile one kernel and the second replaces it
    gc.collect()
    is_alive = compiled_kernels[-1]() is not None
    print(f"a cached launch keeps its CompiledKernel alive: {is_alive}")
    return is_alive


def main() -> int:
    parser = argparse.ArgumentParser("python -m tools.launch_check", description=__doc__.splitlines()[0])
    parser.add_argument("--all", action="store_true", help="every dtype, head size and feature; a few minutes")
    arguments = parser.parse_args()
    cases: list[AttentionCase | PointwiseCase] = [
        *PAPER_CASES,
        MOMENT_DETR,
        *LARGEST_CASES,
        *generate_layout_variants(AttentionCase()),
        *POINTWISE_CASES,
    ]
    cases += [PointwiseCase(row_count=7), PointwiseCase(transposed=True)]
    if arguments.all:
        cases += [*generate_all_cases(), *generate_layout_variants(ALL_FEATURES)]
        cases += generate_layout_variants(AttentionCase(128, 32, op="co_attention"))
        cases += [
            PointwiseCase(offset=1),
            PointwiseCase(row_count=17, hidden_size=1),
            PointwiseCase(hidden_size=100, dropout_p=0.5, activation="none"),
        ]
        cases += [PointwiseCase(row_count=row_count, hidden_size=1) for row_count in (1, 16)]
    checker = LaunchChecker(StubCudaDriver())
    with mock.patch.object(triton_launch, "DIRECT_LAUNCH_TRITON_VERSIONS", [triton_launch.get_triton_version()]):
        with force_gpu_dispatch():
            check_results = [checker.check_case(case) for case in cases]
            torch.backends.cuda.matmul.fp32_precision = "tf32"
            check_results += [checker.check_case(MOMENT_DETR), checker.check_launch_path(), check_kernel_lifetime()]
        clear_plan_cache()
        with force_gpu_dispatch(capturing=True):
            check_results.append(checker.check_case(AttentionCase()))
    print(
        f"Triton {triton.__version__}: {sum(check_results)} of {len(check_results)} checks passed,"
        f" {checker.direct_launch_count} direct launches"
    )
    return not all(check_results)


if __name__ == "__main__":
    sys.exit(main())
