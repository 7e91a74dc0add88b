"""Detects memory errors and data races of Triton kernels in the interpreter.

Every access must address an element of a tensor argument; the gaps of a strided view are out of bounds. An element that
a launch writes may be accessed only by the program that writes it, and only after a barrier, so the result is
independent of the order of programs and threads. TF32 products truncate their operands as on a GPU.
"""

import contextlib
import functools
from unittest import mock

import numpy as np
import torch
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter

OUT_OF_BOUNDS, UNACCESSED, READ, WRITTEN = range(4)  # a larger state is WRITTEN + the epoch of the write


class ShadowMemory:
    """Access state of each storage element of one launch's tensor arguments."""

    def __init__(self, arguments):
        self.storages = {}
        self.epoch = self.program_start_epoch = 0  # each barrier and each new program starts an epoch
        for tensor in _iterate_tensors(arguments):
            storage = tensor.untyped_storage()
            key = storage.data_ptr(), tensor.element_size()
            if key not in self.storages:
                self.storages[key] = np.zeros(storage.nbytes() // tensor.element_size(), np.int32)
            offset_states = self.storages[key][tensor.storage_offset() :]
            byte_strides = [stride * offset_states.itemsize for stride in tensor.stride()]
            np.lib.stride_tricks.as_strided(offset_states, tensor.shape, byte_strides)[...] = UNACCESSED

    def record_access(self, pointers, mask, action):
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)].astype(np.int64)
        if addresses.size == 0:
            return
        states, elements = self._resolve_addresses(addresses)
        previous_states = states[elements]
        if (previous_states == OUT_OF_BOUNDS).any():
            raise IndexError("out of bounds: the address is between the elements of a strided argument")
        write_epochs = previous_states[previous_states >= WRITTEN] - WRITTEN
        is_ordered = (write_epochs >= self.program_start_epoch) & (write_epochs < self.epoch)
        if not is_ordered.all() or (action == WRITTEN and (previous_states == READ).any()):
            raise RuntimeError("race: a written element is accessed by another program, or without a barrier")
        states[elements] = WRITTEN + self.epoch if action == WRITTEN else np.maximum(previous_states, READ)
        if action == WRITTEN and np.unique(elements).size < elements.size:
            raise RuntimeError("race: one store writes an element twice")

    def _resolve_addresses(self, addresses):
        for (start, element_bytes), states in self.storages.items():
            if start <= addresses.min() and addresses.max() < start + states.size * element_bytes:
                return states, (addresses - start) // element_bytes
        raise IndexError("out of bounds: the address is outside every tensor argument")


def _iterate_tensors(value):
    if isinstance(value, torch.Tensor) and value.numel():
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _iterate_tensors(item)


@contextlib.contextmanager
def guard_interpreter():
    executor, builder = interpreter.GridExecutor, interpreter.InterpreterBuilder
    launch, load, store = executor.__call__, builder.create_masked_load, builder.create_masked_store
    set_grid_idx, shadow_memory = builder.set_grid_idx, None

    def launch_with_checks(self, *args, **kwargs):
        nonlocal shadow_memory
        shadow_memory = ShadowMemory([*args, *kwargs.values()])
        # Patched per launch, to wrap the create_dot that vgkern installs for its launches.
        with mock.patch.object(
            builder, "create_dot", functools.partialmethod(compute_truncated_dot, builder.create_dot)
        ):
            return launch(self, *args, **kwargs)

    def load_with_checks(self, pointers, mask, other, *args, **kwargs):
        shadow_memory.record_access(pointers, mask, READ)
        if other is None and not mask.data.all():
            raise RuntimeError("undefined: a masked load has no `other`")
        return load(self, pointers, mask, other, *args, **kwargs)

    def store_with_checks(self, pointers, value, mask, *args, **kwargs):
        shadow_memory.record_access(pointers, mask, WRITTEN)
        return store(self, pointers, value, mask, *args, **kwargs)

    def start_program(self, *indices):
        shadow_memory.epoch = shadow_memory.program_start_epoch = shadow_memory.epoch + 1
        set_grid_idx(self, *indices)

    def record_barrier(self):
        shadow_memory.epoch += 1

    def compute_truncated_dot(self, dot, left, right, accumulator, precision, *args):
        if precision.name == "TF32" and left.data.dtype == np.float32:
            left, right = (
                interpreter.TensorHandle((x.data.view(np.int32) & -0x2000).view(np.float32), x.dtype)
                for x in (left, right)
            )
        return dot(self, left, right, accumulator, precision, *args)

    with (
        mock.patch.object(executor, "__call__", launch_with_checks),
        mock.patch.multiple(builder, create_masked_load=load_with_checks, create_masked_store=store_with_checks),
        mock.patch.multiple(builder, set_grid_idx=start_program, create_barrier=record_barrier),
        # Outside debug mode Triton discards these overflow checks, after spending a third of the time on them.
        mock.patch.object(TritonSemantic, "binary_op_sanitize_overflow_impl", lambda *_: None),
    ):
        yield
