"""The interpreter guard detects out-of-bounds accesses and data races."""

import pytest
import torch

if torch.cuda.is_available():
    pytest.skip("the kernels are compiled, not interpreted", allow_module_level=True)
triton = pytest.importorskip("triton")
tl = triton.language

from python_tests.utils.interpreter_guard import guard_interpreter  # noqa: E402


@triton.jit
def copy_kernel(pointers, read_offset, write_stride):
    offsets = tl.arange(0, 4)
    tl.store(pointers[1] + tl.program_id(0) * write_stride + offsets, tl.load(pointers[0] + read_offset + offsets))


@pytest.mark.parametrize(
    "read_offset, write_stride, in_place, message",
    [(5, 4, False, "between"), (100, 4, False, "outside"), (0, 2, False, "race"), (0, 4, True, "race")],
)
def test_guard_detects_injected_errors(read_offset, write_stride, in_place, message):
    source, destination = torch.ones(12)[:8], torch.zeros(8)
    with guard_interpreter():
        copy_kernel[(2,)]((source, destination), 0, 4)
        assert destination.all()
        with pytest.raises(triton.TritonError, match=message):
            copy_kernel[(2,)]((source, source if in_place else destination), read_offset, write_stride)


@triton.jit
def reread_scratch(scratch, read_stride, HAS_BARRIER: tl.constexpr):
    offsets = tl.arange(0, 4)
    tl.store(scratch + tl.program_id(0) * 4 + offsets, 1.0)
    if HAS_BARRIER:
        tl.debug_barrier()
    tl.load(scratch + tl.program_id(0) * read_stride + offsets)


@pytest.mark.parametrize("read_stride, has_barrier", [(4, False), (0, True)], ids=["no barrier", "another program's"])
def test_unsynchronized_scratch_read_is_a_race(read_stride, has_barrier):
    with guard_interpreter():
        reread_scratch[(2,)](torch.zeros(8), 4, True)
        with pytest.raises(triton.TritonError, match="race"):
            reread_scratch[(2,)](torch.zeros(8), read_stride, has_barrier)
