"""Splitting a stacked batch into equal parts."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxroute._core.arrays import PyTree, accumulator_dtype, as_tree, keep_rows
from jaxroute._core.derivatives import Backward, Forward, with_rule
from jaxroute._core.ids import Ids, Selection, check_index
from jaxroute._core.options import normalize_axis, static_int
from jaxroute._mesh.sharding import axes_of, partitioned, shard_count, zeros_like


def unstack(x: PyTree, stack_size: int, *, index: ArrayLike | None = None, axis: int = 0) -> PyTree:
    """Splits an axis into `stack_size` equal parts. Unlike `jnp.unstack`, it keeps the rank.

    The gradient puts each part's cotangent back in its place, in one pass.

    Args:
      x: An array or a pytree of arrays. `stack_size` must divide the length of each one's `axis`.
      stack_size: The number of parts.
      index: The one part to return, negative from the end. Out of range, it raises `IndexError`
        if it is concrete; traced, it gives NaN and no gradient.
      axis: The axis to split.

    Returns:
      A tuple of parts, each shaped like `x` as a pytree, or part `index`.

    Example:
      >>> [part.tolist() for part in unstack(jnp.arange(6), 3)]
      [[0, 1], [2, 3], [4, 5]]
    """
    x = as_tree("unstack", "x", x)
    stack_size = static_int("unstack", "stack_size", stack_size)
    axis = static_int("unstack", "axis", axis)
    if stack_size < 1:
        raise ValueError(f"unstack: stack_size must be at least 1, got {stack_size}.")
    if index is None:
        return _all_parts(x, stack_size, axis)
    checked = check_index("unstack", index, stack_size, of="parts")
    if isinstance(checked, Ids):
        return _traced_part(x, checked, stack_size, axis)
    return _static_part(x, checked, stack_size, axis)


def _check_leaves(x: PyTree, stack_size: int, axis: int) -> None:
    for path, leaf in jax.tree.leaves_with_path(x):
        name = f"x{jax.tree_util.keystr(path)}"
        size = leaf.shape[normalize_axis("unstack", axis, name, leaf.shape)]
        if size % stack_size != 0:
            raise ValueError(
                f"unstack: axis {axis} of {name} has size {size}, which stack_size={stack_size} "
                f"does not divide. Pad or trim the batch to a multiple of {stack_size}."
            )


@partial(jax.jit, static_argnames=("stack_size", "axis"))
@jax.named_scope("unstack")
def _all_parts(x: PyTree, stack_size: int, axis: int) -> tuple[PyTree, ...]:
    _check_leaves(x, stack_size, axis)

    def forward(_: None, leaf: jax.Array) -> list[jax.Array]:
        sizes = [leaf.shape[axis] // stack_size] * stack_size
        return list(lax.split(leaf, sizes, axis % leaf.ndim))

    def backward(_: None, leaf: jax.Array, cotangents: list[jax.Array]) -> jax.Array:
        return lax.concatenate(cotangents, axis % leaf.ndim)

    leaves, structure = jax.tree.flatten(x)
    parts = [_split(forward, backward, None, leaf, stack_size, axis) for leaf in leaves]
    return tuple(jax.tree.unflatten(structure, [p[k] for p in parts]) for k in range(stack_size))


@partial(jax.jit, static_argnames=("index", "stack_size", "axis"))
@jax.named_scope("unstack")
def _static_part(x: PyTree, index: int, stack_size: int, axis: int) -> PyTree:
    _check_leaves(x, stack_size, axis)

    def forward(_: None, leaf: jax.Array) -> jax.Array:
        size = leaf.shape[axis] // stack_size
        return lax.slice_in_dim(leaf, index * size, (index + 1) * size, axis=axis % leaf.ndim)

    def backward(_: None, leaf: jax.Array, cotangent: jax.Array) -> jax.Array:
        size = cotangent.shape[axis]
        widths = [(0, 0, 0)] * leaf.ndim
        widths[axis] = (index * size, (stack_size - 1 - index) * size, 0)
        return lax.pad(cotangent, jnp.zeros((), leaf.dtype), widths)

    return jax.tree.map(lambda leaf: _split(forward, backward, None, leaf, stack_size, axis), x)


@partial(jax.jit, static_argnames=("stack_size", "axis"))
@jax.named_scope("unstack")
def _traced_part(x: PyTree, index: Ids, stack_size: int, axis: int) -> PyTree:
    _check_leaves(x, stack_size, axis)
    selection = index.classify(stack_size)

    def start(selection: Selection, leaf: jax.Array) -> jax.Array:
        return jnp.where(selection.selected, selection.target, 0) * (leaf.shape[axis] // stack_size)

    def forward(selection: Selection, leaf: jax.Array) -> jax.Array:
        part = lax.dynamic_slice_in_dim(
            leaf, start(selection, leaf), leaf.shape[axis] // stack_size, axis
        )
        return selection.blank_unselected(part)

    def backward(selection: Selection, leaf: jax.Array, cotangent: jax.Array) -> jax.Array:
        # Under vmap over the index, this becomes a sum of many parts.
        wide = accumulator_dtype(leaf.dtype)
        part = keep_rows(selection.selected, cotangent).astype(wide)
        whole = lax.dynamic_update_slice_in_dim(
            zeros_like(leaf, wide), part, start(selection, leaf), axis
        )
        return whole.astype(leaf.dtype)

    return jax.tree.map(
        lambda leaf: _split(forward, backward, selection, leaf, stack_size, axis), x
    )


def _split(
    forward: Forward,
    backward: Backward,
    selection: Any,
    leaf: jax.Array,
    stack_size: int,
    axis: int,
) -> Any:
    """Applies a rule. Parts stay split over the mesh as `leaf` is, where their size allows."""
    axes = list(axes_of(leaf))
    if leaf.shape[axis] // stack_size % shard_count(leaf, axis) != 0:
        axes[axis] = ()
    return partitioned(partial(with_rule, forward, backward), tuple(axes), selection, leaf)
