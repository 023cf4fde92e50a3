"""Reading rows of a table and adding to them, on one device or a mesh."""

import jax
import jax.core
import jax.numpy as jnp
from jax import lax

from jaxroute._core.arrays import accumulator_dtype, is_static
from jaxroute._mesh.sharding import (
    axes_of,
    may_be_split,
    partitioned,
    replicate,
    shard_count,
    zeros_like,
)


def take_rows(table: jax.Array, index: jax.Array) -> jax.Array:
    """`table[index]`. An index out of range reads some row, which the caller must discard."""
    if table.shape[0] == 0:
        return jnp.zeros(index.shape + table.shape[1:], table.dtype)
    if jax.core.max_dim(table.shape[0], 1) != table.shape[0]:
        # A symbolic number of rows may turn out to be zero.
        table = jnp.concatenate([table, jnp.zeros((1, *table.shape[1:]), table.dtype)])

    # XLA turns a gather of one row into a slice, for which it would collect a split table.
    is_lone = index.size == 1 and may_be_split(table)

    def gather(table: jax.Array, index: jax.Array) -> jax.Array:
        wanted = jnp.stack([index, jnp.zeros_like(index)]) if is_lone else index
        rows = jnp.asarray(table).at[wanted].get(mode="clip", wrap_negative_indices=False)
        return lax.optimization_barrier(rows)[0] if is_lone else rows

    return partitioned(gather, axes_of(index) + axes_of(table)[1:], table, index)


def add_rows(table: jax.Array, index: jax.Array, rows: jax.Array) -> jax.Array:
    """`table[index] += rows`, duplicates included. An index out of range is dropped."""
    return _scatter("add", table, index, rows)


def set_rows(table: jax.Array, index: jax.Array, rows: jax.Array) -> jax.Array:
    """`table[index] = rows`. Of duplicates any one wins, and an index out of range is dropped."""
    return _scatter("set", table, index, rows)


def write_distinct_rows(how: str, table: jax.Array, index: jax.Array, rows: jax.Array) -> jax.Array:
    """`add_rows` or `set_rows` for a flat index in which only NOWHERE repeats.

    Told that, a GPU needs no atomics, which for 16-bit rows are compare-and-swap loops.
    """
    index = jnp.where(index < 0, -1 - jnp.arange(index.size, dtype=jnp.int32), index)
    return _scatter(how, table, index, rows, unique_indices=True)


def _scatter(
    how: str, table: jax.Array, index: jax.Array, rows: jax.Array, **hints: bool
) -> jax.Array:
    if table.shape[0] == 0:
        return table

    def scatter(table: jax.Array, index: jax.Array, rows: jax.Array) -> jax.Array:
        write = getattr(jnp.asarray(table).at[index], how)
        return write(rows, mode="drop", wrap_negative_indices=False, **hints)

    return partitioned(scatter, axes_of(table), table, index, rows)


def sum_rows_into(like: jax.Array, index: jax.Array, rows: jax.Array) -> jax.Array:
    """The gradient of `take_rows(like, index)`, summed in float32 or wider."""
    wide = accumulator_dtype(like.dtype, rows.dtype)
    if (
        any(axes_of(index))
        and is_static(index.size)
        and index.size * shard_count(like, 0) < like.shape[0]
    ):
        # Gathering a few rows moves less than adding up each device's copy of its shard.
        index, rows = replicate((index, rows))
    total = add_rows(zeros_like(like, wide), index, rows.astype(wide))
    return (total if jnp.iscomplexobj(like) else total.real).astype(like.dtype)
