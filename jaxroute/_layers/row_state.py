"""The state that a module of one row may have: random streams of its own, and nothing else."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxroute._core.arrays import PyTree
from jaxroute._mesh.sharding import varying_axes


class Numbers(NamedTuple):
    """What is folded into a random stream for one call of a module."""

    of_call: list[jax.Array]
    of_sequence: list[jax.Array] | None = None
    """For the streams that draw the same at every step of a sequence."""

    def fold_into(self, key: jax.Array, is_broadcast: bool) -> jax.Array:
        """The key for this call."""
        numbers = self.of_sequence if is_broadcast and self.of_sequence else self.of_call
        return functools.reduce(jax.random.fold_in, numbers, key)


def number_rows(shape: tuple[int, ...], rows: PyTree = None) -> jax.Array:
    """A different number for each position, and for each device that holds other `rows`."""
    numbers = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)
    if axes := tuple(sorted(varying_axes(rows))):
        numbers += (jax.lax.axis_index(axes) * numbers.size).astype(jnp.uint32)
    return numbers


def changed_state_error(layer: str, what: str) -> ValueError:
    """The error for a module that changes more than its random streams."""
    return ValueError(
        f"{layer}: the module inside has mutable state ({what}). It sees one row at a time, so "
        "there is no batch to keep statistics of. Use LayerNorm for BatchNorm, or move it outside."
    )
