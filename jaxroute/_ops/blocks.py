"""Grouping rows into blocks that each go to one expert or branch."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxroute._core.arrays import PyTree, accumulator_dtype, is_inexact
from jaxroute._core.derivatives import recomputed
from jaxroute._core.devices import Devices
from jaxroute._core.ids import Ids, Route
from jaxroute._core.regroup import Placement, combine, dispatch
from jaxroute._core.row_functions import one_row
from jaxroute._core.rows import add_rows, set_rows, take_rows
from jaxroute._core.sharding import shard_count

# What a turn of the CPU's loop costs, in multiply-adds: a fixed part, and a part for each
# parameter, which is read twice and whose gradient is added up.
TURN_COST = 1_000_000
TURN_COST_PER_PARAMETER = 30


class Blocks(NamedTuple):
    """Slots of shape `[blocks, size]`. An empty block repeats the first block's first row."""

    placement: Placement
    group: jax.Array
    occupied: jax.Array


def block_size(items: int, groups: int, most: float) -> int:
    """A size near `most` or below, of which a whole number just holds an even load's group."""
    mean = items / groups
    load = min(mean + 2 * math.sqrt(mean), items)
    size = math.ceil(load / max(round(load / most), 1))
    return size if size < 8 else min(-(-size // 8) * 8, items)


@partial(jax.jit, static_argnames=("groups", "size"))
def group_into_blocks(route: Route, groups: int, size: int) -> Blocks:
    """Sorts the selected items by target. There are enough blocks for any load."""
    items = route.target.size
    count = min((items + min(groups, items) * (size - 1)) // size, items)
    target = jnp.where(route.selected, route.target, groups).ravel()
    order = sorted_order(target, groups + 1)
    loads = add_rows(jnp.zeros(groups + 1, jnp.int32), target, jnp.ones_like(target))[:-1]
    needed = -(-loads // size)
    blocks_through, items_through = (jnp.cumsum(x, dtype=jnp.int32) for x in (needed, loads))

    block = jnp.arange(count, dtype=jnp.int32)
    occupied = block < blocks_through[-1]
    block = jnp.where(occupied, block, 0)
    group = jnp.searchsorted(blocks_through[:-1], block, side="right", method="scan_unrolled")
    first = (block - take_rows(blocks_through - needed, group)) * size
    rank = first[:, None] + jnp.arange(size, dtype=jnp.int32)[None]
    real = occupied[:, None] & (rank < take_rows(loads, group)[:, None])
    start = take_rows(items_through - loads, group)
    item_of = take_rows(order, start[:, None] + jnp.where(real, rank, 0))
    return Blocks(Placement.of(item_of, real, route.selected), group, occupied)


def sorted_order(keys: jax.Array, distinct: int) -> jax.Array:
    """`argsort` of keys below `distinct`. With few of them, counting beats XLA's sort."""
    if distinct > 17 or distinct * len(keys) >= 2**31:
        return jnp.argsort(keys).astype(jnp.int32)
    positions = jnp.arange(len(keys), dtype=jnp.int32)
    matches = jnp.arange(distinct, dtype=jnp.int32)[:, None] == keys[None]
    places = (
        take_rows(jnp.cumsum(matches.ravel(), dtype=jnp.int32), keys * len(keys) + positions) - 1
    )
    return set_rows(jnp.zeros_like(keys), places, positions)


def loop_over_blocks(
    run_block: Callable[[jax.Array, jax.Array, PyTree], PyTree],
    route: Route,
    rows: PyTree,
    groups: int,
    row_cost: int,
    parameters: int,
) -> PyTree:
    """The CPU's tactic: `run_block(group, occupied, rows)` for one block after another."""
    items, turn_cost = route.target.size, TURN_COST + TURN_COST_PER_PARAMETER * parameters
    # Larger blocks take fewer turns, but each group's last one is half filler.
    balanced = math.sqrt(2 * items / groups * turn_cost / row_cost)
    blocks = group_into_blocks(route, groups, block_size(items, groups, max(balanced, 1)))
    steps = blocks.group, blocks.occupied, dispatch(blocks.placement, rows)
    run, closed_over = jax.closure_convert(lambda *step: run_block(*step), *one_row(steps, 1))
    wide = list(map(widened, closed_over))

    def turn(step: PyTree) -> PyTree:
        return run(*step, *map(narrowed, wide, closed_over))

    # By default the backward pass would keep a copy of the parameters for each block.
    return combine(
        blocks.placement, lax.map(recomputed(turn, jax.checkpoint_policies.dots_saveable), steps)
    )


def widened(parameter: jax.Array) -> jax.Array:
    """A parameter in the dtype in which a loop should add up its gradient."""
    return (
        parameter.astype(accumulator_dtype(parameter.dtype)) if is_inexact(parameter) else parameter
    )


def narrowed(wide: jax.Array, like: jax.Array) -> jax.Array:
    """Undoes `widened`."""
    return wide.astype(like.dtype) if is_inexact(like) else wide


@partial(jax.jit, static_argnames=("groups", "one_each"))
def choices_of(ids: Ids, groups: int, one_each: bool) -> Route:
    """The route as `[..., k]`, where k is 1 if ids has one entry for each row."""
    return jax.tree.map(lambda part: part[..., None] if one_each else part, ids.route(groups))


def run_routed(
    run: Callable[[Devices, Route, PyTree], PyTree], route: Route, x: PyTree, result: PyTree
) -> PyTree:
    """Calls `run` on the rows, flattened, and blanks the ignored and the bad.

    `route` is `[..., k]`. `run` gets `[rows, k]` and `[rows, ...]`, and returns `[rows, k, ...]`.
    """
    if route.target.size == 0:
        return jax.tree.map(lambda y: jnp.zeros(route.target.shape + y.shape, y.dtype), result)
    rank = route.target.ndim - 1
    devices = Devices.holding((route, x), rank)
    route, x = devices.place((route, x))
    local_shape = [
        size // shard_count(route.target, axis) for axis, size in enumerate(route.target.shape)
    ]

    def flatten(tree: PyTree) -> PyTree:
        return jax.tree.map(lambda a: a.reshape(math.prod(local_shape[:-1]), *a.shape[rank:]), tree)

    def finish(route: Route, out: PyTree) -> PyTree:
        return jax.tree.map(
            lambda y: route.blank_unselected(y).reshape(*local_shape, *y.shape[2:]), out
        )

    route, x = devices.locally(flatten, (route, x), flat_in=False)
    return devices.locally(finish, route, run(devices, route, x), flat_out=False)
