"""Runs each row through the group that its id names."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxroute._core.costs import Kind
from jaxroute._core.ids import NOWHERE, Ids, Selection
from jaxroute._mesh.routing import Spread
from jaxroute._mesh.sharding import (
    axes_of,
    leading_axes,
    replicate,
    shard_as,
    vary_together,
    varying_axes,
    without_lone_axes,
)
from jaxroute._primitives.group import sorted_by
from jaxroute._primitives.map_tiles import Task, map_tiles
from jaxroute._primitives.regroup import Placement, combine, dispatch
from jaxroute._primitives.rows import take_rows
from jaxroute._routing.families import Family, group_ranges
from jaxroute._routing.products import run_as_products, suits_products
from jaxroute._routing.unsorted import run_unsorted, suits_unsorted


def run_one_each(families: Sequence[Family], ids: Ids, x: list[jax.Array]) -> list[jax.Array]:
    """`run_routed` for one id a row, without the axis of choices."""
    may_enter_jit = all(family.trace.is_reusable for family in families)
    return (_jitted_one_each if may_enter_jit else _run_one_each)(families, ids, x)


def _run_one_each(families: Sequence[Family], ids: Ids, x: list[jax.Array]) -> list[jax.Array]:
    results = run_routed(families, jax.tree.map(lambda ids: ids[..., None], ids), x)
    return [y.squeeze(ids.values.ndim) for y in results]


_jitted_one_each = jax.jit(_run_one_each)


def run_routed(families: Sequence[Family], ids: Ids, x: list[jax.Array]) -> list[jax.Array]:
    """`ids` is `[..., k]` and `x` is `[..., *row]`. The results are `[..., k, *result]`.

    Those of ignored ids are zero, and those of bad ones NaN.
    """
    choices = ids.classify(sum(len(family.members) for family in families))
    if choices.target.size == 0:
        types = [var.aval for var in families[0].jaxpr.outvars]
        return [jnp.zeros(choices.target.shape + y.shape, y.dtype) for y in types]
    leading = leading_axes((choices, x), choices.target.ndim - 1)
    choices = jax.tree.map(lambda a: shard_as(a, (*leading, ()), choices, x), choices)
    results = _run_anywhere(families, without_lone_axes(choices), without_lone_axes(x))
    return [shard_as(y, (*leading, *axes_of(y)[len(leading) :]), choices, x) for y in results]


def _run_anywhere(families: Sequence[Family], choices: Selection, x: Any) -> list[jax.Array]:
    # The parameters of branches are separate arrays, which nobody has dealt out over devices.
    experts = without_lone_axes(families[0].own_arrays) if len(families) == 1 else []
    families = [family.stacked() for family in families]
    group = _number_groups(families, choices)
    spread = Spread.of(group, x, experts, [family.jaxpr for family in families])
    is_split = bool(varying_axes((group, x))) or (spread is not None and not spread.is_auto)
    is_unsorted = suits_unsorted(families, group.size, is_split)

    def run(experts: list[jax.Array], group: jax.Array, rows: Any) -> list[jax.Array]:
        own = [families[0].with_own_arrays(experts)] if experts else families
        return (run_unsorted if is_unsorted else _sort_and_run)(own, group, rows)

    if spread is not None and (is_split or not is_unsorted):
        return list(map(choices.blank_unselected, spread.run(run, experts, group, x)))
    rank, count = group.ndim - 1, math.prod(group.shape[:-1])
    rows = vary_together(replicate((group, x)))
    results = run(experts, *jax.tree.map(lambda a: a.reshape(count, *a.shape[rank:]), rows))
    return [choices.blank_unselected(y.reshape(*group.shape, *y.shape[2:])) for y in results]


def _number_groups(families: Sequence[Family], choices: Selection) -> jax.Array:
    """Each choice's group, counted through the families in turn, or NOWHERE."""
    ids, group = np.concatenate([family.members for family in families]), choices.target
    if (np.diff(ids) < 0).any():
        group = take_rows(jnp.argsort(ids).astype(jnp.int32), jnp.clip(group, 0, len(ids) - 1))
    return jnp.where(choices.selected, group, NOWHERE)


def _sort_and_run(families: Sequence[Family], group: jax.Array, rows: Any) -> list[jax.Array]:
    groups, placed = group_ranges(families), group != NOWHERE
    order, bounds = sorted_by(jnp.where(placed, group, groups[-1].stop).ravel(), groups[-1].stop)
    live = jnp.arange(group.size, dtype=jnp.int32) < bounds[-1]
    placement = Placement.of(jnp.where(live, order, order[0]), live, placed)
    return combine(placement, _run_sorted(families, bounds, live, dispatch(placement, rows)))


def _run_sorted(
    families: Sequence[Family], bounds: jax.Array, live: jax.Array, rows: Any
) -> list[jax.Array]:
    operands, tasks = [(Kind.ROWS, x) for x in rows], []
    for family, own in zip(families, group_ranges(families), strict=True):
        positions = range(len(operands), len(operands) + len(family.kinds))
        tasks.append(Task(family.jaxpr, own, (*positions, *range(len(rows)))))
        operands += [
            (kind, vary_together((x, bounds))[0] if kind is Kind.GROUPS else x)
            for kind, x in zip(family.kinds, family.parameters, strict=True)
        ]
    if len(families) == 1 and suits_products(families[0], live.shape[0]):
        return run_as_products(tasks[0].jaxpr, bounds, live, [operands[k] for k in tasks[0].reads])
    operands = [(kind, replicate(x) if kind is Kind.GROUPS else x) for kind, x in operands]
    return map_tiles(tasks, bounds, [*operands, (Kind.ROWS, live)], live.shape[0])
