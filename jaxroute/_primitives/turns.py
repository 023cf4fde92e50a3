"""A sum over a number of turns that is known only when it runs, with derivatives of any order."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxroute._core.costs import Kind
from jaxroute._core.jaxprs import Jaxpr, walk
from jaxroute._mesh.sharding import row_type
from jaxroute._primitives.over_groups import over_groups
from jaxroute._primitives.tile_loop import Stage
from jaxroute._primitives.tiled import Part, Tiled


def sum_over_turns(
    jaxpr: Jaxpr, arrays: Sequence[jax.Array], turns: jax.Array, count: jax.Array
) -> list[jax.Array]:
    """The sum of `jaxpr(*arrays, turn)` over the first `count` of `turns`.

    A derivative computes each turn again, and so holds only one turn's activations.
    """

    def body(_: jax.Array, *operands: jax.Array) -> list[jax.Array]:
        return walk(jaxpr, [*operands[:-1], operands[-1][0]])

    types, turn = [var.aval for var in jaxpr.outvars], row_type(jax.typeof(turns), 1)
    work = Tiled(
        (Stage(body, range(1), tuple(range(len(arrays) + 1)), tuple(range(len(types)))),),
        (None,),
        (*(Part(Kind.SHARED, jax.typeof(x)) for x in arrays), Part(Kind.ROWS, turn)),
        tuple(Part(Kind.SHARED, aval) for aval in types),
        turn.update(dtype=jnp.dtype(bool)),
        frozenset(),
    )
    return over_groups(jnp.stack([0 * count, count]), work, [*arrays, turns], types)
