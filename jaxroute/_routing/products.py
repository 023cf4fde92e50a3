"""Runs a function of one row on all sorted rows at once, an equation at a time.

A product of a row with a matrix of parameters becomes `grouped_matmul`. An equation whose
parameters are no larger than a row is vmapped, and any other runs in tiles.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.core
import jax.numpy as jnp
from jax import lax
from jax.extend.core import primitives

from jaxroute._core.arrays import is_inexact, select_rows
from jaxroute._core.costs import Kind, all_steps, assumed, largest, size_of, steps_of
from jaxroute._core.derivatives import cast_back, stop_gradient_unless, widened
from jaxroute._core.jaxprs import (
    Equation,
    Jaxpr,
    bind,
    called_jaxpr,
    equations_within,
    must_not_run_idle,
    walk,
)
from jaxroute._mesh.products import product_of_split_matrices, ready_to_merge
from jaxroute._mesh.sharding import axes_of, on_any_device, replicate, varying_axes
from jaxroute._primitives.forms import named_form
from jaxroute._primitives.map_tiles import Task, map_tiles
from jaxroute._primitives.over_groups import group_of_rows
from jaxroute._primitives.regroup import gather_entries
from jaxroute._primitives.tile_loop import Arrays
from jaxroute._routing.families import LOOKUPS, Family

# This form stores every row's activations. Beyond both limits, tiles are worth their second pass.
MOST_WIDENING, MOST_STORED_VALUES = 8, 2**23
# Work beyond this many multiply-adds for each value is worth skipping for ignored rows.
MOST_VMAPPED_COST = 256
# These turn a zero gradient into a zero gradient, whatever their operands hold.
MOVES = {"transpose", "reshape", "squeeze", "broadcast_in_dim", "convert_element_type"}
MOVES |= {"slice", "split", "concatenate", "copy", "stop_gradient", "pvary", "name"}


def suits_products(family: Family, items: Any) -> bool:
    """Whether this form is better than running the whole function in tiles."""
    jaxpr, costs, items = family.jaxpr, family.costs, assumed(items)
    if named_form.value == "tiled" or not costs.own_parameters:
        return False
    if must_not_run_idle(jaxpr):
        return False
    if any(any(axes_of(var.aval)) for var in jaxpr.invars):
        return False
    # Work on parameters alone is done for all groups, so it mustn't outgrow what is stored.
    room = costs.own_parameters if items >= len(family.members) else costs.widest
    for eqn, kind, _ in all_steps(jaxpr, family.input_kinds):
        is_free = eqn.primitive.name in ("transpose", "convert_element_type")
        if kind is Kind.GROUPS and not is_free and largest([*eqn.invars, *eqn.outvars]) > room:
            return False
    return costs.widest <= MOST_WIDENING * costs.moved or items * costs.widest <= MOST_STORED_VALUES


class Value(NamedTuple):
    """An array of some kind. A parameter's transpose and cast wait for a product to take them."""

    kind: Kind
    stored: Any
    transposed: bool = False
    dtype: Any = None
    lacks_filler: bool = False
    """Whether the rows that aren't live are zeros, rather than copies of the first."""


class Layout(NamedTuple):
    """Where the sorted rows are."""

    bounds: jax.Array
    live: jax.Array

    def array(self, value: Value) -> Any:
        """With all that was put off."""
        x = replicate(value.stored) if value.kind is Kind.GROUPS else value.stored
        x = x.swapaxes(-1, -2) if value.transposed else x
        x = x if value.dtype is None else x.astype(value.dtype)
        return select_rows(self.live, x, lax.stop_gradient(x[0])) if value.lacks_filler else x

    def raised(self, value: Value, kind: Kind) -> tuple[Any, int | None]:
        """A value as an operand of that kind, and its axis. What is idle sends it no gradient."""
        x, groups = self.array(value), self.bounds.shape[0] - 1
        if value.kind is Kind.ROWS:
            return x, 0
        if value.kind is Kind.GROUPS and kind is Kind.ROWS:
            group = group_of_rows(self.bounds, self.live.shape[0])
            group = jnp.where(self.live, group, jnp.minimum(group[0], groups - 1))
            return gather_entries(x, group, self.live), 0
        used = self.live if kind is Kind.ROWS else jnp.diff(self.bounds) > 0
        if value.kind is Kind.GROUPS:
            return stop_gradient_unless(used, x), 0
        if not isinstance(x, jax.core.Tracer) or not is_inexact(x):
            return x, None
        if kind is Kind.SHARED:
            return stop_gradient_unless(on_any_device(used.any(), like=x), x), None
        return cast_back(stop_gradient_unless(used, lax.broadcast(widened(x), used.shape)), x), 0


