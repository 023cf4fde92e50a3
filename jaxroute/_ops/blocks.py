"""Grouping rows into blocks that each go to one expert or branch."""

import math
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxroute._core.arrays import PyTree, is_static
from jaxroute._core.derivatives import cast_back, needs_widening, recomputed, widened
from jaxroute._core.ids import Ids, Selection
from jaxroute._core.row_functions import one_row
from jaxroute._mesh.devices import Devices
from jaxroute._mesh.sharding import shard_count
from jaxroute._primitives.group import sorted_order
from jaxroute._primitives.regroup import Placement, combine, dispatch
from jaxroute._primitives.rows import add_rows, take_rows

# What a turn of the CPU's loop costs, in multiply-adds: a fixed part, and a part for each
# parameter, which is read twice and whose gradient is added up.
TURN_COST = 1_000_000
TURN_COST_PER_PARAMETER = 30
SYMBOLIC_BATCH_BLOCK = 64


class Blocks(NamedTuple):
    """Slots of shape `[blocks, size]`. An empty block repeats the first block's first row."""

    placement: Placement
    group: Annotated[jax.Array, "int32[blocks]"]
    occupied: Annotated[jax.Array, "bool[blocks]"]


def block_size(items: int, groups: int, most: float | None = None) -> int:
    """A size of which a whole number just holds an even load's group.

    It is near `most` or below, by default half such a group.
    """
    if not is_static(items):
        return SYMBOLIC_BATCH_BLOCK
    mean = items / groups
    most = most or mean / 2
    load = min(mean + 2 * math.sqrt(mean), items)
    size = math.ceil(load / max(round(load / most), 1))
    return size if size < 8 else min(-(-size // 8) * 8, items)


@partial(jax.jit, static_argnames=("groups", "size"))
def group_into_blocks(selection: Selection, groups: int, size: int) -> Blocks:
    """Sorts the selected items by target. There are enough blocks for any load."""
    items = selection.target.size
    count = (items + groups * (size - 1)) // size
    if is_static(items):
        count = min((items + min(groups, items) * (size - 1)) // size, items)
    target = jnp.where(selection.selected, selection.target, groups).ravel()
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
    return Blocks(Placement.of(item_of, real, selection.selected), group, occupied)


def loop_over_blocks(
    run_block: Callable[[jax.Array, jax.Array, jax.Array, PyTree], PyTree],
    selection: Selection,
    rows: PyTree,
    groups: int,
    row_cost: int,
    parameters: int,
) -> PyTree:
    """The CPU's tactic: `run_block(group, occupied, real, rows)` for one block after another."""
    items, turn_cost = selection.target.size, TURN_COST + TURN_COST_PER_PARAMETER * parameters
    # Larger blocks take fewer turns, but each group's last one is half filler.
    balanced = math.sqrt(2 * items / groups * turn_cost / row_cost)
    blocks = group_into_blocks(selection, groups, block_size(items, groups, max(balanced, 1)))
    steps = blocks.group, blocks.occupied, blocks.placement.real, dispatch(blocks.placement, rows)
    result = jax.eval_shape(run_block, *one_row(steps, 1))

    # XLA:CPU may convert the whole of a 16-bit array to read or write one block of it, on every
    # turn. So whatever the loop stacks is wide.
    def turn(step: PyTree) -> PyTree:
        return jax.tree.map(widened, run_block(*jax.tree.map(cast_back, step, steps)))

    # By default the backward pass would keep a copy of the parameters for each block.
    out = lax.map(recomputed(turn, _is_wide_product), jax.tree.map(widened, steps))
    return jax.tree.map(cast_back, combine(blocks.placement, out), result)


def _is_wide_product(primitive: Any, *operands: Any, **params: Any) -> bool:
    is_product = jax.checkpoint_policies.dots_saveable(primitive, *operands, **params)
    return is_product and not any(map(needs_widening, operands))


@partial(jax.jit, static_argnames=("groups", "one_each"))
def choices_of(ids: Ids, groups: int, one_each: bool) -> Selection:
    """The selection as `[..., k]`, where k is 1 if ids has one entry for each row."""
    return jax.tree.map(lambda part: part[..., None] if one_each else part, ids.classify(groups))


def run_routed(
    run: Callable[[Devices, Selection, PyTree], PyTree],
    selection: Selection,
    x: PyTree,
    result: PyTree,
) -> PyTree:
    """Calls `run` on the rows, flattened, and blanks the ignored and the bad.

    `selection` is `[..., k]`. `run` maps `[rows, k]` and `[rows, ...]` to `[rows, k, ...]`.
    """
    if selection.target.size == 0:
        return jax.tree.map(lambda y: jnp.zeros(selection.target.shape + y.shape, y.dtype), result)
    rank = selection.target.ndim - 1
    devices = Devices.holding((selection, x), rank)
    selection, x = devices.place((selection, x))
    local_shape = [
        size // shard_count(selection.target, axis)
        for axis, size in enumerate(selection.target.shape)
    ]

    def flatten(tree: PyTree) -> PyTree:
        return jax.tree.map(lambda a: a.reshape(math.prod(local_shape[:-1]), *a.shape[rank:]), tree)

    def finish(selection: Selection, out: PyTree) -> PyTree:
        return jax.tree.map(
            lambda y: selection.blank_unselected(y).reshape(*local_shape, *y.shape[2:]), out
        )

    selection, x = devices.on_each_device(flatten, (selection, x), takes_flat_rows=False)
    return devices.on_each_device(
        finish, selection, run(devices, selection, x), returns_flat_rows=False
    )
