"""Checks of the options that ops take."""

import functools
import operator
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np

from jaxroute._core.arrays import refuse_masked


def static_int(op: str, name: str, value: Any) -> int:
    """Returns `value` as a Python int, which is what jit's cache may be keyed on."""
    if isinstance(value, jax.core.Tracer):
        raise TypeError(
            f"{op}: {name} must be known at trace time, but it is traced. "
            "Close over it, or list it in jit's static_argnames."
        )
    if isinstance(value, np.ndarray):
        refuse_masked(op, name, value)
    try:
        if not isinstance(value, bool):
            return operator.index(value)
    except TypeError:
        pass
    raise TypeError(f"{op}: {name} must be an integer, got {value!r}.")


def normalize_axis(op: str, axis: int, name: str, shape: tuple[int, ...]) -> int:
    """Returns `axis` counted from the front of an argument's shape."""
    rank = len(shape)
    if not -rank <= axis < rank:
        fix = f"Use an axis from {-rank} to {rank - 1}." if rank else "It needs at least one axis."
        raise ValueError(f"{op}: axis {axis} does not exist in {name} of shape {shape}. {fix}")
    return axis % rank


def row_dtype(op: str, dtype: Any, table: jax.Array) -> np.dtype:
    """Returns the dtype that looked-up rows are cast to."""
    if dtype is None:
        return table.dtype
    try:
        dtype = jax.dtypes.canonicalize_dtype(jnp.dtype(dtype))
    except TypeError:
        raise TypeError(
            f"{op}: dtype must be a dtype such as jnp.float32, got {dtype!r}."
        ) from None
    for kind in (jnp.complexfloating, jnp.inexact):
        if jnp.issubdtype(table.dtype, kind) and not jnp.issubdtype(dtype, kind):
            raise TypeError(
                f"{op}: dtype={dtype} would drop part of each {table.dtype} value and its "
                "gradient. Use a dtype of the table's kind, or cast the result yourself."
            )
    return dtype


def check_scalar(op: str, name: str, value: Any, dtype: np.dtype) -> Any:
    """Returns a concrete number in `dtype`, or a traced one as it is.

    Rounding a float is fine; any other change of a concrete value is refused.
    """
    if isinstance(value, int | float):
        return _cast_exactly_cached(op, name, value, dtype)
    if not isinstance(value, jax.core.Tracer):
        return _cast_exactly(op, name, value, dtype)
    if value.ndim:
        raise TypeError(f"{op}: {name} must be a single number, got shape {value.shape}.")
    return value


def _cast_exactly(op: str, name: str, value: Any, dtype: np.dtype) -> Any:
    refuse_masked(op, name, value)
    host: Any = np.asarray(value)
    if host.ndim or not (host.dtype == bool or jnp.issubdtype(host.dtype, jnp.number)):
        raise TypeError(f"{op}: {name} must be a single number, got {value!r}.")
    number = host.item()
    if not jnp.issubdtype(dtype, jnp.complexfloating):
        host = host.real
    with np.errstate(all="ignore"):
        cast: Any = host.astype(dtype)
    if jnp.issubdtype(dtype, jnp.inexact):
        survives = np.isfinite(cast) == np.isfinite(host) and bool(cast.imag) == bool(number.imag)
    else:
        survives = cast.item() == number
    if not survives:
        raise ValueError(
            f"{op}: {name}={value!r} cannot be held by data of dtype {dtype}. "
            f"Use a value that {dtype} has, or cast the data."
        )
    return cast


# The check takes as long as a small eager call does.
_cast_exactly_cached = functools.lru_cache(maxsize=256)(_cast_exactly)


def cast_scalar(value: jax.Array, dtype: np.dtype) -> tuple[jax.Array, jax.Array | bool]:
    """Casts what `check_scalar` returned, and says if that changed it by more than rounding."""
    cast = value.astype(dtype)
    if jnp.issubdtype(dtype, jnp.inexact) or value.dtype == dtype:
        return cast, False
    # The trip back hides a change of sign, and float32 hides one of the low bits.
    changed = cast.astype(value.dtype) != value
    return cast, changed | (cast.astype(jnp.float32) != value.astype(jnp.float32))