def run_as_products(
    jaxpr: Jaxpr, bounds: jax.Array, live: jax.Array, inputs: Arrays
) -> list[jax.Array]:
    """The results for all rows, of which only the live ones mean anything."""
    layout = Layout(bounds, live)
    results = _evaluate(layout, jaxpr, [Value(*each) for each in inputs])
    arrays = [layout.raised(y._replace(lacks_filler=False), Kind.ROWS) for y in results]
    return [lax.broadcast(y, live.shape) if axis is None else y for y, axis in arrays]


def _evaluate(layout: Layout, jaxpr: Jaxpr, inputs: Sequence[Value]) -> list[Value]:
    def apply(eqn: Equation, operands: list[Value]) -> list[Value]:
        kind = max((x.kind for x in operands), default=Kind.SHARED)
        if eqn.primitive is primitives.remat_p:
            return _rematerialized(layout, eqn, operands)
        if body := called_jaxpr(eqn):
            return _evaluate(layout, body, operands)
        if kind is not Kind.ROWS:
            return _put_off(eqn, operands) or _vmapped(layout, eqn, operands, kind)
        if _suits_vmap(layout, eqn, operands):
            return _vmapped(layout, eqn, operands, kind)
        return _product(layout, eqn, operands) or _tiled(layout, eqn, operands)

    return walk(jaxpr, inputs, apply, lambda value, _: Value(Kind.SHARED, value))


def _rematerialized(layout: Layout, eqn: Equation, operands: list[Value]) -> list[Value]:
    results = []

    def run(layout: Layout, *arrays: Any) -> list[Any]:
        inputs = [value._replace(stored=x) for value, x in zip(operands, arrays, strict=True)]
        values = _evaluate(layout, eqn.params["jaxpr"], inputs)
        results[:] = [value._replace(stored=None) for value in values]
        return [value.stored for value in values]

    options = {"prevent_cse": bool(eqn.params["prevent_cse"]), "policy": eqn.params["policy"]}
    arrays = jax.checkpoint(run, **options)(layout, *(value.stored for value in operands))
    return [value._replace(stored=x) for value, x in zip(results, arrays, strict=True)]


