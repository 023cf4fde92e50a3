"""Any functions of one row, each run on its own groups of sorted rows, a tile at a time."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxroute._core.arrays import keep_rows, select_rows
from jaxroute._core.costs import Kind, RowCosts
from jaxroute._core.jaxprs import Jaxpr, is_side_effect, replace_equations, walk
from jaxroute._mesh.local import collective_axes
from jaxroute._mesh.sharding import (
    axes_of,
    row_type,
    shard_as,
    stacked_type,
    vary_along,
    varying_axes,
)
from jaxroute._primitives.over_groups import expand, over_groups
from jaxroute._primitives.tile_loop import Arrays, Stage
from jaxroute._primitives.tiled import Part, Tiled


class Task(NamedTuple):
    """A jaxpr of one row, the groups that it runs on, and which operands it takes."""

    jaxpr: Jaxpr
    groups: range
    reads: tuple[int, ...]


def map_tiles(
    tasks: Sequence[Task], bounds: jax.Array, operands: Arrays, count: Any
) -> list[jax.Array]:
    """The `count` rows of results, which are alike for all tasks. See `over_groups`."""
    inputs = tuple(
        Part(kind, row_type(jax.typeof(x), int(kind is not Kind.SHARED), keeps_split=True))
        for kind, x in operands
    )
    outputs = tuple(
        Part(Kind.ROWS, row_type(each[0], 0, varying_axes((bounds, each)), keeps_split=True))
        for each in zip(*([var.aval for var in t.jaxpr.outvars] for t in tasks), strict=True)
    )
    costs = tuple(RowCosts.of(t.jaxpr, [inputs[k].kind for k in t.reads]) for t in tasks)
    flag = row_type(jax.typeof(bounds), 1).update(dtype=jnp.dtype(bool))
    # A function that communicates along an axis needs the same ids all along it anyway.
    lockstep = frozenset().union(*(collective_axes(task.jaxpr) for task in tasks))

    def work(tasks: Sequence[Task], outputs: tuple[Part, ...]) -> Tiled:
        stages = tuple(_stage(task, inputs, outputs) for task in tasks)
        return Tiled(stages, costs, inputs, outputs, flag, lockstep)

    arrays = vary_along(varying_axes(bounds) - lockstep, [x for _, x in operands])
    _run_side_effects(bounds, work(tasks, ()), arrays)
    quiet = [
        task._replace(jaxpr=replace_equations(task.jaxpr, is_side_effect, lambda *_: []))
        for task in tasks
    ]
    types = [stacked_type(output.aval, count) for output in outputs]
    return over_groups(bounds, work(quiet, outputs), arrays, types)


def _run_side_effects(bounds: jax.Array, work: Tiled, arrays: list[jax.Array]) -> None:
    """Nothing can see into a primitive, so checks and prints get a loop that has no results.

    JAX drops it unless it has such effects, or checkify gives it some.
    """
    # With Explicit axes, vmap can slice an array at a batched position only if it is batched too.
    arrays = [
        x if kind is Kind.SHARED else select_rows(bounds[0] == 0, x, x)
        for kind, x in zip(work.operand_kinds, lax.stop_gradient(arrays), strict=True)
    ]
    expand("cpu", bounds, *arrays, work=work, types=())


def _stage(task: Task, inputs: Sequence[Part], outputs: Sequence[Part]) -> Stage:
    axes = [0 if inputs[k].kind is Kind.ROWS else None for k in task.reads]

    def body(live: jax.Array, *parts: jax.Array) -> list[jax.Array]:
        # The other rows become copies of a live one. The function may be singular on them as they
        # are, or at zero, and a zero cotangent doesn't cancel an infinite derivative.
        real = jnp.argmax(live)
        filled = [
            x if axis is None else select_rows(live, x, lax.stop_gradient(x[real]))
            for x, axis in zip(parts, axes, strict=True)
        ]
        results = jax.vmap(lambda _, row: walk(task.jaxpr, row), (0, axes))(live, filled)
        return [
            shard_as(vary_along(varying_axes(like), keep_rows(live, y)), ((), *axes_of(like)), like)
            for y, (_, like) in zip(results, outputs, strict=False)
        ]

    return Stage(body, task.groups, task.reads, tuple(range(len(outputs))))
