"""JAX's element-wise primitives as LLVM instructions, on scalars or vectors."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from jaxroute._cpu.memory import DTYPES, call_llvm, constant_like, decode, encode, shaped_like

Emitter = Callable[..., Any]
"""`emit(builder, *operands)`."""


def _instruction(name: str, *leading: Any) -> Emitter:
    return lambda builder, *operands: getattr(builder, name)(*leading, *operands)


def _intrinsic(name: str) -> Emitter:
    return lambda builder, *operands: call_llvm(builder, name, operands[0].type, *operands)


def _comparisons(instruction: str) -> dict[str, Emitter]:
    symbols = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
    return {name: _instruction(instruction, symbol) for name, symbol in symbols.items()}


def _shift(instruction: str) -> Emitter:
    def emit(builder: Any, x: Any, amount: Any) -> Any:
        # XLA defines a shift by the whole width or more, and LLVM doesn't.
        width = constant_like(x, getattr(x.type, "element", x.type).width)
        shifted = getattr(builder, instruction)(x, amount)
        return builder.select(
            builder.icmp_unsigned("<", amount, width), shifted, constant_like(x, 0)
        )

    return emit


def _sign(builder: Any, x: Any) -> Any:
    unit = call_llvm(builder, "copysign", x.type, constant_like(x, 1), x)
    return builder.select(builder.fcmp_ordered("!=", x, constant_like(x, 0)), unit, x)


def _is_finite(builder: Any, x: Any) -> Any:
    return builder.fcmp_ordered("<", _FLOAT["abs"](builder, x), constant_like(x, float("inf")))


# For vectors these would be one call of the C library for each lane, which XLA beats.
_SCALAR_ONLY = ("exp", "exp2", "log", "pow", "sin", "cos")
_FLOAT: dict[str, Emitter] = {
    **{name: _instruction(f"f{name}") for name in ("add", "sub", "mul", "div", "neg")},
    **{name: _intrinsic(name) for name in ("sqrt", "floor", "ceil", *_SCALAR_ONLY)},
    **{"abs": _intrinsic("fabs"), "max": _intrinsic("maximum"), "min": _intrinsic("minimum")},
    **_comparisons("fcmp_ordered"),
    "ne": _instruction("fcmp_unordered", "!="),
    "square": lambda builder, x: builder.fmul(x, x),
    "rsqrt": lambda builder, x: builder.fdiv(constant_like(x, 1), _FLOAT["sqrt"](builder, x)),
    "clamp": lambda b, low, x, high: _FLOAT["min"](b, _FLOAT["max"](b, low, x), high),
    "sign": _sign,
    "is_finite": _is_finite,
}
_BITS = {"and": _instruction("and_"), "or": _instruction("or_")}
_BITS |= {"xor": _instruction("xor"), "not": _instruction("not_")}
_INTEGER = {name: _instruction(name) for name in ("add", "sub", "mul", "neg")} | _BITS
_INTEGER |= {"shift_left": _shift("shl"), "shift_right_logical": _shift("lshr")}
_BY_KIND = {
    "f": _FLOAT,
    "b": _BITS | _comparisons("icmp_unsigned") | {"max": _BITS["or"], "min": _BITS["and"]},
    "i": _INTEGER
    | _comparisons("icmp_signed")
    | {"max": _intrinsic("smax"), "min": _intrinsic("smin")},
    "u": _INTEGER
    | _comparisons("icmp_unsigned")
    | {"max": _intrinsic("umax"), "min": _intrinsic("umin")},
}
REDUCTIONS = {f"reduce_{name}": name for name in ("max", "min", "and", "or")}
REDUCTIONS |= {"reduce_sum": "add", "reduce_prod": "mul"}


def _kind(dtype: str) -> str:
    return "f" if "float" in dtype else dtype[0]


def can_emit(name: str, operand_dtypes: Sequence[str], dtype: str, is_row: bool) -> bool:
    """Whether `emit` knows this primitive."""
    if not operand_dtypes or (is_row and name in _SCALAR_ONLY):
        return False
    first = operand_dtypes[0]
    if name == "bitcast_convert_type":
        return dtype in DTYPES and DTYPES[first][2] == DTYPES[dtype][2]
    if name == "integer_pow":
        return _kind(first) == "f"
    is_plain = name in _BY_KIND[_kind(first)] and len(set(operand_dtypes)) == 1
    return is_plain or name in ("convert_element_type", "select_n")


def emit(
    builder: Any, name: str, operands: Sequence[Any], source: str, dtype: str, exponent: int = 0
) -> Any:
    """`source` is the first operand's dtype. 16-bit floats are held as float32, already rounded."""
    x = operands[0]
    if name == "bitcast_convert_type":
        stored = builder.bitcast(encode(builder, x, source), shaped_like(x, DTYPES[dtype][0]))
        return decode(builder, stored, dtype)
    if name == "select_n":
        result = operands[1]
        for k, case in enumerate(operands[2:], 1):
            result = builder.select(
                builder.icmp_unsigned("==", x, constant_like(x, k)), case, result
            )
        return result
    if name == "convert_element_type":
        result = _convert(builder, x, source, dtype)
    elif name == "integer_pow":
        result = _power(builder, x, exponent)
    else:
        result = _BY_KIND[_kind(source)][name](builder, *operands)
    return decode(builder, encode(builder, result, dtype), dtype)


def _power(builder: Any, x: Any, exponent: int) -> Any:
    if exponent < 0:
        return builder.fdiv(constant_like(x, 1), _power(builder, x, -exponent))
    if exponent < 2:
        return x if exponent else constant_like(x, 1)
    half = _power(builder, x, exponent // 2)
    return functools.reduce(builder.fmul, [half, half, x][: 2 + exponent % 2])


def _convert(builder: Any, x: Any, source: str, dtype: str) -> Any:
    before, after, result = _kind(source), _kind(dtype), shaped_like(x, DTYPES[dtype][1])
    if after == "b":
        return _BY_KIND[before]["ne"](builder, x, constant_like(x, 0))
    if result == x.type:
        return x
    grows = DTYPES[dtype][2] > DTYPES[source][2]
    if before == after == "f":
        return (builder.fpext if grows else builder.fptrunc)(x, result)
    if before == "f":
        return call_llvm(builder, "fptosi.sat" if after == "i" else "fptoui.sat", result, x)
    if after == "f":
        return (builder.sitofp if before == "i" else builder.uitofp)(x, result)
    if not grows:
        return builder.trunc(x, result)
    return (builder.sext if before == "i" else builder.zext)(x, result)
