"""Symbolic integers, with which a host function is traced once for all sizes and strides.

They work like torch.SymInt under torch.compile, without its sympy import. Arithmetic records an instruction. A
comparison returns its result for the traced call, and records a guard that later calls must pass. `int(x)` and
`hash(x)` guard on the exact value. csrc/python/shape_program.h evaluates the instructions on every call.
"""

import operator
from collections.abc import Callable
from typing import Any, cast

import torch

type Instruction = tuple[str, int, int]  # opcode and two operands; instruction i writes register i

_INT64_MIN, _INT64_MAX = -(2**63), 2**63 - 1


class ShapeProgram:
    """The instructions of one trace, each recorded once."""

    def __init__(self) -> None:
        self.registers: dict[Instruction, int] = {}

    def record(self, opcode: str, left: int, right: int = 0) -> int:
        return self.registers.setdefault((opcode, left, right), len(self.registers))

    def load_symbol(self, opcode: str, argument_index: int, dim: int, traced_value: int) -> int:
        """Return a SymInt for an "integer" argument, or for a "size" or "stride" of a tensor argument."""
        return cast(int, SymInt(self, self.record(opcode, argument_index, dim), traced_value))

    def get_register(self, value: "int | SymInt") -> int:
        if isinstance(value, SymInt):
            return value.register
        return self.record("constant", min(max(value, _INT64_MIN), _INT64_MAX))  # saturation preserves comparisons


def _make_operator(function: Callable[[int, int], int], *, reflected: bool = False) -> Callable[..., Any]:
    def apply(self: "SymInt", other: object) -> Any:
        if not isinstance(other, int | SymInt):
            return NotImplemented
        return self.apply(function, other, self) if reflected else self.apply(function, self, other)

    return apply


def _make_comparison(opcode: str, negated_opcode: str, *, reflected: bool = False) -> Callable[..., Any]:
    """Return a comparison method that records a guard.

    `left opcode right` is false exactly when `right negated_opcode left` is true.
    """

    def compare(self: "SymInt", other: object) -> Any:
        if not isinstance(other, int | SymInt):
            return NotImplemented
        left, right = (other, self) if reflected else (self, other)
        result = getattr(operator, opcode)(_get_traced_value(left), _get_traced_value(right))
        registers = self.program.get_register(left), self.program.get_register(right)
        if registers[0] != registers[1]:
            self.program.record(*((opcode, *registers) if result else (negated_opcode, *registers[::-1])))
        return result

    return compare


class SymInt:
    """An integer that is computed from each call's sizes and strides. Host functions annotate it as int."""

    __slots__ = ("program", "register", "traced_value")

    def __init__(self, program: ShapeProgram, register: int, traced_value: int) -> None:
        self.program, self.register, self.traced_value = program, register, traced_value

    def apply(self, function: Callable[[int, int], int], left: "int | SymInt", right: "int | SymInt") -> "SymInt":
        if isinstance(right, int) and right == _RIGHT_IDENTITIES.get(function):
            return self
        register = self.program.record(function.__name__, *map(self.program.get_register, (left, right)))
        return SymInt(self.program, register, function(_get_traced_value(left), _get_traced_value(right)))

    # Addition and multiplication commute, so that `2 * x` and `x * 2` share a register.
    __add__ = __radd__ = _make_operator(operator.add)
    __mul__ = __rmul__ = _make_operator(operator.mul)
    __sub__, __rsub__ = _make_operator(operator.sub), _make_operator(operator.sub, reflected=True)
    __floordiv__, __rfloordiv__ = _make_operator(operator.floordiv), _make_operator(operator.floordiv, reflected=True)
    __mod__, __rmod__ = _make_operator(operator.mod), _make_operator(operator.mod, reflected=True)
    __or__, __rshift__ = _make_operator(operator.or_), _make_operator(operator.rshift)  # for triton.next_power_of_2
    __eq__, __ne__ = _make_comparison("eq", "ne"), _make_comparison("ne", "eq")
    __lt__, __gt__ = _make_comparison("lt", "le"), _make_comparison("lt", "le", reflected=True)
    __le__, __ge__ = _make_comparison("le", "lt"), _make_comparison("le", "lt", reflected=True)

    def __neg__(self) -> "SymInt":
        return 0 - self

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        self.program.record("eq", self.register, self.program.get_register(self.traced_value))
        return self.traced_value

    def __hash__(self) -> int:
        return hash(int(self))

    def __str__(self) -> str:
        return str(int(self))

    def __repr__(self) -> str:
        return repr(self.traced_value)  # no guard: it is for shapes in error messages


_RIGHT_IDENTITIES: dict[object, int] = {operator.add: 0, operator.sub: 0, operator.mul: 1, operator.floordiv: 1}


def _get_traced_value(value: int | SymInt) -> int:
    return value.traced_value if isinstance(value, SymInt) else value


def sym_min(left: int, right: int) -> int:
    """Return min(left, right) with no guard. It also takes torch's symbolic integers."""
    return _apply_without_guard(min, torch.sym_min, left, right)


def sym_max(left: int, right: int) -> int:
    """Return max(left, right) with no guard. It also takes torch's symbolic integers."""
    return _apply_without_guard(max, torch.sym_max, left, right)


def _apply_without_guard(
    function: Callable[..., int], torch_function: Callable[..., Any], left: int, right: int
) -> int:
    for operand in left, right:
        if isinstance(operand, SymInt):
            return cast(int, operand.apply(function, left, right))
    return torch_function(left, right)
