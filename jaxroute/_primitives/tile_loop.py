"""A loop over the tiles of runs of rows, which takes no turn for a row outside the runs."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad

from jaxroute._core.arrays import is_static, select_rows
from jaxroute._core.costs import Kind
from jaxroute._core.derivatives import cast_back, needs_widening, widened
from jaxroute._mesh.sharding import zeros_like
from jaxroute._primitives.opaque import greatest_of_lanes


class Stage(NamedTuple):
    """`body(live, *operands) -> results`, for the groups in `groups`.

    Of ROWS it gets a tile, in which `live` marks the group's own. Of GROUPS it gets one entry, and
    `groups` counts those from 0.
    """

    body: Callable[..., Sequence[jax.Array]]
    groups: range
    reads: tuple[int, ...]
    writes: tuple[int, ...]


Arrays = Sequence[tuple[Kind, jax.Array]]


def loop_over_tiles(
    stages: Sequence[tuple[Stage, int]],
    starts: jax.Array,
    ends: jax.Array,
    operands: Arrays,
    results: Arrays,
    platform: str,
) -> list[jax.Array]:
    """Runs each stage in tiles of its size. Live ROWS are overwritten, other results added to.

    On the platform "static", loops have the greatest length that any runs could need.
    """
    count = next(x.shape[0] for kind, x in [*operands, *results] if kind is Kind.ROWS)
    most = max(size for _, size in stages)
    spare = max(most - count, 0) if is_static(count) else most

    def stored(kind: Kind, x: jax.Array) -> jax.Array:
        if kind is Kind.ROWS and spare:
            x = jnp.concatenate([x, zeros_like(x, shape=(spare, *x.shape[1:]))])
        # XLA:CPU may convert the whole of a 16-bit array to reach one tile of it, on every turn.
        return widened(x) if platform == "cpu" and kind is not Kind.SHARED else x

    sources = [(kind, stored(kind, x), x) for kind, x in operands]
    totals = [widened(y) if kind is Kind.SHARED else stored(kind, y) for kind, y in results]
    for stage, size in stages:
        groups = slice(stage.groups.start, stage.groups.stop)
        tiles = _Tiles.of(starts[groups], ends[groups], size, count + spare)
        own = [(results[k][0], totals[k]) for k in stage.writes]
        done = _loop(stage.body, tiles, [sources[k] for k in stage.reads], own, platform)
        for k, total in zip(stage.writes, done, strict=True):
            totals[k] = total
    return [
        cast_back(total[:count] if kind is Kind.ROWS else total, y)
        for total, (kind, y) in zip(totals, results, strict=True)
    ]


class _Tiles(NamedTuple):
    starts: jax.Array
    ends: jax.Array
    turns_through: jax.Array
    size: int
    rows: Any

    @classmethod
    def of(cls, starts: jax.Array, ends: jax.Array, size: int, rows: Any) -> "_Tiles":
        turns = lax.div(ends - starts + (size - 1), jnp.int32(size))
        return cls(starts, ends, jnp.cumsum(turns, dtype=jnp.int32), size, rows)

    def at(self, turn: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
        """A turn's group, whether it is that group's first, its first row, and its live rows."""
        is_over = self.turns_through[:-1] <= turn
        group = is_over.sum(dtype=jnp.int32)
        own_turn = turn - self.turns_through[:-1].max(where=is_over, initial=0)
        start = _entry(self.starts, group) + own_turn * self.size
        first = jnp.minimum(start, self.rows - self.size)
        rows = first + jnp.arange(self.size, dtype=jnp.int32)
        return group, own_turn == 0, first, (rows >= start) & (rows < _entry(self.ends, group))


def _window(x: jax.Array, first: jax.Array, size: int) -> jax.Array:
    return lax.dynamic_slice_in_dim(x, first, size, allow_negative_indices=False)


def _entry(x: jax.Array, index: jax.Array) -> jax.Array:
    return _window(x, index, 1).squeeze(0)


def _overwrite(x: jax.Array, first: jax.Array, part: jax.Array) -> jax.Array:
    part = cast_back(part, x)
    return lax.dynamic_update_slice_in_dim(x, part, first, 0, allow_negative_indices=False)


def _loop(
    body: Callable[..., Any], tiles: _Tiles, sources: list[Any], results: Arrays, platform: str
) -> list[jax.Array]:
    def take_turn(turn: jax.Array, carry: list[Any]) -> list[Any]:
        group, is_new_group, first, live = tiles.at(turn)

        def read(kind: Kind, x: jax.Array, like: jax.Array) -> jax.Array:
            if kind is Kind.SHARED:
                return x
            part = _window(x, first, tiles.size) if kind is Kind.ROWS else _entry(x, group)
            return cast_back(part, like)

        def write(kind: Kind, total: jax.Array, wide: Any, part: jax.Array) -> tuple[Any, Any]:
            if kind is Kind.ROWS:
                old = _window(total, first, tiles.size)
                part = select_rows(live, cast_back(widened(part), total), old)
                return _overwrite(total, first, part), None
            if kind is Kind.SHARED:
                # The sum that transposition makes, which sparse gradients can follow.
                return ad.add_jaxvals(total, widened(part)), None
            before = widened(_entry(total, group))
            after = widened(part) + (
                before if wide is None else jnp.where(is_new_group, before, wide)
            )
            return _overwrite(total, group, after[None]), None if wide is None else after

        parts = body(live, *(read(*source) for source in sources))
        each = zip(results, carry, parts, strict=True)
        return [write(kind, total, wide, part) for (kind, _), (total, wide), part in each]

    # A narrow result has a wide sum beside it, for the one group that is being added up.
    carry = [
        (y, widened(zeros_like(y[0])) if kind is Kind.GROUPS and needs_widening(y) else None)
        for kind, y in results
    ]
    turns = tiles.turns_through[-1]
    if platform == "static":
        carry, _ = lax.scan(
            lambda carry, t: (lax.cond(t < turns, take_turn, lambda _, c: c, t, carry), None),
            carry,
            jnp.arange(tiles.rows // tiles.size + len(tiles.ends), dtype=jnp.int32),
        )
    elif not results:
        # checkify can't follow a loop whose length differs between the lanes of a vmap.
        def repeat_last(turn: jax.Array, _: Any) -> list[Any]:
            return take_turn(jnp.clip(turn, 0, jnp.maximum(turns - 1, 0)), [])

        most = greatest_of_lanes(turns)
        lax.fori_loop(jnp.zeros_like(most), most, repeat_last, [])
    else:
        carry = lax.fori_loop(jnp.zeros_like(turns), turns, take_turn, carry)
    return [total for total, _ in carry]
