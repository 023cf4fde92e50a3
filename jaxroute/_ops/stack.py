"""Joining equal batches into one, the inverse of `unstack`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxroute._core.arrays import PyTree, as_trees, check_alike
from jaxroute._core.derivatives import with_rule
from jaxroute._core.options import check_scalar, normalize_axis, static_int
from jaxroute._core.sharding import axes_of, shard_like


def stack(parts: Sequence[PyTree], *, axis: int = 0, pad_value: ArrayLike | None = None) -> PyTree:
    """Joins parts along an existing axis, so that `unstack` gives them back.

    Each part's gradient is its own region of the cotangent. The padding is a constant.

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
    if pad_value is None:
        return _stack(parts, None, axis)
    # Only leaves that get padded need to hold the value, so labels can travel beside NaN padding.
    fills = jax.tree.map(
        lambda *leaves: _check_fill(pad_value, leaves), *_alike_but_for_shape(parts)
    )
    return _stack(parts, fills, axis)


def _alike_but_for_shape(parts: list[PyTree]) -> list[PyTree]:
    check_alike("stack", "parts", parts, shapes=False)
    return parts


def _check_fill(pad_value: Any, leaves: tuple[jax.Array, ...]) -> Any:
    if all(leaf.shape == leaves[0].shape for leaf in leaves):
        return None
    return check_scalar("stack", "pad_value", pad_value, leaves[0].dtype)


@partial(jax.jit, static_argnames="axis")
def _stack(parts: list[PyTree], fills: PyTree, axis: int) -> PyTree:
    if fills is None:
        fills = jax.tree.map(lambda _: None, _alike_but_for_shape(parts)[0])

    def join(path: Any, first: jax.Array, fill: jax.Array | None, *rest: jax.Array) -> jax.Array:
        leaves, key = (first, *rest), jax.tree_util.keystr(path)
        along = normalize_axis("stack", axis, f"parts[0]{key}", first.shape)
        for position, leaf in enumerate(leaves):
            if leaf.ndim != first.ndim or leaf.shape[along] != first.shape[along]:
                fix = f"They need the same rank and the same size along axis {axis}."
            elif leaf.shape != first.shape and fill is None:
                fix = "Pass pad_value to pad the shorter ones."
            else:
                continue
            raise ValueError(
                f"stack: parts[{position}]{key} has shape {leaf.shape}, "
                f"but parts[0]{key} has {first.shape}. {fix}"
            )
        return with_rule(
            partial(_forward, axis=along), partial(_backward, axis=along), fill, leaves
        )

    return jax.tree.map_with_path(join, parts[0], fills, *parts[1:])


def _forward(fill: jax.Array | None, parts: tuple[jax.Array, ...], axis: int) -> jax.Array:
    if fill is not None:
        fill = fill.astype(parts[0].dtype)
        sizes = zip(*(part.shape for part in parts), strict=True)
        shape = [max(set(along_axis)) for along_axis in sizes]
        parts = tuple(
            lax.pad(
                part,
                fill,
                [(0, full - own, 0) for full, own in zip(shape, part.shape, strict=True)],
            )
            for part in parts
        )
    most_split = max(parts, key=lambda part: sum(map(len, axes_of(part))))
    return jnp.concatenate([shard_like(part, most_split) for part in parts], axis)


def _backward(
    fill: jax.Array | None, parts: tuple[jax.Array, ...], cotangent: jax.Array, axis: int
) -> tuple[jax.Array, ...]:
    regions = lax.split(cotangent, [part.shape[axis] for part in parts], axis)
    return tuple(
        region if region.shape == part.shape else lax.slice(region, [0] * part.ndim, part.shape)
        for region, part in zip(regions, parts, strict=True)
    )
