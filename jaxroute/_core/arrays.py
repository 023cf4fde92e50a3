"""Turns data as users bring it into arrays and trees of arrays."""

import reprlib
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

ArrayInput: TypeAlias = ArrayLike | Sequence[Any]
PyTree: TypeAlias = Any

PARTITION_ADVICE = (
    " If it is part of a model, partition that into its arrays and the rest, as"
    " eqx.partition(model, eqx.is_inexact_array) does, and combine them inside your function."
)


def refuse_masked(op: str, name: str, x: Any) -> None:
    """Refuses NumPy's masked entries, which any conversion would take for the values underneath."""
    if any(hasattr(leaf, "mask") and np.ma.is_masked(leaf) for leaf in jax.tree.leaves(x)):
        raise TypeError(
            f"{op}: {name} is a NumPy masked array, whose mask JAX would drop. Say what its masked "
            "entries stand for with .filled(value), such as your ignore_label or mask_value."
        )


def is_static(*sizes: Any) -> bool:
    """Whether all sizes are known, as they are except in an export with symbolic shapes."""
    return not any(map(jax.export.is_symbolic_dim, sizes))


def as_array(op: str, name: str, x: Any) -> jax.Array:
    """Converts `x`, and refuses the integers that JAX's 32-bit mode would wrap around."""
    if isinstance(x, jax.Array):
        return x
    refuse_masked(op, name, x)
    holds_jax_arrays = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(x))
    if holds_jax_arrays and isinstance(x, list | tuple):
        x = jax.tree.map(lambda leaf: as_array(op, name, leaf), x)
    try:
        if holds_jax_arrays:
            return jnp.asarray(x)
        host = np.asarray(x)
        array = jnp.asarray(x if isinstance(x, int | float | complex) else host)
    except (TypeError, ValueError, OverflowError):
        raise TypeError(
            f"{op}: {name} must be an array or a rectangular list of numbers, "
            f"got {reprlib.repr(x)}.{PARTITION_ADVICE if callable(x) else ''}"
        ) from None
    if host.dtype.kind in "iu" and host.dtype != array.dtype:
        wrapped = host != host.astype(array.dtype)
        if wrapped.any():
            raise ValueError(
                f"{op}: {name} holds {host[wrapped][0]}, which does not fit {array.dtype}. "
                "Turn on jax_enable_x64 to keep 64-bit integers."
            )
    return array


def _is_list_of_numbers(x: Any) -> bool:
    if type(x) is list:
        return bool(x) and all(map(_is_list_of_numbers, x))
    return isinstance(x, int | float | complex | np.number | np.bool_)


def as_tree(op: str, name: str, tree: PyTree) -> PyTree:
    """Converts every leaf. A nested list of plain numbers is one array, not a tree of scalars."""
    if isinstance(tree, jax.Array):
        return tree

    def convert(path: Any, leaf: Any) -> jax.Array:
        if isinstance(leaf, jax.Array):
            return leaf
        return as_array(op, name + jax.tree_util.keystr(path), leaf)

    return jax.tree.map_with_path(convert, tree, is_leaf=_is_list_of_numbers)


def as_trees(op: str, name: str, trees: Any) -> list[PyTree]:
    """Converts each member of a list or tuple."""
    if not isinstance(trees, Sequence) or isinstance(trees, str):
        raise TypeError(f"{op}: {name} must be a list or tuple, got {type(trees).__name__}.")
    if not trees:
        raise ValueError(f"{op}: {name} is empty. Pass at least one.")
    return [as_tree(op, name, tree) for tree in trees]


def check_alike(op: str, name: str, trees: Sequence[PyTree], *, shapes: bool = True) -> None:
    """Refuses trees that differ in structure, dtypes or (optionally) shapes."""
    first, structure = jax.tree.flatten_with_path(trees[0])
    for position, tree in enumerate(trees[1:], 1):
        leaves, other = jax.tree.flatten(tree)
        if other != structure:
            raise ValueError(
                f"{op}: {name}[{position}] has structure {other}, but {name}[0] has "
                f"{structure}. They must all have the same structure."
            )
        for (path, expected), leaf in zip(first, leaves, strict=True):
            key = jax.tree_util.keystr(path)
            if leaf.dtype != expected.dtype:
                raise TypeError(
                    f"{op}: {name}[{position}]{key} has dtype {leaf.dtype}, but {name}[0]{key} "
                    f"has {expected.dtype}. Cast them to one dtype."
                )
            if shapes and leaf.shape != expected.shape:
                raise ValueError(
                    f"{op}: {name}[{position}]{key} has shape {leaf.shape}, but {name}[0]{key} "
                    f"has {expected.shape}. They must all have the same shape."
                )


def is_inexact(x: Any) -> bool:
    """Whether `x` has a dtype that carries gradients."""
    return jnp.issubdtype(x.dtype, jnp.inexact)


def accumulator_dtype(*dtypes: np.dtype) -> np.dtype:
    """The dtype in which values of these dtypes are summed: float32 or wider."""
    wide = [dtype for dtype in dtypes if jnp.issubdtype(dtype, jnp.inexact) and dtype.itemsize > 2]
    return np.result_type(np.float32, *wide)


def per_row(values: jax.Array, rows: Any) -> jax.Array:
    """Appends unit axes to `values`, so that each one broadcasts over its row of `rows`."""
    return jnp.expand_dims(values, range(values.ndim, rows.ndim))


def keep_rows(keep: jax.Array, rows: jax.Array) -> jax.Array:
    """Zeroes the other rows by selection, since a product with the mask would keep their NaNs."""
    return jnp.where(per_row(keep, rows), rows, jnp.zeros((), rows.dtype))


@jax.jit
def select_rows(keep: jax.Array, rows: PyTree, others: PyTree) -> PyTree:
    """Takes the kept rows from one tree and the rest from another, which may be a single row."""

    def select(x: jax.Array, other: jax.Array) -> jax.Array:
        return jnp.where(per_row(keep, x), x, jnp.expand_dims(other, range(x.ndim - other.ndim)))

    return jax.tree.map(select, rows, others)
