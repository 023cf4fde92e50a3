"""Lookups and their dense gradients, for a table whose rows Explicit axes may split."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxroute._core.arrays import accumulator_dtype, is_static
from jaxroute._mesh.exchange import HEADROOM, Owners, exchange
from jaxroute._mesh.sharding import (
    AxisNames,
    axes_of,
    flat_axes,
    gathered,
    mesh_of,
    on_each_device,
    shard_as,
    sharding_for,
    spec_of,
    vary_together,
)
from jaxroute._primitives import sum_runs as local
from jaxroute._primitives.forms import Move
from jaxroute._primitives.group import group, transpose_runs
from jaxroute._primitives.rows import add_rows, take_rows, write_distinct_rows
from jaxroute._primitives.runs import Runs


def row_axes(table: Any) -> AxisNames:
    """The Explicit axes that split a table's rows. None inside the caller's own `shard_map`."""
    axes = axes_of(table)[0]
    return axes if axes and not mesh_of(table).manual_axes and is_static(*table.shape) else ()


def _is_exchanged(runs: Runs, table: Any) -> bool:
    sizes = *runs.indices.shape, *runs.shape, *table.shape
    is_number = jnp.issubdtype(table.dtype, jnp.number)
    return bool(row_axes(table)) and is_static(*sizes) and 0 not in sizes and is_number


def sum_runs(runs: Runs, table: jax.Array, dtype: np.dtype, **options: Any) -> jax.Array:
    """`sum_runs`. Its result is split as the runs and the table's columns are."""
    if not _is_exchanged(runs, table):
        return local.sum_runs(runs, table, dtype, **options)
    if options.get("mark_bad"):
        local.show_indices_to_checkify(runs, table)
    sharding = sharding_for(_run_axes(runs) + axes_of(table)[1:], table)
    result = jax.ShapeDtypeStruct((*runs.shape, *table.shape[1:]), dtype, sharding=sharding)
    options = {
        "reduction": options.get("reduction", "add"),
        "mark_bad": bool(options.get("mark_bad")),
    }
    return READ(runs, table, result_types=result, **options)


def spread_runs(runs: Runs, per_run: jax.Array, like: Any) -> jax.Array:
    """`spread_runs`, whose result is split as `like` is."""
    if not _is_exchanged(runs, like):
        return local.spread_runs(runs, per_run, like)
    sharding = sharding_for(axes_of(like), like)
    result = jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=sharding)
    return SPREAD(runs, per_run, result_types=result)


def read_rows(table: jax.Array, index: jax.Array) -> jax.Array:
    """`take_rows`."""
    each = Runs(index[..., None])
    return (
        sum_runs(each, table, table.dtype)
        if _is_exchanged(each, table)
        else take_rows(table, index)
    )


def _run_axes(runs: Runs) -> tuple[AxisNames, ...]:
    return axes_of(runs.indices)[:-1] if runs.bounds is None else ((),)


class Layout(NamedTuple):
    """How a lookup is laid out over the mesh. An axis that splits columns splits no runs."""

    owners: Owners
    runs: tuple[AxisNames, ...]
    columns: tuple[AxisNames, ...]
    is_pooled: bool
    """Whether it sends less to give all runs to every owner, and one row for each run back."""

    @classmethod
    def of(cls, runs: Runs, table: Any) -> "Layout":
        """For a table whose rows are split."""
        columns, mesh = axes_of(table)[1:], mesh_of(table)
        taken = flat_axes(columns)
        own = tuple(tuple(n for n in names if n not in taken) for names in _run_axes(runs))
        owners = Owners.of(mesh, row_axes(table), table.shape[0], flat_axes(own))
        length = runs.indices.size / math.prod(runs.shape)
        width = math.prod(table.shape[1:]) / owners.count(taken)
        pooled = owners.count(owners.senders) * (length * (1 + (runs.weights is not None)) + width)
        return cls(owners, own, columns, length > 1 and pooled < HEADROOM * length * (1 + width))

    @property
    def replicas(self) -> AxisNames:
        """The axes along which devices have different runs, and the same rows of the table."""
        return tuple(name for name in flat_axes(self.runs) if name not in self.owners.axes)

    @property
    def table_axes(self) -> tuple[AxisNames, ...]:
        """For each axis of the table."""
        return self.owners.axes, *self.columns

    @property
    def per_run_axes(self) -> tuple[AxisNames, ...]:
        """For each axis of an array with a row for each run."""
        return *self.runs, *self.columns

    def run(self, fn: Any, runs: Runs, x: jax.Array, takes: Any, gives: Any) -> jax.Array:
        """`fn(runs, x)` on each device, with `x` and the result split along these axes."""
        mesh, axes = self.owners.mesh, self.runs if runs.bounds is None else ()
        return on_each_device(
            mesh, mesh.explicit_axes, fn, (spec_of(axes), spec_of(takes)), spec_of(gives)
        )(runs, x)


def flat_runs(runs: Runs) -> Runs:
    """With one axis that counts them."""
    if runs.bounds is not None:
        return runs
    return jax.tree.map(lambda x: x.reshape(-1, x.shape[-1]), runs)


