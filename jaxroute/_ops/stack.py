"""Joining equal batches into one, the inverse of `unstack`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxroute._core.arrays import PyTree, as_trees, check_alike
from jaxroute._core.derivatives import with_rule
from jaxroute._core.ids import bad_value_where
from jaxroute._core.options import cast_scalar, check_scalar, normalize_axis, static_int
from jaxroute._mesh.sharding import most_split, shard_like


def stack(parts: Sequence[PyTree], *, axis: int = 0, pad_value: ArrayLike | None = None) -> PyTree:
    """Joins parts along an existing axis, so that `unstack` gives them back.

    Each part's gradient is its own region of the cotangent.

    Args:
      parts: Arrays or pytrees that share structure, dtypes and the length of `axis`.
      axis: The axis to join along.
      pad_value: Fills the ends of the other axes where parts differ in them. Without it, such
        parts are refused.

    Example:
      >>> stack([jnp.array([[1, 2]]), jnp.array([[3]])], pad_value=0).tolist()
      [[1, 2], [3, 0]]
    """
    parts = as_trees("stack", "parts", parts)
    axis = static_int("stack", "axis", axis)
    if pad_value is not None:
        check_alike("stack", "parts", parts, shapes=False)
        padded = jax.tree.map(lambda *leaves: _pad(leaves, pad_value, axis), *parts)
        parts = [
            jax.tree.map(lambda _, each, k=k: each[k], parts[0], padded) for k in range(len(parts))
        ]
    return _stack(parts, axis)


def _pad(leaves: tuple[jax.Array, ...], pad_value: Any, axis: int) -> tuple[jax.Array, ...]:
    # Only leaves that get padded need to hold the value, so labels can travel beside NaN padding.
    first = leaves[0]
    if all(leaf.shape == first.shape for leaf in leaves) or any(
        x.ndim != first.ndim for x in leaves
    ):
        return leaves
    fill = check_scalar("stack", "pad_value", pad_value, first.dtype)
    return _pad_ends(leaves, fill, axis, isinstance(fill, jax.core.Tracer))


@partial(jax.jit, static_argnames=("axis", "is_traced"))
def _pad_ends(
    leaves: tuple[jax.Array, ...], pad_value: jax.Array, axis: int, is_traced: bool
) -> tuple[jax.Array, ...]:
    fill, changed = cast_scalar(pad_value, leaves[0].dtype)
    axis = normalize_axis("stack", axis, "parts[0]", leaves[0].shape)
    shape = [max(set(sizes)) for sizes in zip(*(leaf.shape for leaf in leaves), strict=True)]

    def pad(leaf: jax.Array) -> jax.Array:
        widths = [(0, 0 if k == axis else n - leaf.shape[k], 0) for k, n in enumerate(shape)]
        padded = lax.pad(leaf, lax.stop_gradient(fill), widths)
        if not is_traced:
            return padded
        # A select, because `lax.pad` can't be differentiated in its value alone.
        is_data = lax.pad(jnp.ones_like(leaf, bool), False, widths)
        checked_fill = jnp.where(changed, bad_value_where(changed, fill.dtype), fill)
        return jnp.where(is_data, padded, checked_fill)

    return tuple(map(pad, leaves))


@partial(jax.jit, static_argnames="axis")
@jax.named_scope("stack")
def _stack(parts: list[PyTree], axis: int) -> PyTree:
    check_alike("stack", "parts", parts, shapes=False)

    def join(path: Any, *leaves: jax.Array) -> jax.Array:
        first, key = leaves[0], jax.tree_util.keystr(path)
        along = normalize_axis("stack", axis, f"parts[0]{key}", first.shape)
        for position, leaf in enumerate(leaves):
            if leaf.ndim != first.ndim or leaf.shape[along] != first.shape[along]:
                fix = f"They need the same rank and the same size along axis {axis}."
            elif leaf.shape != first.shape:
                fix = "Pass pad_value to pad the shorter ones."
            else:
                continue
            raise ValueError(
                f"stack: parts[{position}]{key} has shape {leaf.shape}, "
                f"but parts[0]{key} has {first.shape}. {fix}"
            )
        return with_rule(
            partial(_forward, axis=along), partial(_backward, axis=along), None, leaves
        )

    return jax.tree.map_with_path(join, *parts)


def _forward(_: None, parts: tuple[jax.Array, ...], axis: int) -> jax.Array:
    like = most_split(parts)
    return jnp.concatenate([shard_like(part, like) for part in parts], axis)


def _backward(
    _: None, parts: tuple[jax.Array, ...], cotangent: jax.Array, axis: int
) -> tuple[jax.Array, ...]:
    return tuple(lax.split(cotangent, [part.shape[axis] for part in parts], axis))
