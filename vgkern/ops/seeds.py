"""Dropout seeds. Each call of an op consumes one from torch's default generator for the device.

torch.manual_seed, activation checkpointing and CUDA graphs therefore behave as they do for torch's dropout.
"""

import torch
from torch import Tensor

from vgkern.ops.extension import native

# An int64 scalar on the device, or the same value as a Python int. Its lowest bit is never used.
Seed = Tensor | int | None

# Triton specializes all odd integers in this range identically, so a new seed never causes a recompilation.
_SEED_MIN, _SEED_END = 2**32, 2**62
_PHILOX_INCREMENT = 4
# torch 2.11 has no philox_state. Its set_offset is not atomic with get_offset, and it resets cuDNN's RNN dropout state,
# which makes nn.LSTM synchronize at every step.
_HAS_PHILOX_STATE = hasattr(torch.Generator, "philox_state")


def generate_device_seed(device: torch.device) -> Tensor:
    return torch.randint(_SEED_MIN, _SEED_END, (), device=device)


def generate_seed(like: Tensor) -> Seed:
    """Return the same seed as generate_device_seed(like.device), with no kernel launch if possible."""
    device = like.device
    if not (like.is_cuda and _HAS_PHILOX_STATE):
        return torch.randint(_SEED_MIN, _SEED_END, (), device=device)
    if device.index != torch.cuda.current_device():
        with torch.cuda.device(device):
            return generate_seed(like)
    if torch.cuda.is_current_stream_capturing():  # each replay needs a new seed, which only a kernel can generate
        return generate_device_seed(device)
    return generate_host_seed(torch.cuda.default_generators[device.index])


def generate_host_seed(generator: torch.Generator) -> int:
    """Atomically reserve one Philox counter value of a CUDA generator, and compute its output on the host."""
    seed, offset, _ = generator.philox_state(_PHILOX_INCREMENT)
    bits = native.compute_philox_bits(seed.item() % 2**64, offset.item() % 2**64)  # type: ignore[arg-type]
    return _SEED_MIN + bits % (_SEED_END - _SEED_MIN) | 1
