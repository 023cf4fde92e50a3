"""Proves that an optimizer gives the touched rows the same update without the other rows.

The optimizer is traced twice, on whole tables and on their touched rows, and the two jaxprs are
read side by side. An axis whose length differs is a row axis. Rows may meet only in a sum or a test
to which the untouched ones contribute nothing, and no constant may depend on the number of rows.
Unlike a trial run, this doesn't depend on what a threshold or a schedule happens to let through.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn, Literal

from jaxroute.sparse._interpreter import open_jaxpr

Fill = float | None
"""What a value is on every untouched row, if that is known."""


class NotRowWiseError(Exception):
    """The argument says how rows get mixed."""


def _same(x: float) -> float:
    return x


# Element-wise primitives whose result on an untouched row is worth following.
FOLDED: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["convert_element_type", "copy", "conj", "real", "stop_gradient"], _same),
    **dict.fromkeys(["reshard", "sharding_constraint", "pvary", "broadcast_in_dim"], _same),
    **dict.fromkeys(["abs", "neg", "sign", "sqrt", "square", "tanh"], lambda x: None if x else 0.0),
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "max": max, "min": min},
    **{"eq": np.equal, "ne": np.not_equal, "and": min, "or": max, "is_finite": np.isfinite},
    **{"not": np.logical_not, "imag": lambda x: 0.0},
}
ELEMENT_WISE = {
    *FOLDED,
    *[
        "add_any",
        "atan2",
        "bitcast_convert_type",
        "cbrt",
        "ceil",
        "clamp",
        "complex",
        "cos",
        "div",
        "erf",
        "erf_inv",
        "exp",
    ],
    *[
        "expm1",
        "floor",
        "ge",
        "gt",
        "integer_pow",
        "le",
        "log",
        "log1p",
        "logistic",
        "lt",
        "nextafter",
        "pow",
        "rem",
        "round",
    ],
    *["reduce_precision", "rsqrt", "select_n", "shift_left", "shift_right_logical", "sin", "xor"],
    *["random_bits", "squeeze", "transpose", "reshape"],
}
NEUTRAL_FILL = {"reduce_sum": 0.0, "reduce_or": 0.0, "reduce_and": 1.0}
CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2", "cond"}
DEPENDS_ON_SIZE = "it depends on the number of rows, as a mean over a table or a rule by size does"


def check_row_wise(whole: Any, touched: Any, fills: Sequence[Fill]) -> bool:
    """Raises, or says whether the touched rows must be seen together, as by a norm."""
    meetings: list[JaxprEqn] = []
    _check_jaxpr(whole, touched, fills, meetings)
    return bool(meetings)


def _check_jaxpr(
    whole: Any, touched: Any, fills: Sequence[Fill], meetings: list[JaxprEqn]
) -> list[Fill]:
    """Takes the fills of the jaxprs' inputs and returns those of their outputs."""
    (whole, constants), (touched, other_constants) = open_jaxpr(whole), open_jaxpr(touched)
    if len(whole.eqns) != len(touched.eqns) or len(constants) != len(other_constants):
        raise NotRowWiseError(DEPENDS_ON_SIZE)
    if list(map(np.shape, constants)) != list(map(np.shape, other_constants)):
        raise NotRowWiseError("it holds a constant with one entry for each row")
    known: dict[Any, Fill] = dict(zip(whole.invars, fills, strict=True))

    def fill_of(atom: Any, twin: Any) -> Fill:
        if not isinstance(atom, Literal):
            return known.get(atom)
        if not isinstance(twin, Literal) or not np.array_equal(atom.val, twin.val, equal_nan=True):
            raise NotRowWiseError(DEPENDS_ON_SIZE)
        return float(atom.val) if np.ndim(atom.val) == 0 and np.isrealobj(atom.val) else None

    for eqn, twin in zip(whole.eqns, touched.eqns, strict=True):
        if eqn.primitive is not twin.primitive or len(eqn.invars) != len(twin.invars):
            raise NotRowWiseError(DEPENDS_ON_SIZE)
        operands = list(map(fill_of, eqn.invars, twin.invars))
        known.update(zip(eqn.outvars, _check_equation(eqn, twin, operands, meetings), strict=True))
    return list(map(fill_of, whole.outvars, touched.outvars))


def _row_axes(var: Any, twin: Any) -> list[int]:
    if var.aval.ndim != twin.aval.ndim:
        raise NotRowWiseError(DEPENDS_ON_SIZE)
    return [axis for axis, size in enumerate(var.aval.shape) if size != twin.aval.shape[axis]]


def _check_equation(
    eqn: JaxprEqn, twin: JaxprEqn, fills: list[Fill], meetings: list[JaxprEqn]
) -> list[Fill]:
    name = eqn.primitive.name
    if name in CALLS:
        key = next(key for key in ("branches", "jaxpr", "call_jaxpr") if key in eqn.params)
        bodies = [e.params[key] if name == "cond" else [e.params[key]] for e in (eqn, twin)]
        inputs = fills[1:] if name == "cond" else fills
        results = [_check_jaxpr(a, b, inputs, meetings) for a, b in zip(*bodies, strict=True)]
        return [_common(each) for each in zip(*results, strict=True)]

    row_axes = list(map(_row_axes, eqn.invars, twin.invars))
    has_rows = any(row_axes) or any(map(_row_axes, eqn.outvars, twin.outvars))
    if name.startswith("reduce_") and "axes" in eqn.params:
        neutral = fills[0] is not None and fills[0] == NEUTRAL_FILL.get(name)
        if not set(row_axes[0]) & set(eqn.params["axes"]):
            return [fills[0] if neutral and has_rows else None]
        if not neutral:
            raise NotRowWiseError(f"its `{name}` over a table would count the untouched rows")
        meetings.append(eqn)
        return [None]
    if has_rows and name == "random_bits":
        # Drawn chunk by chunk, noise would repeat.
        meetings.append(eqn)
    if has_rows and name not in ELEMENT_WISE:
        raise NotRowWiseError(f"it applies `{name}` to a whole table")
    if (
        name == "reshape"
        and row_axes[0] == [0]
        and _row_axes(eqn.outvars[0], twin.outvars[0]) != [0]
    ):
        raise NotRowWiseError("it reshapes a table across its rows")
    return [_fold(eqn, fills, row_axes)] * len(eqn.outvars)


def _common(fills: Sequence[Fill]) -> Fill:
    return fills[0] if len(set(fills)) == 1 else None


def _fold(eqn: JaxprEqn, fills: list[Fill], row_axes: list[list[int]]) -> Fill:
    name = eqn.primitive.name
    if name in FOLDED and None not in fills:
        fill = FOLDED[name](*fills)
        return None if fill is None else float(fill)
    if name == "select_n":
        return _common(fills[1:]) if fills[0] is None else fills[1 + int(fills[0])]
    if name == "integer_pow" and eqn.params["y"] > 0 and fills == [0.0]:
        return 0.0
    # Zero stays zero under a factor that all rows share. A row's own factor might be infinite.
    if name in ("mul", "div") and fills[0] == 0 and not row_axes[1]:
        return 0.0
    if name == "mul" and fills[1] == 0 and not row_axes[0]:
        return 0.0
    return None
