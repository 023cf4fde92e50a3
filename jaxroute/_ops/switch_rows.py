"""Running each row through its own branch."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.core
import jax.numpy as jnp

from jaxroute._core.arrays import ArrayInput, PyTree, as_tree, check_alike, is_static, select_rows
from jaxroute._core.derivatives import recomputed
from jaxroute._core.ids import Selection, check_ids
from jaxroute._core.row_functions import check_leading_axes, map_rows, one_row, trace_row_function
from jaxroute._mesh.devices import Devices, switch_or_zeros
from jaxroute._ops.blocks import choices_of, loop_over_blocks, run_routed
from jaxroute._primitives.group import sorted_order
from jaxroute._primitives.platforms import on_one_cpu
from jaxroute._primitives.regroup import Placement, combine, dispatch, filler_from

Branch = Callable[..., Any]

# Up to this many multiply-adds, running every branch on every row is cheaper than sorting.
MOST_UNGROUPED_COST = 20_000_000


@jax.named_scope("switch_rows")
def switch_rows(
    ids: ArrayInput, branches: Sequence[Branch], x: PyTree, *, ignore_label: int | None = None
) -> PyTree:
    """Runs each row through its own branch only: `out[i] = branches[ids[i]](x[i])`.

    A branch never sees another's rows, so it can't turn them into NaN gradients. Parameters that
    branches close over get their gradients. A bad id raises `IndexError` if it is concrete; traced,
    its row is NaN.

    Args:
      ids: Integers, shaped like the leading axes of `x`.
      branches: Functions of one row, whose results share structure, shapes and dtypes.
      x: A pytree of rows.
      ignore_label: Any integer. Such a row is zero, and nothing is computed from it.

    Example:
      >>> total = lambda x: switch_rows([0, 1], [lambda v: 2 * v, jnp.log], x).sum()
      >>> jax.grad(total)(jnp.array([0., 1.])).tolist()
      [2.0, 1.0]
    """
    if not isinstance(branches, Sequence) or not branches or not all(map(callable, branches)):
        raise TypeError("switch_rows: branches must be a list of one or more functions of one row.")
    x = as_tree("switch_rows", "x", x)
    checked = check_ids("switch_rows", ids, len(branches), ignore_label, of="branches")
    shape = checked.values.shape
    check_leading_axes("switch_rows", "x", x, shape, "the shape of ids")
    branches, results, costs = zip(
        *(trace_row_function(branch, one_row(x, len(shape))) for branch in branches),
        strict=True,
    )
    check_alike("switch_rows", "the result of branches", results)

    run = partial(_run, branches, sum(costs))
    out = run_routed(run, choices_of(checked, len(branches), True), x, results[0])
    return jax.tree.map(lambda y: y.squeeze(len(shape)), out)


def _run(
    branches: Sequence[Branch],
    total_cost: int,
    devices: Devices,
    selection: Selection,
    rows: PyTree,
) -> PyTree:
    count, is_traced = (
        selection.target.shape[0] // devices.size,
        isinstance(selection.target, jax.core.Tracer),
    )

    def branch_by_branch(run: Callable[..., PyTree], selection: Selection, rows: PyTree) -> PyTree:
        out = None
        for k, branch in enumerate(branches):
            own, is_used, first = _own_rows(selection, rows, k)
            on_rows = partial(map_rows, devices.with_closure_frozen_unless(is_used, branch, rows))
            part = run(on_rows, own, rows, devices.filler_from_any_device(is_used, first))
            out = part if out is None else select_rows(own, part, out)
        return jax.tree.map(lambda y: y[:, None], out)

    def without_branching(branch: Branch, own: jax.Array, *operands: PyTree) -> PyTree:
        return devices.switch_by_select(own.any(), partial(_on_all_rows, branch), own, *operands)

    def on_smallest_batch(branch: Branch, own: jax.Array, *operands: PyTree) -> PyTree:
        """Runs on a batch with room for an even load, on all rows if that's too small, or not."""
        room = min(-(-3 * count // (2 * len(branches))), count)
        # Both must return rows that are split alike, which `on_each_device` sees to.
        runs = [
            partial(_on_gathered_rows, devices, room, branch),
            lambda *operands: devices.on_each_device(lambda y: y, _on_all_rows(branch, *operands)),
        ]
        if is_traced:
            # Otherwise the small batch would pay for the large one's saved activations.
            runs = list(map(recomputed, runs))
        load = devices.on_each_device(lambda own: own.sum(keepdims=True), own).max()
        return devices.switch(
            (load > 0).astype(jnp.int32) + (load > room).astype(jnp.int32), runs, own, *operands
        )

    def block_by_block(selection: Selection, rows: PyTree) -> PyTree:
        def run_block(group: jax.Array, occupied: jax.Array, *block: PyTree) -> PyTree:
            on_rows = [partial(map_rows, branch) for branch in branches]
            return switch_or_zeros(jnp.where(occupied, group + 1, 0), on_rows, *block)

        # Every turn adds up the gradients of all branches, whose cost stands in for their size.
        row_cost = -(-total_cost // len(branches))
        return loop_over_blocks(
            run_block, selection, rows, len(branches), row_cost, total_cost // 3
        )

    if not is_static(count) or count * total_cost <= MOST_UNGROUPED_COST:
        return branch_by_branch(without_branching, selection, rows)
    loop_free = partial(branch_by_branch, on_smallest_batch)
    # An eager loop would be compiled on every call.
    if devices.axes or not is_traced:
        return loop_free(selection, rows)
    return on_one_cpu(block_by_block, loop_free, selection, rows)


def _on_all_rows(branch: Branch, own: jax.Array, rows: PyTree, filler: PyTree) -> PyTree:
    return branch(own, select_rows(own, rows, filler))


def _on_gathered_rows(
    devices: Devices, room: int, branch: Branch, own: jax.Array, rows: PyTree, filler: PyTree
) -> PyTree:
    placement, slots = devices.on_each_device(partial(_gather, room=room), own, rows)
    out = devices.on_each_device(
        combine, placement, _on_all_rows(branch, placement.real, slots, filler)
    )
    return jax.tree.map(lambda y: y.squeeze(1), out)


@partial(jax.jit, static_argnames="room")
def _gather(own: jax.Array, rows: PyTree, room: int) -> tuple[Placement, PyTree]:
    item_of = sorted_order((~own).astype(jnp.int32), 2)[:room]
    real = jnp.arange(room, dtype=jnp.int32) < own.sum(dtype=jnp.int32)
    placement = Placement.of(item_of, real, own[:, None])
    return placement, dispatch(placement, rows)


@jax.jit
def _own_rows(selection: Selection, rows: PyTree, k: int) -> tuple[jax.Array, jax.Array, PyTree]:
    """Which rows are branch k's, whether any is, and the first of them."""
    own = selection.target[:, 0] == k
    return own, own.any(), filler_from(rows, jnp.argmax(own))
