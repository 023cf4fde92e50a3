"""Work on rows that are sorted by group, as one JAX primitive.

Group `g` has the rows `bounds[g]:bounds[g + 1]`. Rows past the last bound are never read, and their
results are zero. Such work takes loops of unknown length, which JAX can't differentiate or batch
well, so it stays whole until it is lowered.

vmap adds a "lane": one more leading axis on every array, of size 1 where all lanes share an operand
or add up a result.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxroute._core.costs import Kind
from jaxroute._core.derivatives import cast_back, widened
from jaxroute._core.jaxprs import Equation, Jaxpr
from jaxroute._mesh.local import run_lanes_locally
from jaxroute._mesh.sharding import (
    AxisNames,
    axes_of,
    device_count,
    flat_axes,
    mesh_of,
    row_type,
    stacked_type,
)
from jaxroute._primitives.forms import named_form, run_by_compiling
from jaxroute._primitives.group import inverse_order, sorted_by
from jaxroute._primitives.rows import take_rows
from jaxroute._primitives.runs import Runs

Program = Callable[[jax.Array, Sequence[jax.Array], Sequence[Any]], Sequence[jax.Array]]
"""`program(bounds, operands, result_types)`, for one lane."""


Lanes = tuple[AxisNames, ...]
"""For each lane, the mesh axes that split it."""


class Work(Protocol):
    """In the rules, a tangent or cotangent of zero is None, and `run` is `over_groups` itself."""

    @property
    def operand_kinds(self) -> tuple[Kind, ...]: ...

    @property
    def result_kinds(self) -> tuple[Kind, ...]: ...

    def program(self, platform: str, rows: Any, groups: int) -> Program:
        """For "cpu", "tpu", "default", or "static", which has only loops of known length."""
        ...

    def push_forward(self, run: Any, operands: Any, tangents: Any, types: Any) -> list[Any]:
        """The tangents of the results."""
        ...

    def pull_back(self, run: Any, operands: Any, cotangents: Any) -> list[Any]:
        """The cotangents of those operands that are `UndefinedPrimal`."""
        ...


def over_groups(
    bounds: jax.Array,
    work: Work,
    operands: Sequence[jax.Array],
    types: Sequence[Any],
    lanes: Lanes = (),
) -> list[jax.Array]:
    """Does the work, whose results have these types."""
    return OVER_GROUPS.bind(bounds, *operands, work=work, types=tuple(types), lanes=lanes)


def group_of_rows(bounds: jax.Array, count: Any) -> jax.Array:
    """For each row its group, or the number of groups."""
    return Runs(jnp.zeros(count, jnp.int32), bounds=bounds).run_of_member()


def expand(
    platform: str,
    bounds: jax.Array,
    *operands: jax.Array,
    work: Work,
    types: Any,
    lanes: Lanes = (),
) -> Sequence[jax.Array]:
    """The primitive as plain JAX."""
    devices = device_count(mesh_of(bounds), flat_axes(lanes))
    count = _row_count(work, len(lanes), operands, types) * math.prod(bounds.shape[:-1]) // devices
    run = functools.partial(_in_lanes, work, work.program(platform, count, bounds.shape[-1] - 1))
    return (
        run_lanes_locally(run, lanes, bounds, operands, types)
        if any(lanes)
        else run(bounds, operands, types)
    )


@functools.lru_cache(maxsize=8)
def as_static_loops(eqn: Equation) -> Jaxpr:
    """One use of the primitive as scans, whose turns can each leave something behind."""
    with eqn.ctx.manager:
        run = functools.partial(expand, "static", **eqn.params)
        return jax.make_jaxpr(run)(*(var.aval for var in eqn.invars))


def _row_count(work: Work, lanes: int, operands: Any, types: Any) -> Any:
    kinds = [*work.operand_kinds, *work.result_kinds]
    return [*operands, *types][kinds.index(Kind.ROWS)].shape[lanes]


def _in_lanes(work: Work, program: Program, bounds: jax.Array, operands: Any, types: Any) -> Any:
    if bounds.ndim == 1:
        return program(bounds, operands, types)
    lanes, kinds = bounds.ndim - 1, [*work.operand_kinds, *work.result_kinds]
    others = [x for k, x in zip(kinds, [*operands, *types], strict=True) if k is not Kind.ROWS]
    if bounds.shape[0] != 1 and all(math.prod(x.shape[:lanes]) == 1 for x in others):
        return _as_one_lane(work, program, bounds, operands, types)

    def one_lane(bounds: jax.Array, own: dict[int, jax.Array]) -> Any:
        parts = [own[k] if k in own else x.squeeze(0) for k, x in enumerate(operands)]
        return _in_lanes(work, program, bounds, parts, [_without_lanes(y, 1) for y in types])

    if bounds.shape[0] == 1:
        return [y[None] for y in one_lane(bounds[0], {})]

    def take_turn(totals: dict[int, jax.Array], lane: Any) -> Any:
        results = dict(enumerate(one_lane(*lane)))
        return {k: ad.add_jaxvals(t, widened(results.pop(k))) for k, t in totals.items()}, results

    sums = {k: _without_lanes(y, 1) for k, y in enumerate(types) if y.shape[0] == 1}
    totals, stacked = lax.scan(
        take_turn,
        {k: widened(ad.zeros_like_aval(y)) for k, y in sums.items()},
        (bounds, {k: x for k, x in enumerate(operands) if x.shape[0] != 1}),
    )
    return [cast_back(totals[k], y)[None] if k in sums else stacked[k] for k, y in enumerate(types)]


def _without_lanes(aval: Any, lanes: int) -> Any:
    return row_type(aval, lanes, keeps_split=True)


def _as_one_lane(work: Work, program: Program, bounds: jax.Array, operands: Any, types: Any) -> Any:
    """Sorts the rows of all lanes together, so that each group's parameters are read once."""
    lanes, groups = bounds.ndim - 1, bounds.shape[-1] - 1
    count = _row_count(work, lanes, operands, types)
    bounds = lax.collapse(bounds, 0, lanes)
    group = jax.vmap(lambda bounds: group_of_rows(bounds, count))(bounds).ravel()
    order, _ = sorted_by(group, groups)
    results = program(
        bounds.sum(0, dtype=jnp.int32),
        [
            take_rows(lax.collapse(x, 0, lanes + 1), order)
            if kind is Kind.ROWS
            else x.squeeze(range(lanes))
            for kind, x in zip(work.operand_kinds, operands, strict=True)
        ],
        [
            stacked_type(_without_lanes(y, lanes + 1), group.size)
            if kind is Kind.ROWS
            else _without_lanes(y, lanes)
            for kind, y in zip(work.result_kinds, types, strict=True)
        ],
    )
    back = inverse_order(order)
    return [
        (take_rows(y, back) if kind is Kind.ROWS else y).reshape(like.shape)
        for kind, y, like in zip(work.result_kinds, results, types, strict=True)
    ]


