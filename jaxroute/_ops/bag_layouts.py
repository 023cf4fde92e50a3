"""The two ways of saying which ids form a bag, and the fast lookup-and-reduce of each."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxroute._core.arrays import per_row
from jaxroute._core.ids import Ids
from jaxroute._core.rows import take_rows
from jaxroute._core.sharding import axes_of, partitioned, vary_together

# This many gathers fuse into one pass over the output. More only lengthen compilation.
GATHERS_PER_PASS = 8
PIECES_PER_TURN = 512


class Reduction(NamedTuple):
    """One reduction, in each of the forms that JAX spells differently."""

    name: str
    combine: Callable[[jax.Array, jax.Array], jax.Array]
    reduce: Callable[..., jax.Array]

    def identity(self, dtype: np.dtype) -> jax.Array:
        """The value that changes no result."""
        if self.name == "add":
            return jnp.zeros((), dtype)
        return jnp.asarray(-np.inf if dtype.kind == "f" else jnp.iinfo(dtype).min, dtype)


SUM = Reduction("add", jnp.add, jnp.sum)
MAX = Reduction("max", jnp.maximum, jnp.max)


class Members(NamedTuple):
    """What is known of each id. `counts` is None if all count, and `weights` if all weigh 1."""

    target: jax.Array
    counts: jax.Array | None
    weights: jax.Array | None


@dataclasses.dataclass(frozen=True)
class Lookup:
    """Reads members' rows, ready to be reduced."""

    table: jax.Array
    dtype: np.dtype
    reduction: Reduction
    no_gradient: bool = False
    """Whether nothing is being differentiated, which allows faster forms."""

    def __call__(self, members: Members) -> jax.Array:
        rows = take_rows(self.table, members.target).astype(self.dtype)
        if members.weights is not None:
            rows *= per_row(members.weights, rows).astype(self.dtype)
        if members.counts is None:
            return rows
        counts = per_row(members.counts, rows)
        if self.no_gradient and self.reduction is SUM and self.dtype == np.float32:
            # Clearing the bits selects too, without the branches that XLA:CPU makes of a select.
            bits = lax.bitcast_convert_type(rows, jnp.int32) & -counts.astype(jnp.int32)
            return lax.bitcast_convert_type(bits, jnp.float32)
        return jnp.where(counts, rows, self.reduction.identity(self.dtype))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Padded:
    """Bags lie along the last axis of the ids."""

    axis: int = dataclasses.field(metadata={"static": True})

    def spread(self, per_bag: jax.Array) -> jax.Array:
        """Gives each id its bag's value, up to broadcasting."""
        return jnp.expand_dims(per_bag, self.axis)

    def reduce(self, reduction: Reduction, per_id: jax.Array) -> jax.Array:
        """Reduces the values of each bag's ids."""
        identity = reduction.identity(per_id.dtype)
        return reduction.reduce(per_id, self.axis, initial=identity).astype(per_id.dtype)

    def reduce_in_passes(self, lookup: Lookup, members: Members) -> jax.Array:
        """`reduce` of the looked-up rows. XLA:CPU would store them all before reducing."""
        by_position = jax.tree.map(lambda x: jnp.moveaxis(x, self.axis, 0), members)
        length = len(by_position.target)
        per_pass = GATHERS_PER_PASS
        if not lookup.no_gradient:
            # Unless the sum comes out of a loop, XLA stores the rows and repeats it for each user.
            per_pass = max(min(per_pass, (length - 1) // 2), 1)
        passes, first = divmod(length - 1, per_pass)

        def rows_of(part: Members) -> list[jax.Array]:
            return [
                lookup(jax.tree.map(lambda x, j=j: x[j], part)) for j in range(len(part.target))
            ]

        def one_pass(total: jax.Array, part: Members) -> tuple[jax.Array, None]:
            return functools.reduce(lookup.reduction.combine, rows_of(part), total), None

        head = rows_of(jax.tree.map(lambda x: x[: first + 1], by_position))
        total = functools.reduce(lookup.reduction.combine, head)
        if passes == 0:
            return total
        rest = jax.tree.map(
            lambda x: x[first + 1 :].reshape(passes, per_pass, *x.shape[1:]), by_position
        )
        return lax.scan(one_pass, total, rest)[0]


class Runs(NamedTuple):
    """Bags are runs of flat ids. A bag with a bad offset has no ids."""

    starts: jax.Array
    lengths: jax.Array
    bad: jax.Array
    bag_of: jax.Array
    """For each id, its bag, or the number of bags if it is in none."""

    @classmethod
    def from_offsets(cls, offsets: Ids, count: int, include_last_offset: bool) -> "Runs":
        """Splits `count` ids."""
        route = offsets.classify(count + 1)
        given, sound = route.target, route.selected
        if not include_last_offset:
            given, sound = jnp.append(given, count), jnp.append(sound, True)
        bounds = lax.cummax(jnp.where(sound, given, 0))
        sound = (sound & (given == bounds)).at[0].set(given[0] == 0)
        good = sound[:-1] & sound[1:]
        # Spare slots keep every index in range, so that checkify has nothing to report.
        begun = jnp.cumsum(jnp.zeros(count + 1, jnp.int32).at[bounds].add(1), dtype=jnp.int32)[:-1]
        in_a_bag = jnp.pad(good, 1)[begun]
        bag_of = jnp.where(in_a_bag, begun - 1, len(good))
        return cls(bounds[:-1], jnp.where(good, jnp.diff(bounds), 0), ~good, bag_of)

    @property
    def unused(self) -> jax.Array:
        """Which ids are in no bag."""
        return self.bag_of == len(self.starts)

    def spread(self, per_bag: jax.Array) -> jax.Array:
        """Gives each id its bag's value."""
        return take_rows(per_bag, self.bag_of)

    def reduce(self, reduction: Reduction, per_id: jax.Array) -> jax.Array:
        """Reduces the values of each bag's ids."""
        shape = (len(self.starts) + 1, *per_id.shape[1:])

        def scatter(bag_of: jax.Array, per_id: jax.Array) -> jax.Array:
            totals = jnp.full(shape, reduction.identity(per_id.dtype))
            return getattr(totals.at[bag_of], reduction.name)(per_id)[:-1]

        return partitioned(scatter, axes_of(per_id), self.bag_of, per_id)

    def reduce_in_passes(self, lookup: Lookup, members: Members) -> jax.Array:
        """`reduce` of the looked-up rows, at a cost that doesn't depend on the longest bag.

        The head of every bag, up to the mean length, is reduced as a padded batch. What sticks out
        is cut into short pieces, and a loop takes as many turns as those need.
        """
        count, bags = len(members.target), len(self.starts)
        head, ends = -(-count // bags), self.starts + self.lengths

        def reduce_slices(starts: jax.Array, ends: jax.Array, width: int) -> jax.Array:
            positions = starts[:, None] + jnp.arange(width, dtype=jnp.int32)[None]
            inside = positions < ends[:, None]
            part = jax.tree.map(lambda x: take_rows(x, jnp.where(inside, positions, 0)), members)
            part = Members(jnp.where(inside, part.target, 0), inside & part.counts, part.weights)
            return Padded(1).reduce_in_passes(lookup, part)

        pieces = -(-jnp.maximum(self.lengths - head, 0) // GATHERS_PER_PASS)
        pieces_through = jnp.cumsum(pieces, dtype=jnp.int32)
        per_turn = min(PIECES_PER_TURN, bags)

        def one_turn(turn: Any, totals: jax.Array) -> jax.Array:
            piece = turn * per_turn + jnp.arange(per_turn, dtype=jnp.int32)
            bag = jnp.searchsorted(pieces_through[:-1], piece, side="right", method="scan_unrolled")
            place = piece - (pieces_through - pieces)[bag]
            starts = self.starts[bag] + head + place * GATHERS_PER_PASS
            rows = reduce_slices(starts, ends[bag], GATHERS_PER_PASS)
            return getattr(totals.at[bag], lookup.reduction.name)(rows)

        totals = reduce_slices(self.starts, ends, head)
        if bags == 1:
            return totals
        turns = -(-pieces_through[-1] // per_turn)
        return lax.fori_loop(vary_together((jnp.int32(0), turns))[0], turns, one_turn, totals)
