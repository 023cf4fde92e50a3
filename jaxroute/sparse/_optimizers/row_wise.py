"""Proves that an optimizer gives the touched rows the same update without the other rows.

The proof reads the optimizer's trace on whole tables, so every constant and every choice by size is
that of dense training. It follows the axis that counts rows through each step. Rows may meet only
in a sum or a test to which the untouched ones contribute nothing. Unlike a trial run, this doesn't
depend on what a threshold or a schedule happens to let through.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxroute._core.jaxprs import COPIES
from jaxroute.sparse._optimizers.graph import Step, Value
from jaxroute.sparse._optimizers.row_steps import REDUCTIONS, operand_axes


class NotRowWiseError(Exception):
    """The argument says how rows get mixed."""


class Rows(NamedTuple):
    """Says that a value has an entry for each row of a table, along `axis`."""

    table: int
    axis: int = 0


NEUTRAL = {"reduce_sum": 0, "reduce_or": False, "reduce_and": True}

# Element-wise steps whose result on an untouched row is worth following.
_FOLDED: dict[str, Callable[..., Any]] = {
    **dict.fromkeys([*COPIES, "convert_element_type", "broadcast_in_dim", "reshape"], np.asarray),
    **dict.fromkeys(["squeeze", "transpose", "conj", "real"], np.asarray),
    **dict.fromkeys(["abs", "neg", "sign", "sqrt", "square", "tanh"], lambda x: None if x else 0),
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "max": np.maximum, "min": np.minimum},
    **{"eq": np.equal, "ne": np.not_equal, "lt": np.less, "gt": np.greater},
    **{"le": np.less_equal, "ge": np.greater_equal, "is_finite": np.isfinite, "imag": lambda x: 0},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "not": np.invert},
}


def follow_rows(
    steps: Sequence[Step], inputs: dict[Value, Rows], gradients: Iterable[Value]
) -> dict[Value, Rows]:
    """Returns every value that is made from the rows of `inputs`, or raises."""
    rows = dict(inputs)
    # What a value is on every untouched row, where that is known.
    untouched = {gradient: np.zeros((), gradient.aval.dtype) for gradient in gradients}
    for step in steps:
        fills = [untouched.get(x, x.literal) for x in step.operands]
        own = [rows.get(x) for x in step.operands]
        if step.name in REDUCTIONS and own[0] and own[0].axis in step.eqn.params["axes"]:
            if not _is_neutral(step, fills[0]):
                raise NotRowWiseError(
                    f"its `{step.name}` over a table would count the untouched rows"
                )
            continue
        if any(own):
            rows[step.results[0]] = _rows_of_result(step, own)
        with np.errstate(all="ignore"):
            if (fill := _fold(step, fills, own)) is not None and np.isrealobj(fill):
                untouched[step.results[0]] = np.asarray(fill).astype(step.results[0].aval.dtype)
            elif fill == 0:
                untouched[step.results[0]] = np.zeros((), step.results[0].aval.dtype)
    return rows


def _rows_of_result(step: Step, own: list[Rows | None]) -> Rows:
    tables = {each.table for each in own if each}
    if len(tables) > 1:
        raise NotRowWiseError("it combines the rows of different tables")
    for axis in range(len(step.results[0].shape) if len(step.results) == 1 else 0):
        axes = operand_axes(step, axis)
        if axes and all(not each or each.axis == a for each, a in zip(own, axes, strict=True)):
            return Rows(tables.pop(), axis)
    raise NotRowWiseError(f"its `{step.name}` works across the rows of a table")


def _is_neutral(step: Step, fill: Any) -> bool:
    return fill is not None and step.name in NEUTRAL and bool(fill == NEUTRAL[step.name])


def _fold(step: Step, fills: list[Any], own: list[Rows | None]) -> Any:
    name, is_zero = step.name, [fill is not None and fill == 0 for fill in fills]
    if name in _FOLDED and all(fill is not None for fill in fills):
        return _FOLDED[name](*fills)
    if name == "select_n":
        cases = fills[1:] if fills[0] is None else [fills[1 + int(fills[0])]]
        return cases[0] if all(case is not None and case == cases[0] for case in cases) else None
    if name in REDUCTIONS:
        return fills[0] if _is_neutral(step, fills[0]) else None
    if name == "integer_pow":
        return 0 if is_zero[0] and step.eqn.params["y"] > 0 else None
    # Zero stays zero under a factor from elsewhere. A row's own factor might be infinite.
    if name in ("mul", "div") and is_zero[0] and not own[1]:
        return 0
    return 0 if name == "mul" and is_zero[1] and not own[0] else None