def _add_lane(lane: Any, arrays: Any, axes: Any, *, work: Work, types: Any, lanes: Lanes) -> Any:
    if all(axis is None for axis in axes):
        return over_groups(arrays[0], work, arrays[1:], types, lanes), [None] * len(types)
    in_every_lane = [True, *(kind is Kind.ROWS for kind in work.operand_kinds)]
    own = {k: x for k, x in enumerate(arrays) if in_every_lane[k] or axes[k] is not None}
    own = jax.vmap(lambda own: own, ({k: axes[k] for k in own},))(own)
    bounds, *operands = (
        own[k] if k in own else lax.broadcast(x, (1,)) for k, x in enumerate(arrays)
    )
    types = [stacked_type(y, bounds.shape[0], like=bounds) for y in types]
    auto = tuple(name for name in lane.spmd_name or () if name in mesh_of(bounds).auto_axes)
    lanes = axes_of(bounds)[0] or auto, *lanes
    return over_groups(bounds, work, operands, types, lanes), [0] * len(types)


def _differentiate(arrays: Any, tangents: Any, *, work: Work, types: Any, lanes: Lanes) -> Any:
    bounds, *operands = arrays
    run = functools.partial(over_groups, bounds, lanes=lanes)
    tangents = [None if isinstance(t, ad.Zero) else t for t in tangents[1:]]
    pairs = zip(work.push_forward(run, operands, tangents, types), types, strict=True)
    return run(work, operands, types), [
        ad.Zero(y.to_tangent_aval()) if t is None else t for t, y in pairs
    ]


def _transpose(
    cotangents: Any, bounds: jax.Array, *operands: Any, work: Work, types: Any, lanes: Lanes
) -> Any:
    cotangents = [None if isinstance(c, ad.Zero) else c for c in cotangents]
    if all(c is None for c in cotangents):
        return [None] * (1 + len(operands))
    return [
        None,
        *work.pull_back(functools.partial(over_groups, bounds, lanes=lanes), operands, cotangents),
    ]


def _lowering(platform: str) -> Any:
    def lower(context: Any, *arrays: Any, **params: Any) -> Any:
        form = {"portable": "default", "ragged": "tpu"}.get(named_form.value, platform)
        return mlir.lower_fun(functools.partial(expand, form, **params))(context, *arrays)

    return lower


OVER_GROUPS = Primitive("over_groups")
OVER_GROUPS.multiple_results = True
OVER_GROUPS.def_abstract_eval(lambda *_, types, **__: list(types))
run_by_compiling(OVER_GROUPS)
mlir.register_lowering(OVER_GROUPS, _lowering("default"))
mlir.register_lowering(OVER_GROUPS, _lowering("cpu"), platform="cpu")
mlir.register_lowering(OVER_GROUPS, _lowering("tpu"), platform="tpu")
batching.fancy_primitive_batchers[OVER_GROUPS] = _add_lane
ad.primitive_jvps[OVER_GROUPS] = _differentiate
ad.primitive_transposes[OVER_GROUPS] = _transpose
