"""What it takes for XLA to update a donated table in place, instead of copying it."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxroute._core.arrays import PyTree
from jaxroute._core.ids import NOWHERE
from jaxroute._core.platforms import on_one_cpu
from jaxroute._core.rows import add_rows, set_rows, take_rows
from jaxroute._core.sharding import partitioned, vary_together, varying_axes


def computed_before(ids: list[jax.Array], results: PyTree) -> tuple[list[jax.Array], PyTree]:
    """Returns its arguments, such that whatever uses `ids` waits for all of `results`.

    XLA copies a table unless it can prove that every read precedes the write, and a read that only
    feeds the loss, say, is unordered. A barrier should settle that, but JAX 0.10's CPU compiler
    drops it too early, so the ids also depend on a test of the results that is never true.
    """
    ids, results = lax.optimization_barrier((ids, results))
    firsts = [
        partitioned(lambda x: x[(0,) * x.ndim], (), leaf).real.astype(jnp.float32)
        for leaf in jax.tree.leaves(results)
        if jnp.issubdtype(leaf.dtype, jnp.number)
        and leaf.size
        and varying_axes(leaf) <= varying_axes(ids)
    ]
    # A reduction is computed once. XLA would repeat anything cheaper wherever the ids are used.
    never = jnp.stack([False, False, *((x != x) & (x == x) for x in firsts)]).any()
    return [jnp.where(never, NOWHERE, each) for each in ids], results


def write_rows(
    table: jax.Array, ids: jax.Array, rows: jax.Array, *, add: bool = False
) -> jax.Array:
    """Sets or adds rows at distinct ids, which are followed by NOWHERE in the spare slots."""
    scatter = add_rows if add else set_rows
    if table.dtype != jnp.bfloat16:
        return scatter(table, ids, rows)

    def one_by_one(table: jax.Array, ids: jax.Array, rows: jax.Array) -> jax.Array:
        # XLA:CPU before JAX 0.12 widens the whole table for a bfloat16 scatter.
        new = take_rows(table, ids) + rows if add else rows

        def write(slot: Any, table: jax.Array) -> jax.Array:
            return lax.dynamic_update_index_in_dim(table, new[slot], ids[slot], 0)

        return lax.fori_loop(0, (ids != NOWHERE).sum(), write, table)

    return on_one_cpu(one_by_one, scatter, *vary_together((table, ids, rows)))
