"""Reads the touched rows, runs an update on them and writes the state back."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxroute._core.arrays import keep_rows
from jaxroute._core.ids import NOWHERE
from jaxroute._core.platforms import on_one_cpu
from jaxroute._core.rows import set_rows, take_rows
from jaxroute._core.sharding import replicate
from jaxroute.sparse._chunks import chunk_count, read_chunk, write_chunk
from jaxroute.sparse._in_place import computed_before


def update_rows(
    update: Callable[[list[Any]], list[Any]],
    leaves: list[Any],
    ids: list[Any],
    grad_count: int,
    state_count: int,
    rows_meet: bool,
) -> list[Any]:
    """Returns the leaves of the updates, then those of the new state.

    Args:
      update: Maps the leaves of the gradients, the state and the parameters to the result.
      leaves: Those inputs. A table's gradient is its touched rows; its other leaves are whole.
      ids: For each leaf, the touched rows of its table, or None if it belongs to none.
      grad_count: How many leaves are gradients.
      state_count: How many are state.
      rows_meet: Whether `update` must see all the touched rows at once.
    """
    by_row = [k for k in range(grad_count + state_count) if ids[k] is not None]

    def step(leaves: list[Any], ids: list[Any], written: list[int]) -> list[Any]:
        results = update(
            [
                leaf if k < grad_count or ids[k] is None else replicate(take_rows(leaf, ids[k]))
                for k, leaf in enumerate(leaves)
            ]
        )
        targets, rows = computed_before([ids[k] for k in written], [results[k] for k in written])
        for k, target, new in zip(written, targets, rows, strict=True):
            if k < grad_count:
                results[k] = keep_rows(target != NOWHERE, new)
            else:
                results[k] = set_rows(leaves[k], target, new.astype(leaves[k].dtype))
        return results

    def at_once(leaves: list[Any]) -> list[Any]:
        return step(leaves, ids, by_row)

    large = [leaves[k] for k in by_row if k < grad_count and chunk_count(leaves[k]) > 1]
    if rows_meet or not large:
        return at_once(leaves)
    turns, large_sizes = max(map(chunk_count, large)), set(map(len, large))
    chunked = {
        k: each for k, each in enumerate(ids) if each is not None and len(each) in large_sizes
    }
    looped = [k for k in by_row if k in chunked]

    def in_chunks(leaves: list[Any]) -> list[Any]:
        """Skips the spare slots, and writes each row back while it is still in the cache."""
        # What this computes for the large tables is dead code, as is the rest inside the loop.
        results = step(leaves, ids, [k for k in by_row if k not in chunked])

        def one_turn(turn: Any, carried: dict[int, jax.Array]) -> dict[int, jax.Array]:
            inputs: list[Any] = [carried.get(k, leaf) for k, leaf in enumerate(leaves)]
            chunk_ids = list(ids)
            for k, each in chunked.items():
                chunk_ids[k] = read_chunk(each, turn, turns)
                if k < grad_count:
                    inputs[k] = read_chunk(inputs[k], turn, turns).astype(leaves[k].dtype)
            new = step(inputs, chunk_ids, looped)
            (turn,), _ = computed_before([turn], [new[k] for k in looped if k >= grad_count])
            return {
                k: write_chunk(carried[k], turn, new[k]) if k < grad_count else new[k]
                for k in looped
            }

        # Updates overwrite the gradients that they come from.
        start = {
            k: leaves[k].astype(results[k].dtype) if k < grad_count else leaves[k] for k in looped
        }
        occupied = [
            chunked[k][:: len(chunked[k]) // turns] != NOWHERE for k in looped if k < grad_count
        ]
        needed = functools.reduce(jnp.logical_or, occupied).sum()
        finished = lax.fori_loop(0, needed, one_turn, start)
        return [finished.get(k, result) for k, result in enumerate(results)]

    return on_one_cpu(in_chunks, at_once, leaves)
