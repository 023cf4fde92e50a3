"""Running each row through its own expert."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxroute._core.arrays import (
    ArrayInput,
    PyTree,
    accumulator_dtype,
    as_array,
    as_tree,
    is_inexact,
    keep_rows,
    per_row,
    select_rows,
)
from jaxroute._core.devices import Devices, switch_or_zeros
from jaxroute._core.ids import Route, check_ids
from jaxroute._core.platforms import on_one_cpu
from jaxroute._core.regroup import combine, dispatch, filler_from
from jaxroute._core.row_functions import check_leading_axes, describe, one_row, over_rows, rebound
from jaxroute._core.rows import take_rows
from jaxroute._ops.blocks import (
    block_size,
    choices_of,
    group_into_blocks,
    loop_over_blocks,
    run_routed,
    widened,
)
from jaxroute._ops.embed_id import embed_id

Expert = Callable[[Any, Any], Any]

# Up to here, giving each row its own copy of the parameters is cheaper than sorting the rows.
MOST_COPIED_PARAMETERS = 100_000
# Up to this many multiply-adds, the filler that one batch of blocks runs costs less than a loop.
MOST_UNLOOPED_COST = 10_000_000


def route(
    ids: ArrayInput,
    expert: Expert,
    params: PyTree,
    x: PyTree,
    *,
    weights: ArrayInput | None = None,
    ignore_label: int | None = None,
) -> PyTree:
    """Runs each row through its own expert: `out[i] = expert(params[ids[i]], x[i])`.

    No row is dropped, whatever the load. An expert without rows gets a zero gradient, even if its
    parameters are NaN. A bad id raises `IndexError` if it is concrete; traced, its row is NaN.

    Args:
      ids: Integers, shaped like the leading axes of `x`; with `weights`, `[..., k]`.
      expert: A function of one expert's parameters and one row, returning any pytree.
      params: A pytree whose leaves are `[experts, ...]`.
      x: A pytree of rows.
      weights: `[..., k]`. The result is then the weighted sum of each row's k experts.
      ignore_label: Any integer. Such a choice adds zero, and nothing is computed from its row.

    Example:
      >>> route([1, 0, 1], jnp.multiply, jnp.array([2, 10]), jnp.array([1, 2, 3])).tolist()
      [10, 4, 30]
    """
    if not callable(expert):
        raise TypeError(
            f"route: expert must be a function of (params, row), got {type(expert).__name__}."
        )
    params, x = as_tree("route", "params", params), as_tree("route", "x", x)
    experts = _count_experts(params)
    checked = check_ids("route", ids, experts, ignore_label, of="experts")
    shape, source = checked.values.shape, "the shape of ids (ids of shape [..., k] need weights)"
    if weights is not None:
        weights = as_array("route", "weights", weights)
        if weights.shape != shape or not shape or jnp.iscomplexobj(weights):
            raise ValueError(
                f"route: weights must be real and have the shape [..., k] of ids, {shape}, "
                f"got {weights.dtype}{list(weights.shape)}."
            )
        shape, source = shape[:-1], "the shape of ids without its last axis"
    check_leading_axes("route", "x", x, shape, source)

    result, row_cost = describe(
        "route", expert, (checked, x), one_row(params, 1), one_row(x, len(shape))
    )
    choices = choices_of(checked, experts, weights is None)
    out = run_routed(partial(_run, expert, row_cost), choices, x, result, params)
    if weights is None:
        return jax.tree.map(lambda y: y.squeeze(len(shape)), out)
    return _weighted_sum(choices, weights, out)


def _count_experts(params: PyTree) -> int:
    leaves = jax.tree.leaves(params)
    if not leaves or not leaves[0].ndim or not len(leaves[0]):
        raise ValueError("route: params must hold arrays of shape [experts, ...], with 1 or more.")
    check_leading_axes("route", "params", params, leaves[0].shape[:1], "the number of experts")
    return len(leaves[0])


@jax.jit
def _weighted_sum(choices: Route, weights: jax.Array, out: PyTree) -> PyTree:
    weights = keep_rows(choices.selected, weights)

    def total(y: jax.Array) -> jax.Array:
        if not is_inexact(y):
            raise TypeError(
                f"route: weights can't mix an expert's {y.dtype} output. Return floats."
            )
        wide = accumulator_dtype(y.dtype, weights.dtype)
        return (
            (y.astype(wide) * per_row(weights.astype(wide), y))
            .sum(weights.ndim - 1)
            .astype(y.dtype)
        )

    return jax.tree.map(total, out)


def _params_of(params: PyTree, group: jax.Array) -> PyTree:
    return jax.tree.map(
        lambda p: embed_id(group, p) if is_inexact(p) else take_rows(p, group), params
    )


def _run(
    expert: Expert, row_cost: int, devices: Devices, choices: Route, rows: PyTree, params: PyTree
) -> PyTree:
    items, experts = choices.target.size, len(jax.tree.leaves(params)[0])
    parameters = sum(math.prod(leaf.shape[1:]) for leaf in jax.tree.leaves(params))
    expert = rebound(expert, params, rows)
    on_block, any_selected = over_rows(expert, (None, 0)), choices.selected.any()

    def filler(choices: Route, rows: PyTree) -> tuple[jax.Array, PyTree]:
        """An expert, and a row that it really gets."""
        item, k = jnp.argmax(choices.selected), choices.target.shape[1]
        own = filler_from(choices.target.ravel(), item), filler_from(rows, item // k)
        return devices.borrow_unless(any_selected, own)

    def one_by_one(choices: Route, rows: PyTree) -> PyTree:
        each = jax.tree.map(lambda x: jnp.repeat(x, choices.target.shape[1], axis=0), rows)
        pairs = choices.target.ravel(), each
        group, each = select_rows(choices.selected.ravel(), pairs, filler(choices, rows))
        out = devices.switch(any_selected, [over_rows(expert)], _params_of(params, group), each)
        return jax.tree.map(lambda y: y.reshape(*choices.target.shape, *y.shape[1:]), out)

    def all_blocks_at_once(choices: Route, rows: PyTree) -> PyTree:
        blocks = group_into_blocks(
            choices, experts, block_size(items, experts, items / experts / 2)
        )
        group, slots = blocks.group, dispatch(blocks.placement, rows)
        if devices.axes:
            group, slots = select_rows(any_selected, (group, slots), filler(choices, rows))
        out = devices.switch(any_selected, [jax.vmap(on_block)], _params_of(params, group), slots)
        return combine(blocks.placement, out)

    def block_by_block(choices: Route, rows: PyTree) -> PyTree:
        wide = jax.tree.map(widened, params)

        def run_block(group: jax.Array, occupied: jax.Array, rows: PyTree) -> PyTree:
            own = jax.tree.map(
                lambda p, like: p.astype(like.dtype) if is_inexact(p) else p,
                _params_of(wide, group),
                params,
            )
            return switch_or_zeros(occupied.astype(jnp.int32), [on_block], own, rows)

        return loop_over_blocks(run_block, choices, rows, experts, row_cost, parameters)

    if items <= experts or items * parameters <= MOST_COPIED_PARAMETERS:
        return one_by_one(choices, rows)
    if devices.axes or items * row_cost <= MOST_UNLOOPED_COST:
        return all_blocks_at_once(choices, rows)
    return on_one_cpu(block_by_block, all_blocks_at_once, choices, rows)
