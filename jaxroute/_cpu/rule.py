"""Translates a rule's jaxpr into plain data, from which its kernel is emitted."""

import math
from typing import Any, NamedTuple

import numpy as np

from jaxroute._core.jaxprs import COPIES, Equation, called_jaxpr, walk
from jaxroute._cpu.memory import DTYPES
from jaxroute._cpu.operations import REDUCTIONS, can_emit


class UntranslatableError(Exception):
    """The rule needs something that kernels don't have."""


class Instruction(NamedTuple):
    """One value: a scalar, or a row with one entry for each column."""

    name: str
    dtype: str
    is_row: bool
    operands: tuple[int, ...] = ()
    """Positions of earlier instructions."""
    option: int = 0
    """Which argument or float this is, the bits of a constant, or an exponent."""


class Translation(NamedTuple):
    """A rule. Its float32 literals are data, so that one kernel serves every learning rate."""

    instructions: list[Instruction]
    results: list[int]
    floats: list[Any]


_RENAMES = COPIES | {
    "reshape",
    "squeeze",
    "copy",
    "stop_gradient",
    "real",
    "conj",
    "broadcast_in_dim",
}


def translate(jaxpr: Any, width: int) -> Translation:
    """Every value must have one entry, or `width` in the order of the row's columns."""
    instructions: list[Instruction] = []
    floats: list[Any] = []

    def add(name: str, aval: Any, operands: Any = (), option: int = 0) -> int:
        size = math.prod(aval.shape)
        if size not in (1, width) or str(aval.dtype) not in DTYPES:
            raise UntranslatableError
        instructions.append(Instruction(name, str(aval.dtype), size > 1, tuple(operands), option))
        return len(instructions) - 1

    def constant(value: Any, aval: Any) -> int:
        if math.prod(aval.shape) != 1 or str(aval.dtype) not in DTYPES:
            raise UntranslatableError
        value = np.asarray(value, aval.dtype).ravel()
        if aval.dtype == np.float32:
            floats.append(value[0])
            return add("float", aval, option=len(floats) - 1)
        return add("constant", aval, option=int(value.view(f"u{value.itemsize}")[0]))

    def apply(eqn: Equation, operands: list[int]) -> list[int]:
        if body := called_jaxpr(eqn, drop_rules=True):
            return walk(body, operands, apply, constant)
        name, aval = eqn.primitive.name, eqn.outvars[0].aval
        size, long_axes = math.prod(aval.shape), [k for k, n in enumerate(aval.shape) if n > 1]
        keeps_order = name in _RENAMES and not (name == "reshape" and eqn.params["dimensions"])
        if keeps_order or name in REDUCTIONS or (name == "transpose" and len(long_axes) < 2):
            if math.prod(eqn.invars[0].aval.shape) == size:
                return operands[:1]
            dtype = str(aval.dtype)
            if name in REDUCTIONS and not can_emit(REDUCTIONS[name], [dtype], dtype, is_row=True):
                raise UntranslatableError
            return [add(name if name in REDUCTIONS else "spread", aval, operands)]
        if name == "iota" and long_axes == [eqn.params["dimension"]] and aval.dtype.kind in "iu":
            return [add("column", aval)]
        if name == "iota" and aval.shape[eqn.params["dimension"]] == 1 and size == 1:
            return [constant(0, aval)]
        dtypes = [instructions[k].dtype for k in operands]
        if len(eqn.outvars) != 1 or not can_emit(name, dtypes, str(aval.dtype), size > 1):
            raise UntranslatableError
        return [add(name, aval, operands, eqn.params.get("y", 0))]

    arguments = [add("argument", aval, option=k) for k, aval in enumerate(jaxpr.in_avals)]
    results = walk(jaxpr, arguments, apply, constant)
    return Translation(instructions, results, floats)
