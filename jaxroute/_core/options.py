"""Checks of the static options that ops take."""

import operator
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np


def static_int(op: str, name: str, value: Any) -> int:
    """Returns `value` as a Python int, which is what jit's cache may be keyed on."""
    if isinstance(value, jax.core.Tracer):
        raise TypeError(
            f"{op}: {name} must be known at trace time, but it is traced. "
            "Close over it, or list it in jit's static_argnames."
        )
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
