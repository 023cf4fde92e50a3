"""What it takes for XLA to update a donated table in place, instead of copying it."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxroute._core.arrays import PyTree
from jaxroute._core.ids import NOWHERE
from jaxroute._core.sharding import partitioned, varying_axes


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
