"""Tensors with symbolic sizes and strides and no data, and the trace that records their allocations and launches."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Self, overload

import torch
from torch import Tensor

from vgkern.ops.extension import native
from vgkern.ops.symbolic import ShapeProgram, SymInt, sym_max

type Shape = tuple[int, ...]
type Launch = Callable[[native.Call], object]
type Allocation = tuple[list[int], list[int], torch.dtype, torch.device]  # registers of the shape and of the strides


@dataclasses.dataclass
class Trace:
    """The guards, allocations and launches of a host function, from which a native.Plan is built."""

    argument_count: int
    program: ShapeProgram = dataclasses.field(default_factory=ShapeProgram)
    allocations: list[Allocation] = dataclasses.field(default_factory=list)
    launches: list[Launch] = dataclasses.field(default_factory=list)
    settings: dict[Callable[[], object], object] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class Buffer:
    """The memory of an argument or of an allocation."""

    index: int | None  # into a Call's buffers; None until an allocation is first used, so that unused ones cost nothing
    allocation: Allocation | None = None
    misalignment: int = 0  # the address modulo native.POINTER_ALIGNMENT, which is part of the cache key


@dataclasses.dataclass(frozen=True, eq=False)
class SymTensor:
    """A view of a Buffer. It has the methods of torch.Tensor that host functions use, which annotate it as Tensor."""

    trace: Trace
    buffer: Buffer
    dtype: torch.dtype
    device: torch.device
    shape: Shape
    strides: Shape
    offset: int = 0  # in elements, from the start of the buffer

    @classmethod
    def from_argument(cls, trace: Trace, index: int, tensor: Tensor) -> Self:
        shape, strides = (
            tuple(trace.program.load_symbol(opcode, index, dim, value) for dim, value in enumerate(values))
            for opcode, values in (("size", tensor.shape), ("stride", tensor.stride()))
        )
        buffer = Buffer(index, misalignment=tensor.data_ptr() % native.POINTER_ALIGNMENT)
        return cls(trace, buffer, tensor.dtype, tensor.device, shape, strides)

    def locate_data(self) -> tuple[int, int]:
        """Return the buffer's index in a Call, and the register that holds this view's offset in bytes."""
        if self.buffer.index is None:
            assert self.buffer.allocation is not None
            self.buffer.index = self.trace.argument_count + len(self.trace.allocations)
            self.trace.allocations.append(self.buffer.allocation)
        return self.buffer.index, self.trace.program.get_register(self.offset * self.itemsize)

    def is_aligned(self) -> bool:
        return (self.buffer.misalignment + self.offset * self.itemsize) % native.POINTER_ALIGNMENT == 0

    def materialize(self, call: native.Call) -> Tensor:
        """Return this view of the concrete tensor. locate_data must have been called during the trace."""
        base = call.get_buffer(self.locate_data()[0]).detach()
        shape, strides = ([evaluate_integer(size, call) for size in sizes] for sizes in (self.shape, self.strides))
        return base.as_strided(shape, strides, base.storage_offset() + evaluate_integer(self.offset, call))

    # Metadata

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def is_cpu(self) -> bool:
        return self.device.type == "cpu"

    @property
    def is_cuda(self) -> bool:
        return self.device.type == "cuda"

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point

    def is_complex(self) -> bool:
        return self.dtype.is_complex

    def dim(self) -> int:
        return len(self.shape)

    def numel(self) -> int:
        return math.prod(self.shape)

    @overload
    def stride(self) -> Shape: ...
    @overload
    def stride(self, dim: int) -> int: ...
    def stride(self, dim: int | None = None) -> Shape | int:
        return self.strides if dim is None else self.strides[dim]

    def is_contiguous(self) -> bool:
        dims = zip(self.shape, self.strides, compute_contiguous_strides(self.shape), strict=True)
        return all(stride == expected or size == 1 for size, stride, expected in dims)

    # Allocations and writes

    def new_empty(self, shape: int | Sequence[int], *, dtype: torch.dtype | None = None) -> "SymTensor":
        sizes = tuple(shape) if isinstance(shape, Sequence) else (shape,)
        return self.new_empty_strided(sizes, compute_contiguous_strides(sizes), dtype=dtype)

    def new_empty_strided(
        self, shape: Sequence[int], strides: Sequence[int], *, dtype: torch.dtype | None = None
    ) -> "SymTensor":
        dtype, get_register = dtype or self.dtype, self.trace.program.get_register
        allocation = list(map(get_register, shape)), list(map(get_register, strides)), dtype, self.device
        return SymTensor(self.trace, Buffer(None, allocation), dtype, self.device, tuple(shape), tuple(strides))

    def contiguous(self) -> "SymTensor":
        return self if self.is_contiguous() else self.new_empty(self.shape).copy_(self)

    def copy_(self, source: "SymTensor") -> Self:
        self.locate_data()
        source.locate_data()
        self.trace.launches.append(lambda call: self.materialize(call).copy_(source.materialize(call)))
        return self

    def fill_(self, value: float) -> Self:
        self.locate_data()
        self.trace.launches.append(lambda call: self.materialize(call).fill_(value))
        return self

    def zero_(self) -> Self:
        return self.fill_(0)

    # Views

    def as_strided(self, shape: Sequence[int], strides: Sequence[int]) -> Self:
        return dataclasses.replace(self, shape=tuple(shape), strides=tuple(strides))

    def permute(self, *dims: int) -> Self:
        return self.as_strided([self.shape[dim] for dim in dims], [self.strides[dim] for dim in dims])

    def unsqueeze(self, dim: int) -> Self:
        dim %= self.dim() + 1
        shape, strides = list(self.shape), list(self.strides)
        strides.insert(dim, shape[dim] * strides[dim] if dim < len(shape) else 1)
        shape.insert(dim, 1)
        return self.as_strided(shape, strides)

    def flatten(self) -> "SymTensor":
        return self.contiguous().as_strided([self.numel()], [1])

    def unflatten(self, dim: int, sizes: tuple[int, int]) -> Self:
        size, stride = self.shape[dim], self.stride()[dim]
        if math.prod(sizes) != size:
            raise ValueError(f"sizes must multiply to {size}, the size of dimension {dim}, got {sizes}")
        shape, strides = list(self.shape), list(self.stride())
        shape[dim : dim + 1], strides[dim : dim + 1] = sizes, (stride * sizes[1], stride)
        return self.as_strided(shape, strides)

    def chunk(self, count: int, dim: int) -> list[Self]:
        """Split into `count` views of equal size."""
        shape = list(self.shape)
        if shape[dim] % count != 0:
            raise ValueError(f"the size of dimension {dim} must be a multiple of {count}, got {shape[dim]}")
        shape[dim] //= count
        offsets = [self.offset + shape[dim] * self.strides[dim] * index for index in range(count)]
        return [dataclasses.replace(self, shape=tuple(shape), offset=offset) for offset in offsets]

    def expand(self, shape: Sequence[int]) -> Self:
        sizes, strides = [1] * (len(shape) - self.dim()) + list(self.shape), list(self.strides)
        for dim in reversed(range(len(shape))):
            if len(strides) < len(shape) - dim:  # a new dimension
                strides.insert(0, shape[dim + 1] * strides[0] if strides else 0)
            if sizes[dim] != shape[dim]:
                if sizes[dim] != 1:
                    raise ValueError(f"the tensor must broadcast to shape {tuple(shape)}, got {self.shape}")
                strides[dim - len(shape)] = 0
        return self.as_strided(shape, strides)


def compute_contiguous_strides(shape: Sequence[int]) -> Shape:
    strides = [1] * len(shape)
    for dim in reversed(range(len(shape) - 1)):
        strides[dim] = strides[dim + 1] * sym_max(shape[dim + 1], 1)
    return tuple(strides)


def evaluate_integer(value: int | SymInt, call: native.Call) -> int:
    return call.get_register(value.register) if isinstance(value, SymInt) else value
