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
from jaxroute._mesh.local import local_type
from jaxroute._mesh.sharding import (
    axes_of,
    row_type,
    shard_as,
    shard_count,
    sharding_for,
    stacked_type,
    vary_along,
)
from jaxroute._primitives.forms import named_form, run_by_compiling
from jaxroute._primitives.group import sorted_by
from jaxroute._primitives.rows import take_rows, write_distinct_rows
from jaxroute._primitives.runs import Runs

Program = Callable[[jax.Array, Sequence[jax.Array], Sequence[Any]], Sequence[jax.Array]]
"""`program(bounds, operands, result_types)`, for one lane."""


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
    bounds: jax.Array, work: Work, operands: Sequence[jax.Array], types: Sequence[Any]
) -> list[jax.Array]:
    """Does the work, whose results have these types."""
    return OVER_GROUPS.bind(bounds, *operands, work=work, types=tuple(types))


def group_of_rows(bounds: jax.Array, count: Any) -> jax.Array:
    """For each row its group, or the number of groups."""
    return Runs(jnp.zeros(count, jnp.int32), bounds=bounds).run_of_member()


def expand(
    platform: str, bounds: jax.Array, *operands: jax.Array, work: Work, types: Any
) -> Sequence[jax.Array]:
    """The primitive as plain JAX."""
    lanes = bounds.ndim - 1
    count = _row_count(work, lanes, operands, types)
    own_lanes = math.prod(bounds.shape[k] // shard_count(bounds, k) for k in range(lanes))
    program = work.program(platform, count * own_lanes, bounds.shape[-1] - 1)
    run = functools.partial(_in_lanes, work, program)
    if any(axes_of(bounds)):
        return _on_each_device(run, bounds, operands, types)
    return run(bounds, operands, types)


@functools.lru_cache(maxsize=8)
def as_static_loops(eqn: Equation) -> Jaxpr:
    """One use of the primitive as scans, whose turns can each leave something behind."""
    with eqn.ctx.manager:
        run = functools.partial(expand, "static", **eqn.params)
        return jax.make_jaxpr(run)(*(var.aval for var in eqn.invars))


def _row_count(work: Work, lanes: int, operands: Any, types: Any) -> Any:
    kinds = [*work.operand_kinds, *work.result_kinds]
    return [*operands, *types][kinds.index(Kind.ROWS)].shape[lanes]


def _on_each_device(run: Program, bounds: jax.Array, operands: Any, types: Any) -> list[jax.Array]:
    """For lanes that Explicit axes split."""
    lanes = axes_of(bounds)[:-1]
    names = frozenset(jax.tree.leaves(lanes))

    def own_lanes(x: Any) -> tuple[Any, ...]:
        return tuple(axes if x.shape[k] == bounds.shape[k] else () for k, axes in enumerate(lanes))

    def spec(x: Any) -> Any:
        return jax.P(*(axes or None for axes in own_lanes(x)))

    def placed(x: jax.Array) -> jax.Array:
        rest = [tuple(n for n in axes if n not in names) for axes in axes_of(x)[len(lanes) :]]
        return jax.sharding.reshard(x, sharding_for((*own_lanes(x), *rest), bounds))

    def on_device(bounds: jax.Array, *operands: jax.Array) -> list[jax.Array]:
        local_types = [
            local_type(y, names).update(
                shape=(*map(min, y.shape, bounds.shape[:-1]), *y.shape[len(lanes) :])
            )
            for y in types
        ]
        results = run(bounds, vary_along(names, operands), local_types)
        summed = [tuple(sorted(names - set(jax.tree.leaves(own_lanes(y))))) for y in types]
        return [lax.psum(y, axes) if axes else y for y, axes in zip(results, summed, strict=True)]

    results = jax.shard_map(
        on_device,
        mesh=jax.typeof(bounds).sharding.mesh,
        in_specs=tuple(map(spec, (bounds, *operands))),
        out_specs=list(map(spec, types)),
        axis_names=names,
    )(bounds, *map(placed, operands))
    return [shard_as(y, axes_of(like)) for y, like in zip(results, types, strict=True)]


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
    back = write_distinct_rows("set", order, order, jnp.arange(order.size, dtype=jnp.int32))
    return [
        (take_rows(y, back) if kind is Kind.ROWS else y).reshape(like.shape)
        for kind, y, like in zip(work.result_kinds, results, types, strict=True)
    ]


def _add_lane(arrays: Any, axes: Any, *, work: Work, types: Any) -> Any:
    in_every_lane = [True, *(kind is Kind.ROWS for kind in work.operand_kinds)]
    own = {k: x for k, x in enumerate(arrays) if in_every_lane[k] or axes[k] is not None}
    own = jax.vmap(lambda own: own, ({k: axes[k] for k in own},))(own)
    bounds, *operands = (
        own[k] if k in own else lax.broadcast(x, (1,)) for k, x in enumerate(arrays)
    )
    types = [stacked_type(y, bounds.shape[0], like=bounds) for y in types]
    return over_groups(bounds, work, operands, types), [0] * len(types)


def _differentiate(arrays: Any, tangents: Any, *, work: Work, types: Any) -> Any:
    bounds, *operands = arrays
    run = functools.partial(over_groups, bounds)
    tangents = [None if isinstance(t, ad.Zero) else t for t in tangents[1:]]
    pairs = zip(work.push_forward(run, operands, tangents, types), types, strict=True)
    return run(work, operands, types), [
        ad.Zero(y.to_tangent_aval()) if t is None else t for t, y in pairs
    ]


def _transpose(cotangents: Any, bounds: jax.Array, *operands: Any, work: Work, types: Any) -> Any:
    cotangents = [None if isinstance(c, ad.Zero) else c for c in cotangents]
    if all(c is None for c in cotangents):
        return [None] * (1 + len(operands))
    return [None, *work.pull_back(functools.partial(over_groups, bounds), operands, cotangents)]


def _lowering(platform: str) -> Any:
    def lower(context: Any, *arrays: Any, **params: Any) -> Any:
        form = {"portable": "default", "ragged": "tpu"}.get(named_form.value, platform)
        return mlir.lower_fun(functools.partial(expand, form, **params))(context, *arrays)

    return lower


OVER_GROUPS = Primitive("over_groups")
OVER_GROUPS.multiple_results = True
OVER_GROUPS.def_abstract_eval(lambda *_, work, types: list(types))
run_by_compiling(OVER_GROUPS)
mlir.register_lowering(OVER_GROUPS, _lowering("default"))
mlir.register_lowering(OVER_GROUPS, _lowering("cpu"), platform="cpu")
mlir.register_lowering(OVER_GROUPS, _lowering("tpu"), platform="tpu")
batching.primitive_batchers[OVER_GROUPS] = _add_lane
ad.primitive_jvps[OVER_GROUPS] = _differentiate
ad.primitive_transposes[OVER_GROUPS] = _transpose
