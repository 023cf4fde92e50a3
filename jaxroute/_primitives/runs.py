"""Runs of row numbers: the bags of a lookup, or the lookups of each distinct row."""

import math
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxroute._core.ids import NOWHERE
from jaxroute._mesh.sharding import vary_together
from jaxroute._primitives.rows import take_rows


class Members(NamedTuple):
    """Flat members in any order. `run` is None if member `n` is all of run `n`."""

    indices: Annotated[jax.Array, "int32[members]"]
    run: Annotated[jax.Array, "int32[members]"] | None
    weights: Annotated[jax.Array, "float[members]"] | None


class Runs(NamedTuple):
    """Each run lies along the last axis of `indices` or, if that is flat, between two `bounds`."""

    indices: Annotated[jax.Array, "int32[*runs, length] or int32[members]"]
    """A member whose index is NOWHERE doesn't count."""
    weights: Annotated[jax.Array, "float, shaped like indices"] | None = None
    bounds: Annotated[jax.Array, "int32[runs + 1]"] | None = None
    """Never decreasing, from 0 to at most `members`."""
    broken: Annotated[jax.Array, "bool[runs]"] | None = None
    """The runs that are bad whatever their members."""

    @property
    def shape(self) -> tuple[Any, ...]:
        """The axes that count runs."""
        return self.indices.shape[:-1] if self.bounds is None else (self.bounds.shape[0] - 1,)

    @property
    def each_alone(self) -> bool:
        """Whether every run has one member, as in a plain lookup."""
        return self.bounds is None and self.indices.shape[-1] == 1

    def indices_within_bounds(self) -> jax.Array:
        """`indices`, with NOWHERE for the members that are in no run."""
        if self.bounds is None:
            return self.indices
        positions = jnp.arange(self.indices.size, dtype=jnp.int32)
        return jnp.where(positions < self.bounds[-1], self.indices, NOWHERE)

    def run_of_member(self) -> jax.Array:
        """Flat, and never decreasing. A member past the last bound gets the number of runs."""
        if self.bounds is None:
            shape = (math.prod(self.shape), self.indices.shape[-1])
            return jax.lax.broadcasted_iota(jnp.int32, shape, 0).ravel()
        # The spare entry keeps every bound in range, so that checkify has nothing to report.
        zeros, ends = vary_together((jnp.zeros(self.indices.size + 1, jnp.int32), self.bounds[1:]))
        return jnp.cumsum(zeros.at[ends].add(1, indices_are_sorted=True), dtype=jnp.int32)[:-1]

    def members(self) -> "Members":
        """The same, as a flat list."""
        weights = None if self.weights is None else self.weights.ravel()
        run = None if self.each_alone else self.run_of_member()
        return Members(self.indices_within_bounds().ravel(), run, weights)

    def for_members(self, per_run: jax.Array) -> jax.Array:
        """Gives each member its run's value, up to broadcasting."""
        if self.bounds is None:
            return jnp.expand_dims(per_run, self.indices.ndim - 1)
        return take_rows(per_run, self.run_of_member())
