"""A Triton driver without a GPU. Launches on CPU tensors compile for a chosen architecture and do not run.

It replaces Triton's driver for the whole process.
"""

import re
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import triton
from triton.backends.compiler import GPUTarget

KIB = 1024
# Maximum opt-in shared memory per block: CUDA C++ Programming Guide, "Technical Specifications per Compute Capability".
SHARED_MEMORY = {80: 163 * KIB, 86: 99 * KIB, 89: 99 * KIB, 90: 227 * KIB, 100: 227 * KIB, 120: 99 * KIB}
GRID_LIMITS = (2**31 - 1, 65535, 65535)


@dataclass(frozen=True)
class Launch:
    name: str
    cubin: bytes
    shared_bytes: int
    num_warps: int
    constants: dict[str, Any]


class OfflineDriver:
    def __init__(self) -> None:
        self.architecture = 90
        self.launches: list[Launch] = []
        self.utils = self
        self._cubins: list[bytes] = []
        triton.runtime.driver.set_active(self)

    def get_current_device(self) -> int:
        return self.architecture  # Triton caches compiled kernels by device

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.architecture, 32)

    def get_device_properties(self, device: int) -> dict[str, int]:
        return {"max_shared_mem": SHARED_MEMORY[device]}

    def load_binary(self, name: str, cubin: bytes, *_: Any) -> tuple[int, int, int, int, int]:
        """Return (module, function, registers, spills, max threads per block). The function is the cubin's index."""
        self._cubins.append(cubin)
        return 1, len(self._cubins) - 1, 0, 0, 1024

    def unload_module(self, module: int) -> None:
        pass

    def launcher_cls(self, source: Any, metadata: Any) -> Callable[..., None]:
        constants = {source.fn.arg_names[path[0]]: value for path, value in source.constants.items() if len(path) == 1}

        def launch(x: int, y: int, z: int, stream: int, function: int, *_: Any) -> None:
            if not all(0 < size <= limit for size, limit in zip((x, y, z), GRID_LIMITS, strict=True)):
                raise ValueError(f"{metadata.name} has grid={x, y, z}, expected sizes from 1 to {GRID_LIMITS}")
            self.launches.append(
                Launch(metadata.name, self._cubins[function], metadata.shared, metadata.num_warps, constants)
            )

        return launch


@dataclass(frozen=True)
class MachineCode:
    register_count: int
    stack_bytes: int
    opcodes: list[str]
    loops: list[list[str]]  # the opcodes of each loop that holds a matrix instruction, in address order

    def count(self, pattern: str) -> int:
        return sum(bool(re.match(pattern, opcode)) for opcode in self.opcodes)


MATRIX_OPCODE = r"HMMA|HGMMA|UTC\w*MMA"
_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+\s+)?([A-Z][\w.]*)([^;]*);")


def disassemble(cubin: bytes) -> MachineCode:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        usage, listing = (
            subprocess.check_output(
                [triton.knobs.nvidia.cuobjdump.path, flag, file.name], text=True, stderr=subprocess.DEVNULL
            )
            for flag in ("-res-usage", "-sass")
        )
    instructions = [(int(address, 16), opcode, operands) for address, opcode, operands in _INSTRUCTION.findall(listing)]
    loops = []
    for address, opcode, operands in instructions:
        if opcode.startswith("BRA") and (start := int(re.findall(r"0x\w+", operands)[-1], 16)) < address:
            body = [name for instruction_address, name, _ in instructions if start <= instruction_address <= address]
            if any(re.match(MATRIX_OPCODE, name) for name in body):
                loops.append(body)
    resource_usage = dict(re.findall(r"(REG|STACK):(\d+)", usage))
    return MachineCode(
        int(resource_usage["REG"]), int(resource_usage["STACK"]), [opcode for _, opcode, _ in instructions], loops
    )