def _is_plain_float(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize >= 2


def _put_off(eqn: Equation, operands: list[Value]) -> list[Value] | None:
    name, result = eqn.primitive.name, eqn.outvars[0]
    if name == "transpose" and eqn.params["permutation"] == (1, 0):
        return [operands[0]._replace(transposed=not operands[0].transposed)]
    is_cast = name == "convert_element_type" and result.aval.ndim >= 2
    if is_cast and operands[0].dtype is None and _is_plain_float(result.aval.dtype):
        is_real = not jnp.issubdtype(eqn.invars[0].aval.dtype, jnp.complexfloating)
        return [operands[0]._replace(dtype=result.aval.dtype)] if is_real else None
    return None


def _suits_vmap(layout: Layout, eqn: Equation, operands: list[Value]) -> bool:
    pairs = list(zip(eqn.invars, operands, strict=True))
    room = largest([*eqn.outvars, *(var for var, x in pairs if x.kind is Kind.ROWS)])
    steps = steps_of(eqn, [x.kind for x in operands])
    names = {inner.primitive.name for inner in equations_within(eqn)}
    if sum(step.multiply_adds for step in steps) > MOST_VMAPPED_COST * room:
        return False
    for var, x in pairs:
        # A copy of a table for each row could not be trained sparsely. A body that was traced for
        # a parameter that all devices share could not take each device's own copies.
        is_raised = x.kind is Kind.SHARED and is_inexact(var.aval) and not hasattr(var, "val")
        changes_type = steps[0].eqn is not eqn and varying_axes(layout) - varying_axes(var.aval)
        if size_of(var) > room or (is_raised and (names & LOOKUPS or changes_type)):
            return False
    return True


def _vmapped(layout: Layout, eqn: Equation, operands: list[Value], kind: Kind) -> list[Value]:
    if eqn.primitive.name in MOVES and all(x.kind is kind for x in operands):
        raised = [(layout.array(x), 0) for x in operands]
    else:
        raised = [layout.raised(x, kind) for x in operands]
    arrays, axes = [x for x, _ in raised], [axis for _, axis in raised]
    if kind is Kind.SHARED:
        return [Value(kind, y) for y in bind(eqn, arrays)]
    return [Value(kind, y) for y in jax.vmap(lambda xs: bind(eqn, xs), (axes,))(arrays)]


def _product(layout: Layout, eqn: Equation, operands: list[Value]) -> list[Value] | None:
    if eqn.primitive is not primitives.dot_general_p or operands[0].kind is operands[1].kind:
        return None
    contracted, batch = eqn.params["dimension_numbers"]
    if any(batch) or not all(_is_plain_float(v.aval.dtype) for v in (*eqn.invars, *eqn.outvars)):
        return None
    if not all(size_of(var) for var in eqn.invars):
        return None
    order = 1 if operands[0].kind is Kind.ROWS else -1
    (row, parameter), (row_axes, own_axes) = operands[::order], contracted[::order]
    matrices, bounds = jnp.asarray(parameter.stored), layout.bounds
    if parameter.kind is Kind.SHARED:
        matrices, bounds = matrices[None], jnp.stack([bounds[0], bounds[-1]])
    own_axes = [1 - axis if parameter.transposed else axis for axis in own_axes]
    row_axes = [axis for _, axis in sorted(zip(own_axes, row_axes, strict=True))]

    # Whichever end of the matrices the contracted axes lie at, they are used where they are.
    transposed = 0 not in own_axes
    matrices, own_free = _as_matrices(matrices, sorted(own_axes), last=transposed)
    rows, row_free = _as_matrices(row.stored, row_axes, last=True)
    result = product_of_split_matrices(
        lax.collapse(rows, 0, 2),
        matrices,
        bounds * rows.shape[1],
        eqn.outvars[0].aval.dtype,
        transposed=transposed,
        rounding=parameter.dtype,
        precision=eqn.params["precision"],
    ).reshape(*rows.shape[:2], math.prod(own_free))
    result = result if order == 1 else result.swapaxes(1, 2)
    shape = (*row_free, *own_free) if order == 1 else (*own_free, *row_free)
    return [Value(Kind.ROWS, result.reshape(rows.shape[0], *shape), lacks_filler=True)]


def _as_matrices(x: jax.Array, axes: Sequence[int], last: bool) -> tuple[jax.Array, list[Any]]:
    """Each entry as a matrix, with `axes` as its `last` or first one. Also the others' shape."""
    contracted = [axis + 1 for axis in axes]
    free = [axis for axis in range(1, x.ndim) if axis not in contracted]
    sides = (free, contracted) if last else (contracted, free)
    sizes = [math.prod(x.shape[axis] for axis in side) for side in sides]
    whole = ready_to_merge(x, [side[0] for side in sides if side])
    matrices = whole.transpose(0, *sides[0], *sides[1]).reshape(x.shape[0], *sizes)
    return matrices, [x.shape[axis] for axis in free]


def _tiled(layout: Layout, eqn: Equation, operands: list[Value]) -> list[Value]:
    jaxpr = jax.make_jaxpr(lambda *xs: bind(eqn, xs))(*(var.aval for var in eqn.invars))
    task = Task(jaxpr, range(layout.bounds.shape[0] - 1), tuple(range(len(operands))))
    arrays = [(x.kind, layout.array(x._replace(lacks_filler=False))) for x in operands]
    results = map_tiles([task], layout.bounds, arrays, layout.live.shape[0])
    return [Value(Kind.ROWS, y, lacks_filler=True) for y in results]
