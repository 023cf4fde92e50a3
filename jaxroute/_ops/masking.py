"""Masking of timesteps that hold nothing but a given value."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxroute._core.arrays import ArrayInput, as_array, keep_rows
from jaxroute._core.derivatives import with_rule
from jaxroute._core.options import cast_scalar, check_scalar, normalize_axis, static_int
from jaxroute._primitives.platforms import any_along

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


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Padding:
    """What a masked step looks like. A value of None is zero, the default and the cheapest."""

    value: Any
    axes: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    may_be_nan: bool = dataclasses.field(default=False, metadata={"static": True})


def _check(op: str, x: Any, mask_value: Any, axis: Axis) -> tuple[jax.Array, _Padding]:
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
    is_plain_number = isinstance(mask_value, int | float) and mask_value == mask_value
    if is_plain_number and mask_value == 0:
        return x, _Padding(None, axes)
    return x, _Padding(
        check_scalar(op, "mask_value", mask_value, x.dtype), axes, not is_plain_number
    )


@jax.jit
@jax.named_scope("compute_mask")
def _compute_mask(x: jax.Array, padding: _Padding) -> jax.Array:
    x, padding = lax.stop_gradient((x, padding))
    if padding.value is None:
        return any_along(x != jnp.zeros((), x.dtype), padding.axes)
    value, changed = cast_scalar(padding.value, x.dtype)
    differs = (x != value) & ((x == x) | (value == value)) if padding.may_be_nan else x != value
    # A traced value can't be refused, but one that the cast changed must match nothing.
    return any_along(differs | changed, padding.axes)


@jax.jit
@jax.named_scope("masking")
def _masking(x: jax.Array, padding: _Padding) -> jax.Array:
    keep = jnp.expand_dims(_compute_mask(x, padding), padding.axes)
    return with_rule(_forward_of_zeros if padding.value is None else keep_rows, _backward, keep, x)


def _forward_of_zeros(keep: jax.Array, x: jax.Array) -> jax.Array:
    # The masked steps are zero already, so only the backward pass has work to do.
    return x


def _backward(keep: jax.Array, x: jax.Array, cotangent: jax.Array) -> jax.Array:
    return keep_rows(keep, cotangent)
