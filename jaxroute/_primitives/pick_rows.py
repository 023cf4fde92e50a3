"""Each row from the candidate that its target names."""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from jaxroute._core.arrays import is_static, per_row
from jaxroute._mesh.sharding import most_split, shard_like
from jaxroute._primitives.forms import counts_as_large
from jaxroute._primitives.platforms import on_one_cpu

# Branching costs about as much per row as selecting among 16,384 values, and pays only where there
# are too many candidates for their selects to run as one pass.
LEAST_BRANCHED_VALUES, LEAST_BRANCHED_CANDIDATES = 16_384, 96


def pick_rows(target: jax.Array, candidates: tuple[jax.Array, ...]) -> jax.Array:
    """A target out of range picks some candidate, which the caller must discard."""
    count, row_size = len(candidates), math.prod(candidates[0].shape[target.ndim :])
    if (
        is_static(target.size, row_size)
        and target.size * row_size > 0
        and counts_as_large(
            count >= LEAST_BRANCHED_CANDIDATES and count * row_size >= LEAST_BRANCHED_VALUES
        )
    ):
        return on_one_cpu(_branch_per_row, _select_per_element, target, candidates)
    return _select_per_element(target, candidates)


def for_each_value(target: jax.Array, rows: jax.Array) -> jax.Array:
    """`per_row`, in the form that selects are fastest on."""
    # XLA:CPU can't vectorize a broadcast along a few columns, but stores a concatenation once.
    if rows.shape[target.ndim :] in [(2,), (3,), (4,)] and target.ndim:
        return jnp.stack([target] * rows.shape[-1], -1)
    return per_row(target, rows)


def _select_per_element(target: jax.Array, candidates: tuple[jax.Array, ...]) -> jax.Array:
    which = for_each_value(jnp.clip(target, 0, len(candidates) - 1), candidates[0])
    # A select splits its result as any operand is split, where `select_n` needs them all alike.
    which = jnp.where(jnp.ones_like(most_split(candidates), bool), which, 0)
    return lax.select_n(which, *(shard_like(x, which) for x in candidates))


def _branch_per_row(target: jax.Array, candidates: tuple[jax.Array, ...]) -> jax.Array:
    flat = [candidate.reshape(target.size, -1) for candidate in candidates]
    readers = [
        partial(lax.dynamic_index_in_dim, rows, keepdims=False, allow_negative_indices=False)
        for rows in flat
    ]
    steps = target.ravel(), jnp.arange(target.size)
    return lax.map(lambda step: lax.switch(step[0], readers, step[1]), steps).reshape(
        candidates[0].shape
    )
