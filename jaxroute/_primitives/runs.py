"""Runs of row numbers: the bags of a lookup, or the lookups of each distinct row."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxroute._core.ids import NOWHERE
from jaxroute._core.rows import take_rows
from jaxroute._core.sharding import vary_together


class Members(NamedTuple):
    """Flat members in any order. `run` is None if member `n` is all of run `n`."""

    index: jax.Array
    run: jax.Array | None
    weights: jax.Array | None


class Runs(NamedTuple):
    """Each run lies along the last axis of `index` or, if that is flat, between two `bounds`."""

    index: jax.Array
    """int32 `[*runs, length]` or `[members]`. A member whose index is NOWHERE doesn't count."""
    weights: jax.Array | None = None
    """Real, and shaped like `index`."""
    bounds: jax.Array | None = None
    """int32 `[runs + 1]`, never decreasing, from 0 to at most `members`."""
    broken: jax.Array | None = None
    """bool `[runs]`: those that are bad whatever their members."""

    @property
    def shape(self) -> tuple[Any, ...]:
        """The axes that count runs."""
        return self.index.shape[:-1] if self.bounds is None else (self.bounds.shape[0] - 1,)

    @property
    def each_alone(self) -> bool:
        """Whether every run has one member, as in a plain lookup."""
        return self.bounds is None and self.index.shape[-1] == 1

    def index_within_bounds(self) -> jax.Array:
        """`index`, with NOWHERE for the members that are in no run."""
        if self.bounds is None:
            return self.index
        positions = jnp.arange(self.index.size, dtype=jnp.int32)
        return jnp.where(positions < self.bounds[-1], self.index, NOWHERE)

    def run_of_member(self) -> jax.Array:
        """Flat, and never decreasing. A member past the last bound gets the number of runs."""
        if self.bounds is None:
            shape = (math.prod(self.shape), self.index.shape[-1])
            return jax.lax.broadcasted_iota(jnp.int32, shape, 0).ravel()
        # The spare entry keeps every bound in range, so that checkify has nothing to report.
        zeros, ends = vary_together((jnp.zeros(self.index.size + 1, jnp.int32), self.bounds[1:]))
        return jnp.cumsum(zeros.at[ends].add(1, indices_are_sorted=True), dtype=jnp.int32)[:-1]

    def members(self) -> "Members":
        """The same, as a flat list."""
        weights = None if self.weights is None else self.weights.ravel()
        run = None if self.each_alone else self.run_of_member()
        return Members(self.index_within_bounds().ravel(), run, weights)

    def for_members(self, per_run: jax.Array) -> jax.Array:
        """Gives each member its run's value, up to broadcasting."""
        if self.bounds is None:
            return jnp.expand_dims(per_run, self.index.ndim - 1)
        return take_rows(per_run, self.run_of_member())
