"""Summing the rows of equal ids."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxroute._core.ids import NOWHERE
from jaxroute._core.platforms import on_one_cpu
from jaxroute._core.rows import add_rows, set_rows, take_rows
from jaxroute._core.sharding import vary_together, zeros_like
from jaxroute.sparse._chunks import chunk_count, read_chunk, write_chunk
from jaxroute.sparse._in_place import computed_before

# 2**32 over the golden ratio. Its powers are odd too, and serve as further hash functions.
MULTIPLIER = np.uint32(0x9E3779B1)


def sum_duplicates(ids: jax.Array, rows: jax.Array, slots: int) -> tuple[jax.Array, jax.Array]:
    """Returns the distinct ids and their summed rows, followed by NOWHERE and zeros."""

    def distinct(ids: jax.Array, numbers: jax.Array) -> jax.Array:
        return set_rows(jnp.full(slots, NOWHERE, jnp.int32), numbers, ids)

    def into_zeros(numbers: jax.Array, rows: jax.Array) -> jax.Array:
        return add_rows(jnp.zeros((slots, *rows.shape[1:]), rows.dtype), numbers, rows)

    def by_hashing(ids: jax.Array, rows: jax.Array) -> tuple[jax.Array, jax.Array]:
        numbers = _number_by_hashing(ids)
        in_place = slots == len(ids) and chunk_count(rows) > 1
        return distinct(ids, numbers), (_sum_in_place if in_place else into_zeros)(numbers, rows)

    def by_sorting(ids: jax.Array, rows: jax.Array) -> tuple[jax.Array, jax.Array]:
        numbers = _number_by_sorting(ids)
        return distinct(ids, numbers), into_zeros(numbers, rows)

    return on_one_cpu(by_hashing, by_sorting, *vary_together((ids, rows)))


def _sum_in_place(numbers: jax.Array, rows: jax.Array) -> jax.Array:
    """Needs no second buffer: no number exceeds its position, so sums land on rows already read."""
    turns = chunk_count(rows)

    def move(turn: Any, rows: jax.Array) -> jax.Array:
        # Unlike a slice, a gather is not fused into the scatter's operand, after the zeroing.
        moving = take_rows(rows, read_chunk(jnp.arange(len(rows)), turn, turns))
        (turn,), moving = computed_before([turn], moving)
        rows = write_chunk(rows, turn, jnp.zeros_like(moving))
        return add_rows(rows, read_chunk(numbers, turn, turns), moving)

    return lax.fori_loop(0, turns, move, rows)


def _number_by_sorting(ids: jax.Array) -> jax.Array:
    """Gives equal ids the same number, counting from 0 without gaps. NOWHERE stays NOWHERE."""
    ordered, order = lax.sort_key_val(ids, jnp.arange(len(ids), dtype=jnp.int32), is_stable=False)
    is_new = jnp.diff(ordered, prepend=np.int32(NOWHERE)) != 0
    return set_rows(zeros_like(ids), order, jnp.cumsum(is_new, dtype=jnp.int32) - 1)


def _number_by_hashing(ids: jax.Array) -> jax.Array:
    """The same, in order of first appearance, and several times faster than XLA:CPU's sort.

    In each round, a hash table keeps the first position of the unplaced ids in each slot. Those
    that find an equal id there take it as their leader. Every occupied slot settles one id, and
    with four slots per id a few rounds settle all.
    """
    bits = min(len(ids).bit_length() + 2, 30)
    positions = jnp.arange(len(ids), dtype=jnp.int32)

    def one_round(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        leaders, multiplier = state
        unplaced = leaders == NOWHERE
        slots = ((ids.astype(jnp.uint32) * multiplier) >> (32 - bits)).astype(jnp.int32)
        table = jnp.full(2**bits, len(ids), jnp.int32)
        table = table.at[jnp.where(unplaced, slots, len(table))].min(positions, mode="drop")
        found = take_rows(table, slots)
        leaders = jnp.where(unplaced & (take_rows(ids, found) == ids), found, leaders)
        return leaders, multiplier * MULTIPLIER

    start = vary_together((jnp.where(ids == NOWHERE, positions, NOWHERE), jnp.asarray(MULTIPLIER)))
    leaders, _ = lax.while_loop(lambda state: (state[0] == NOWHERE).any(), one_round, start)
    is_leader = (leaders == positions) & (ids != NOWHERE)
    numbers = take_rows(jnp.cumsum(is_leader, dtype=jnp.int32) - 1, leaders)
    return jnp.where(ids == NOWHERE, NOWHERE, numbers)