def _sum_locally(runs: Runs, rows: jax.Array, dtype: Any, **options: Any) -> jax.Array:
    runs, rows = vary_together((runs, rows))
    return local.sum_runs(runs, rows, dtype, **options)


def _read_on_mesh(runs: Runs, table: jax.Array, *, result_types: Any, **options: Any) -> jax.Array:
    layout, dtype, size = Layout.of(runs, table), result_types.dtype, table.shape[0]
    owners = layout.owners

    def by_pooling(runs: Runs, shard: jax.Array) -> jax.Array:
        runs = gathered(owners.senders, runs)
        # A bad index stays out of range on every device, and so makes every part of its run NaN.
        runs = runs._replace(indices=jnp.where(runs.indices < size, owners.own(runs.indices), size))
        wide = accumulator_dtype(
            shard.dtype, dtype, *(w.dtype for w in jax.tree.leaves(runs.weights))
        )
        sums = _sum_locally(runs, shard, wide, **options)
        sums = lax.psum_scatter(sums, owners.senders, tiled=True) if owners.senders else sums
        return lax.psum(sums, owners.copies).astype(dtype)

    def by_fetching(runs: Runs, shard: jax.Array) -> jax.Array:
        def serve(_: None, ids: jax.Array, __: None) -> tuple[None, jax.Array]:
            return None, _sum_locally(Runs(ids[:, None]), shard, shard.dtype)

        ids, slots = _distinct(runs.indices.ravel(), size)
        rows = lax.psum(exchange(owners, ids, None, serve)[1], owners.copies)
        runs = runs._replace(indices=slots.reshape(runs.indices.shape))
        return _sum_locally(runs, rows, dtype, **options)

    def on_device(runs: Runs, shard: jax.Array) -> jax.Array:
        can_pool = options["reduction"] == "add" and jnp.issubdtype(dtype, jnp.inexact)
        sums = (by_pooling if layout.is_pooled and can_pool else by_fetching)(
            flat_runs(runs), shard
        )
        return sums.reshape(*runs.shape, *shard.shape[1:])

    sums = layout.run(on_device, runs, table, layout.table_axes, layout.per_run_axes)
    return shard_as(sums, axes_of(result_types))


def _distinct(ids: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
    """The distinct ids, and for each given one its place among them, or itself if it is no row."""
    ((distinct, bounds, positions),) = group([ids], [jnp.arange(ids.size, dtype=jnp.int32)], [size])
    runs = Runs(positions, bounds=bounds)
    return distinct, write_distinct_rows(
        "set", ids, runs.indices_within_bounds(), runs.run_of_member()
    )


def _spread_on_mesh(runs: Runs, per_run: jax.Array, *, result_types: Any) -> jax.Array:
    layout, size = Layout.of(runs, result_types), result_types.shape[0]
    owners, wide = layout.owners, accumulator_dtype(per_run.dtype, result_types.dtype)
    # Gathering a few rows moves less than adding up each replica's shard.
    gathers = math.prod(runs.shape) * owners.count(owners.axes) < size * owners.count(
        owners.senders
    )

    def on_device(runs: Runs, per_run: jax.Array) -> jax.Array:
        per_run = per_run.reshape(math.prod(runs.shape), *per_run.shape[len(runs.shape) :])
        runs, per_run = gathered(layout.replicas if gathers else (), (flat_runs(runs), per_run))
        shard = jnp.zeros((owners.share, *per_run.shape[1:]), wide)
        if layout.is_pooled or not owners.senders:
            runs, per_run = gathered(owners.senders, (runs, per_run))
            own = runs._replace(indices=owners.own(runs.indices))
            shard = local.spread_runs(*vary_together((own, per_run, shard)))
        else:
            ((ids, by_id),) = transpose_runs([runs.members()], [size])
            sums = _sum_locally(by_id, per_run, wide)
            shard, _ = vary_together((shard, sums))
            shard, _ = exchange(owners, ids, sums, lambda *args: (add_rows(*args), None), shard)
        shard = shard if gathers else lax.psum(shard, layout.replicas)
        return (shard if jnp.iscomplexobj(result_types) else shard.real).astype(result_types.dtype)

    return layout.run(on_device, runs, per_run, layout.per_run_axes, layout.table_axes)


def _spread_by_compiler(runs: Runs, per_run: jax.Array, *, result_types: Any) -> jax.Array:
    return local.scatter_runs(runs, per_run, result_types)


READ = Move("sum_runs", local.sum_in_xla, on_mesh=_read_on_mesh)
SPREAD = Move("spread_runs", _spread_by_compiler, on_mesh=_spread_on_mesh)


def _sum_like(runs: Runs, table: jax.Array, like: Any) -> jax.Array:
    return shard_as(sum_runs(runs, table, like.dtype), axes_of(like), like)


local.make_linear(READ, _sum_like, spread_runs)
local.make_linear(SPREAD, spread_runs, _sum_like)
local.keep_whole_under_vmap(READ, sum_runs)
