"""Masking of timesteps that hold nothing but a given value."""

import functools
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxroute._core.arrays import ArrayInput, as_array, as_scalar_of, is_inexact, keep_rows
from jaxroute._core.derivatives import with_rule
from jaxroute._core.options import normalize_axis, static_int

Axis = int | Sequence[int] | None


def masking(x: ArrayInput, mask_value: ArrayLike = 0.0, *, axis: Axis = None) -> jax.Array:
    """Zeroes every timestep whose values all equal `mask_value`.

    Masked steps get a zero gradient, and other steps pass unchanged in both directions.

    Args:
      x: `[batch, time, ...]`.
      mask_value: Compared in the dtype of `x`. NaN matches NaN.
      axis: The axes that make up one step; by default, all after time. `-1` is Keras's rule and
        the form to use under vmap. An `x` of rank 2 or less needs it.

    Example:
      >>> masking([[[1., 2.], [-1., -1.], [-1., 3.]]], -1).tolist()
      [[[1.0, 2.0], [0.0, 0.0], [-1.0, 3.0]]]
    """
    return _masking(*_check("masking", x, mask_value, axis))


def compute_mask(x: ArrayInput, mask_value: ArrayLike = 0.0, *, axis: Axis = None) -> jax.Array:
    """Returns True for each step that `masking` keeps, with the axes of a step removed.

    Take it from the original `x`, and for tokens from the ids: after a lookup, a row of zeros
    looks like padding.

    Example:
      >>> compute_mask([[7, 3, 0]], 0, axis=()).tolist()
      [[True, True, False]]
    """
    return _compute_mask(*_check("compute_mask", x, mask_value, axis))


def _check(op: str, x: Any, mask_value: Any, axis: Axis) -> tuple[jax.Array, Any, tuple[int, ...]]:
    x = as_array(op, "x", x)
    if axis is None:
        if x.ndim < 3:
            raise ValueError(
                f"{op}: x has shape {x.shape}, so which axes make up a step is ambiguous. "
                "Pass axis=-1 if x is [time, features], or axis=() if it is [batch, time]."
            )
        axes = tuple(range(2, x.ndim))
    else:
        axes = tuple(
            normalize_axis(op, static_int(op, "axis", one), "x", x.shape)
            for one in (axis if isinstance(axis, Sequence) else [axis])
        )
        if len(set(axes)) < len(axes):
            raise ValueError(f"{op}: axis={axis} names an axis twice. Name each one once.")
    if isinstance(mask_value, int | float):
        return x, _as_cached_scalar(op, mask_value, x.dtype), axes
    if not isinstance(mask_value, jax.core.Tracer):
        return x, as_scalar_of(op, "mask_value", mask_value, x.dtype), axes
    if mask_value.ndim:
        raise TypeError(f"{op}: mask_value must be a single number, got shape {mask_value.shape}.")
    return x, mask_value, axes


@functools.lru_cache(maxsize=256)
def _as_cached_scalar(op: str, mask_value: float, dtype: np.dtype) -> np.ndarray:
    # The check takes as long as a small eager call does.
    return as_scalar_of(op, "mask_value", mask_value, dtype)


@partial(jax.jit, static_argnames="axes")
def _compute_mask(x: jax.Array, mask_value: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    x, mask_value = lax.stop_gradient((x, mask_value))
    value = mask_value.astype(x.dtype)
    if is_inexact(x):
        differs = (x != value) & ((x == x) | (value == value))
    else:
        # A traced value can't be refused, but one that the cast changed must match nothing.
        changed = value.astype(mask_value.dtype) != mask_value
        changed |= value.astype(jnp.float32) != mask_value.astype(jnp.float32)
        differs = (x != value) | changed
    return differs.any(axes)


@partial(jax.jit, static_argnames="axes")
def _masking(x: jax.Array, mask_value: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    keep = jnp.expand_dims(_compute_mask(x, mask_value, axes), axes)
    return with_rule(keep_rows, _backward, keep, x)


def _backward(keep: jax.Array, x: jax.Array, cotangent: jax.Array) -> jax.Array:
    return keep_rows(keep, cotangent)
