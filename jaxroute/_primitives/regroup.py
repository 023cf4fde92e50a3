"""Dispatch and combine: rows go to slots and back, and their gradients retrace the moves."""

from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxroute._core.arrays import PyTree, accumulator_dtype, keep_rows
from jaxroute._core.derivatives import with_rule
from jaxroute._core.ids import NOWHERE
from jaxroute._primitives.rows import set_rows, take_rows
from jaxroute._primitives.runs import Runs
from jaxroute._primitives.sum_runs import spread_runs


class Placement(NamedTuple):
    """A one-to-one match of some slots with some items. Item `n * k + j` is row n's j-th choice.

    Every index is within range. A slot that is not `real` holds filler: a copy of some row, on
    which a function is as well behaved as on the data, and whose result goes nowhere.
    """

    item_of: Annotated[jax.Array, "int32[*slots]"]
    real: Annotated[jax.Array, "bool[*slots]"]
    slot_of: Annotated[jax.Array, "int32[rows, k]"]
    placed: Annotated[jax.Array, "bool[rows, k]"]

    @classmethod
    def of(cls, item_of: jax.Array, real: jax.Array, placed: jax.Array) -> "Placement":
        """Works out the way back."""
        slots = jnp.arange(real.size, dtype=jnp.int32).reshape(real.shape)
        # Filler writes to a spare entry, since checkify would report an index out of range.
        slot_of = jnp.zeros(placed.size + 1, jnp.int32)
        slot_of = set_rows(slot_of, jnp.where(real, item_of, placed.size), slots)
        return cls(item_of, real, slot_of[:-1].reshape(placed.shape), placed)


@jax.jit
def dispatch(placement: Placement, rows: PyTree) -> PyTree:
    """`[rows, ...]` to `[*slots, ...]`."""
    return jax.tree.map(lambda x: with_rule(_dispatch, _dispatch_backward, placement, x), rows)


@jax.jit
def combine(placement: Placement, slots: PyTree) -> PyTree:
    """`[*slots, ...]` to `[rows, k, ...]`, with zeros for the items that have no slot."""
    return jax.tree.map(lambda y: with_rule(_combine, _combine_backward, placement, y), slots)


def _dispatch(placement: Placement, rows: jax.Array) -> jax.Array:
    return take_rows(rows, placement.item_of // placement.placed.shape[1])


def _combine(placement: Placement, slots: jax.Array) -> jax.Array:
    flat = slots.reshape(placement.real.size, *slots.shape[placement.real.ndim :])
    return keep_rows(placement.placed, take_rows(flat, placement.slot_of))


def _dispatch_backward(placement: Placement, rows: jax.Array, cotangent: jax.Array) -> jax.Array:
    # Each direction's gradient is the other's gather, where autodiff would scatter.
    each = _combine(placement, cotangent)
    return each.astype(accumulator_dtype(rows.dtype)).sum(1).astype(rows.dtype)


def _combine_backward(placement: Placement, slots: jax.Array, cotangent: jax.Array) -> jax.Array:
    items = cotangent.reshape(placement.placed.size, *cotangent.shape[2:])
    return keep_rows(placement.real, take_rows(items, placement.item_of))


def gather_entries(stacked: jax.Array, entry: jax.Array, live: jax.Array) -> jax.Array:
    """`stacked[entry]`, where only the live rows send a gradient."""

    def backward(indices: Any, stacked: jax.Array, cotangent: jax.Array) -> jax.Array:
        runs = Runs(jnp.where(indices[1], indices[0], NOWHERE)[:, None])
        return spread_runs(runs, cotangent, like=stacked)

    indices = jnp.maximum(entry, 0), live
    return with_rule(lambda indices, x: take_rows(x, indices[0]), backward, indices, stacked)


def filler_from(tree: PyTree, index: jax.Array) -> PyTree:
    """One row of each leaf, to serve as filler."""
    return jax.tree.map(lambda x: jax.lax.stop_gradient(take_rows(x, index)), tree)
