"""Running each row through its own expert."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.core
import jax.numpy as jnp

from jaxroute._core.arrays import (
    ArrayInput,
    PyTree,
    accumulator_dtype,
    as_array,
    as_tree,
    is_inexact,
    is_static,
    keep_rows,
    per_row,
    select_rows,
)
from jaxroute._core.derivatives import cast_back, widened
from jaxroute._core.ids import Selection, check_ids
from jaxroute._core.row_functions import check_leading_axes, map_rows, one_row, trace_row_function
from jaxroute._mesh.devices import Devices, stop_gradient_unless, switch_or_zeros
from jaxroute._mesh.sharding import replicate, vary_together
from jaxroute._ops.blocks import (
    block_size,
    choices_of,
    group_into_blocks,
    loop_over_blocks,
    run_routed,
)
from jaxroute._ops.embed_id import embed_id
from jaxroute._primitives.platforms import on_one_cpu
from jaxroute._primitives.regroup import combine, dispatch, filler_from
from jaxroute._primitives.rows import take_rows

Expert = Callable[[Any, Any], Any]

# Up to this total, plus an allowance for each row, giving each row its own copy of the parameters
# is cheaper than sorting the rows.
MOST_COPIED_PARAMETERS = 100_000
FREE_PARAMETERS_PER_ROW = 32
# Up to this many multiply-adds, the filler that one batch of blocks runs costs less than a loop.
MOST_UNLOOPED_COST = 10_000_000

STACK_ADVICE = (
    " If params lists one pytree for each expert, stack them:"
    " jax.tree.map(lambda *leaves: jnp.stack(leaves), *params)."
)


@jax.named_scope("route")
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

    try:
        expert, result, row_cost = trace_row_function(
            expert, one_row(params, 1), one_row(x, len(shape))
        )
    except (TypeError, ValueError, IndexError, AttributeError, KeyError) as error:
        # A list of bare arrays is as likely to be one expert's layers, each of them stacked.
        if _looks_unstacked(params) and not isinstance(params[0], jax.Array):
            raise ValueError(f"route: expert raised {error!r}.{STACK_ADVICE}") from error
        raise
    choices = choices_of(checked, experts, weights is None)
    out = run_routed(partial(_run, expert, params, row_cost), choices, x, result)
    if weights is None:
        return jax.tree.map(lambda y: y.squeeze(len(shape)), out)
    return _weighted_sum(choices, weights, out)


def _count_experts(params: PyTree) -> int:
    leaves, fix = jax.tree.leaves(params), STACK_ADVICE if _looks_unstacked(params) else ""
    if not leaves or not leaves[0].ndim or not len(leaves[0]):
        raise ValueError(
            f"route: params must hold arrays of shape [experts, ...], with 1 or more.{fix}"
        )
    check_leading_axes("route", "params", params, leaves[0].shape[:1], "the number of experts", fix)
    return len(leaves[0])


def _looks_unstacked(params: PyTree) -> bool:
    if not isinstance(params, list | tuple) or len(params) < 2:
        return False
    layouts = {(jax.tree.structure(p), *map(jnp.shape, jax.tree.leaves(p))) for p in params}
    return len(layouts) == 1


@jax.jit
def _weighted_sum(choices: Selection, weights: jax.Array, out: PyTree) -> PyTree:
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
    expert: Expert,
    params: PyTree,
    row_cost: int,
    devices: Devices,
    choices: Selection,
    rows: PyTree,
) -> PyTree:
    (_, k), experts = choices.target.shape, len(jax.tree.leaves(params)[0])
    items, any_selected = choices.target.size // devices.size, choices.selected.any()
    parameters = sum(math.prod(leaf.shape[1:]) for leaf in jax.tree.leaves(params))
    params = jax.tree.map(lambda p: vary_together((p, any_selected))[0], replicate(params))
    expert = devices.with_closure_frozen_unless(any_selected, expert, params, rows)

    def on_block(own: PyTree, rows: PyTree, real: jax.Array) -> PyTree:
        return map_rows(partial(expert, own), real, rows)

    def run_where(
        real: jax.Array, fn: Callable[..., PyTree], group: jax.Array, slots: PyTree
    ) -> PyTree:
        """Runs `fn` on every slot. Those that aren't real get an expert and a row that it has."""
        row = jnp.argmax(choices.selected.any(1))
        filler = (
            filler_from(choices.target.max(1, where=choices.selected, initial=0), row),
            filler_from(rows, row),
        )
        group, slots = select_rows(
            real, (group, slots), devices.filler_from_any_device(any_selected, filler)
        )
        own = _params_of(
            stop_gradient_unless(any_selected, params) if devices.axes else params, group
        )
        return devices.switch(any_selected, [fn], own, slots)

    def one_by_one(choices: Selection, rows: PyTree) -> PyTree:
        def spread(choices: Selection, rows: PyTree) -> PyTree:
            each = jax.tree.map(lambda x: jnp.repeat(x, k, axis=0), rows)
            return choices.selected.ravel(), choices.target.ravel(), each

        def regroup(out: PyTree) -> PyTree:
            return jax.tree.map(lambda y: y.reshape(items // k, k, *y.shape[1:]), out)

        real, group, each = devices.on_each_device(spread, choices, rows)
        return devices.on_each_device(regroup, run_where(real, jax.vmap(expert), group, each))

    def all_blocks_at_once(choices: Selection, rows: PyTree) -> PyTree:
        def group(choices: Selection, rows: PyTree) -> PyTree:
            blocks = group_into_blocks(choices, experts, block_size(items, experts))
            return blocks, dispatch(blocks.placement, rows)

        blocks, slots = devices.on_each_device(group, choices, rows)
        on_blocks = partial(jax.vmap(on_block), real=blocks.placement.real)
        out = run_where(blocks.occupied, on_blocks, blocks.group, slots)
        return devices.on_each_device(combine, blocks.placement, out)

    def block_by_block(choices: Selection, rows: PyTree) -> PyTree:
        wide = jax.tree.map(widened, params)

        def run_block(
            group: jax.Array, occupied: jax.Array, real: jax.Array, rows: PyTree
        ) -> PyTree:
            own = jax.tree.map(cast_back, _params_of(wide, group), params)
            return switch_or_zeros(occupied.astype(jnp.int32), [on_block], own, rows, real)

        return loop_over_blocks(run_block, choices, rows, experts, row_cost, parameters)

    if not is_static(items, parameters):
        return all_blocks_at_once(choices, rows)
    if items <= experts or items * (parameters - FREE_PARAMETERS_PER_ROW) <= MOST_COPIED_PARAMETERS:
        return one_by_one(choices, rows)
    # An eager loop would be compiled on every call.
    is_eager = not isinstance(choices.target, jax.core.Tracer)
    if devices.axes or is_eager or items * row_cost <= MOST_UNLOOPED_COST:
        return all_blocks_at_once(choices, rows)
    return on_one_cpu(block_by_block, all_blocks_at_once, choices, rows)
