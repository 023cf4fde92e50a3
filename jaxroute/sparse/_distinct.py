"""Numbering the distinct ids of a batch."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxroute._core.ids import NOWHERE
from jaxroute._core.platforms import on_one_cpu
from jaxroute._core.rows import set_rows, take_rows
from jaxroute._core.sharding import vary_together, zeros_like

# 2**32 over the golden ratio. Its powers are odd too, and serve as further hash functions.
MULTIPLIER = np.uint32(0x9E3779B1)


def number_distinct(ids: jax.Array) -> jax.Array:
    """Gives equal ids the same number, counting from 0 without gaps. NOWHERE stays NOWHERE."""
    return jnp.where(ids == NOWHERE, NOWHERE, on_one_cpu(_by_hashing, _by_sorting, ids))


def _by_sorting(ids: jax.Array) -> jax.Array:
    ordered, order = lax.sort_key_val(ids, jnp.arange(len(ids), dtype=jnp.int32), is_stable=False)
    is_new = jnp.diff(ordered, prepend=np.int32(NOWHERE)) != 0
    return set_rows(zeros_like(ids), order, jnp.cumsum(is_new, dtype=jnp.int32) - 1)


def _by_hashing(ids: jax.Array) -> jax.Array:
    """Several times faster than XLA:CPU's sort.

    In each round the unplaced ids write their positions into a hash table. Those that read back the
    position of an equal id take it as their leader. Every occupied slot settles one id, and with
    four slots per id a few rounds settle all.
    """
    bits = min(len(ids).bit_length() + 2, 30)
    positions = jnp.arange(len(ids), dtype=jnp.int32)

    def one_round(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        leaders, multiplier = state
        unplaced = leaders == NOWHERE
        slots = ((ids.astype(jnp.uint32) * multiplier) >> (32 - bits)).astype(jnp.int32)
        table = set_rows(
            jnp.zeros(2**bits, jnp.int32), jnp.where(unplaced, slots, NOWHERE), positions
        )
        found = take_rows(table, slots)
        leaders = jnp.where(unplaced & (take_rows(ids, found) == ids), found, leaders)
        return leaders, multiplier * MULTIPLIER

    start = vary_together((jnp.where(ids == NOWHERE, positions, NOWHERE), jnp.asarray(MULTIPLIER)))
    leaders, _ = lax.while_loop(lambda state: (state[0] == NOWHERE).any(), one_round, start)
    is_leader = (leaders == positions) & (ids != NOWHERE)
    return take_rows(jnp.cumsum(is_leader, dtype=jnp.int32) - 1, leaders)
