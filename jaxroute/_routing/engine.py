"""Runs each row through the group that its id names."""

import itertools
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxroute._core.arrays import PyTree
from jaxroute._core.costs import Kind
from jaxroute._core.ids import Ids, Selection
from jaxroute._mesh.devices import Devices
from jaxroute._mesh.sharding import replicate, shard_count, vary_together
from jaxroute._primitives.group import sorted_by
from jaxroute._primitives.map_tiles import Task, map_tiles
from jaxroute._primitives.regroup import Placement, combine, dispatch
from jaxroute._primitives.rows import take_rows
from jaxroute._routing.families import Family
from jaxroute._routing.products import run_as_products, suits_products
from jaxroute._routing.unsorted import run_unsorted, suits_unsorted


@jax.jit
def run_one_each(families: Sequence[Family], ids: Ids, x: list[jax.Array]) -> list[jax.Array]:
    """`run_routed` for one id a row, without the axis of choices."""
    results = run_routed(families, jax.tree.map(lambda ids: ids[..., None], ids), x)
    return [y.squeeze(ids.values.ndim) for y in results]


def run_routed(families: Sequence[Family], ids: Ids, x: list[jax.Array]) -> list[jax.Array]:
    """`ids` is `[..., k]` and `x` is `[..., *row]`. The results are `[..., k, *result]`.

    Those of ignored ids are zero, and those of bad ones NaN.
    """
    choices = ids.classify(sum(len(family.members) for family in families))
    if choices.target.size == 0:
        types = [var.aval for var in families[0].jaxpr.outvars]
        return [jnp.zeros(choices.target.shape + y.shape, y.dtype) for y in types]
    rank = choices.target.ndim - 1
    devices = Devices.holding((choices, x), rank)
    choices, x = devices.place((choices, x))
    families = [family.stacked() for family in families]
    shape = [n // shard_count(choices.target, k) for k, n in enumerate(choices.target.shape)]

    def flatten(tree: PyTree) -> PyTree:
        return jax.tree.map(lambda a: a.reshape(math.prod(shape[:-1]), *a.shape[rank:]), tree)

    def unflatten(results: list[jax.Array]) -> list[jax.Array]:
        return [y.reshape(*shape, *y.shape[2:]) for y in results]

    run = partial(_run, families, devices.is_one)
    return list(
        map(choices.blank_unselected, devices.for_each(flatten, run, unflatten, (choices, x)))
    )


def _run(families: Sequence[Family], is_one_device: bool, inputs: Any) -> list[jax.Array]:
    """For `[rows, k]` choices."""
    choices, rows = inputs
    groups, group = _number_groups(families, choices)
    if suits_unsorted(families, group.size, is_one_device):
        return run_unsorted(families, groups, group, rows)
    order, bounds = sorted_by(group.ravel(), groups[-1].stop)
    live = jnp.arange(group.size, dtype=jnp.int32) < bounds[-1]
    placement = Placement.of(jnp.where(live, order, order[0]), live, choices.selected)
    return combine(
        placement, _run_sorted(families, groups, bounds, live, dispatch(placement, rows))
    )


def _number_groups(families: Sequence[Family], choices: Selection) -> tuple[list[range], jax.Array]:
    """Each family's range of groups, and each choice's group, or if it has none their number."""
    firsts = list(itertools.accumulate((len(family.members) for family in families), initial=0))
    ids, group = np.concatenate([family.members for family in families]), choices.target
    if (np.diff(ids) < 0).any():
        group = take_rows(jnp.argsort(ids).astype(jnp.int32), jnp.maximum(group, 0))
    ranges = list(itertools.starmap(range, itertools.pairwise(firsts)))
    return ranges, jnp.where(choices.selected, group, firsts[-1])


def _run_sorted(
    families: Sequence[Family], groups: Sequence[range], bounds: jax.Array, live: Any, rows: Any
) -> list[jax.Array]:
    operands, tasks = [(Kind.ROWS, x) for x in rows], []
    for family, own in zip(families, groups, strict=True):
        positions = range(len(operands), len(operands) + len(family.kinds))
        tasks.append(Task(family.jaxpr, own, (*positions, *range(len(rows)))))
        operands += [
            (kind, vary_together((replicate(x), bounds))[0] if kind is Kind.GROUPS else x)
            for kind, x in zip(family.kinds, family.parameters, strict=True)
        ]
    if len(families) == 1 and suits_products(families[0], live.shape[0]):
        return run_as_products(tasks[0].jaxpr, bounds, live, [operands[k] for k in tasks[0].reads])
    return map_tiles(tasks, bounds, [*operands, (Kind.ROWS, live)], live.shape[0])
