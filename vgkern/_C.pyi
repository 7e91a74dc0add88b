from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch

MAX_DIMS: int
COMPILER: str
OPENMP: bool
HAS_DLPACK_EXCHANGE_API: bool
POINTER_ALIGNMENT: int
CUDA_VERSION: str | None
CUDA_MAX_BLOCKS: int
CUDA_MAX_MATCHING_SIZE: int

class Plan:
    def __init__(
        self,
        *,
        instructions: Sequence[tuple[str, int, int]],
        settings: Sequence[tuple[Callable[[], object], object]],
        empty_strided: Callable[..., torch.Tensor],
        allocations: Sequence[tuple[list[int], list[int], torch.dtype, torch.device]],
        launches: Sequence[Callable[[Call], object]],
        results_type: type,
        result_indices: Sequence[int],
        options: object,
        needs_conversion: bool,
    ) -> None: ...

class Call:
    @property
    def options(self) -> Any: ...
    @property
    def needs_conversion(self) -> bool: ...
    def count_buffers(self) -> int: ...
    def get_buffer(self, index: int, /) -> Any: ...
    def get_register(self, index: int, /) -> int: ...
    def run(self) -> Any: ...

class DirectLaunch:
    def __init__(
        self,
        *,
        function: int,
        owner: object,
        grid: Sequence[int],
        thread_count: int,
        shared_bytes: int,
        params: Sequence[object],
        get_stream: Callable[[], int],
    ) -> None: ...
    def run(self, call: Call, /) -> bool: ...

def lookup_plan(cache: Mapping[Any, tuple[Plan, ...]], key: Hashable, /, *arguments: object) -> Call | None: ...
def get_signature(*arguments: object) -> bytes | None: ...
def compute_philox_bits(seed: int, offset: int) -> int: ...
def get_instruction_sets() -> list[str]: ...
def use_instruction_set(name: str, /) -> None: ...
def get_active_instruction_set() -> str: ...
def get_cuda_launch_error(device: int, stream: int, /) -> str: ...

# The kernels are resolved by name: see launch_extension in ops/plans.py.
def __getattr__(name: str) -> Any: ...
