"""`update_rows` for lookups or tables that Explicit axes split: each row's owner updates it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxroute._core.arrays import accumulator_dtype, keep_rows
from jaxroute._core.ids import NOWHERE
from jaxroute._core.jaxprs import Jaxpr, pruned
from jaxroute._mesh.exchange import Owners, exchange
from jaxroute._mesh.free_axes import free_explicit_axes
from jaxroute._mesh.local import run_locally
from jaxroute._mesh.sharding import (
    AxisNames,
    axes_of,
    flat_axes,
    gathered,
    mesh_of,
    on_each_device,
    replicate,
    spec_of,
    vary_along,
)
from jaxroute._mesh.tables import row_axes
from jaxroute._primitives.forms import Move
from jaxroute._primitives.group import slot_count, transpose_runs
from jaxroute._primitives.rows import take_rows, write_distinct_rows
from jaxroute._primitives.runs import Members
from jaxroute._primitives.sum_runs import sum_runs
from jaxroute._primitives.update_rows import (
    RowSums,
    Rule,
    Updated,
    Write,
    trace_rule,
    update_rows,
)


class Unsummed(NamedTuple):
    """Lookups of a table of `size` rows, whose equal ids meet only on their owner along `axes`.

    They are split only if each has its own value, and no weight.
    """

    members: Members
    values: jax.Array
    size: int
    axes: AxisNames

    def summed_everywhere(self) -> RowSums:
        """With all lookups on every device."""
        return _sums(replicate(self.members), replicate(self.values), self.size)


def _sums(members: Members, values: jax.Array, size: int) -> RowSums:
    ((ids, runs),) = transpose_runs([members], [size])
    return RowSums(ids, runs, values)


def update_on_owners(
    rule: Rule,
    lookups: Unsummed,
    tables: Sequence[jax.Array],
    writes: Sequence[Write],
    shared: Sequence[jax.Array] = (),
    *,
    skip_all: jax.Array,
) -> Updated:
    """See `update_rows`. The slots of the results are split over the devices."""
    # Older JAX gathers the columns of an array that enters a `shard_map` of its rows alone.
    would_gather = jax.__version_info__ < (0, 12) and any(any(axes_of(x)[1:]) for x in tables)
    if would_gather or any(row_axes(table) != lookups.axes for table in tables[: len(writes)]):
        sums = lookups.summed_everywhere()
        return update_rows(rule, sums, tables, writes, shared, skip_all=skip_all, skip_zeros=False)
    jaxpr = trace_rule(rule, lookups.values, tables, writes, shared)
    ids, mesh = lookups.members.indices, mesh_of(next(iter(tables[: len(writes)]), lookups.values))
    owners = Owners.of(mesh, lookups.axes, lookups.size, axes_of(ids)[0])
    own = ids.size // owners.count(owners.senders)
    slots = slot_count(own, lookups.size if owners.senders else owners.share)

    def split(shape: Any, dtype: Any, *axes: AxisNames) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, spec_of(axes)))

    def per_slot(row: Any) -> jax.ShapeDtypeStruct:
        return split((slots * owners.count(owners.axes), *row.shape), row.dtype, owners.axes)

    result_types = Updated(
        [split(table.shape, table.dtype, *axes_of(table)) for table in tables[: len(writes)]],
        list(map(per_slot, jaxpr.out_avals[len(writes) :])),
        per_slot(jax.ShapeDtypeStruct((), jnp.int32)),
    )
    operands = lookups.members, lookups.values, list(tables), replicate(list(shared)), skip_all
    options = {"rule": jaxpr, "writes": tuple(writes), "owners": owners, "size": lookups.size}
    return UPDATE(*operands, result_types=result_types, **options)


def _update(
    members: Members,
    values: jax.Array,
    tables: list[jax.Array],
    shared: list[jax.Array],
    skip_all: jax.Array,
    *,
    result_types: Updated,
    rule: Jaxpr,
    writes: tuple[Write, ...],
    owners: Owners,
    size: int,
) -> Updated:
    split, axes = axes_of(members.indices)[0], frozenset(owners.axes)
    replicas = tuple(name for name in split if name not in axes)
    written = [k for k, wanted in enumerate(result_types.tables) if wanted is not None]
    is_kept = [wanted is not None for wanted in result_types.per_slot]

    def on_device(lookups: Any, tables: list[jax.Array], shared: Any, skip_all: Any) -> Any:
        def own_rule(id_: jax.Array, total: jax.Array, rows: Any, shared: Any) -> list[Any]:
            first, *shared = shared
            return run_locally(rule, axes)(*vary_along(axes, [first + id_, total, *rows, *shared]))

        def update(state: dict[int, jax.Array], members: Members, values: jax.Array) -> Any:
            sums = _sums(vary_along(axes, members), vary_along(axes, values), owners.share)
            done = update_rows(
                own_rule,
                sums,
                [state.get(k, table) for k, table in enumerate(tables)],
                writes,
                [owners.first_key(), *shared],
                skip_all=skip_all,
                skip_zeros=False,
            )
            # Counted from 1, so that the zeros of an item without a reply stand for NOWHERE.
            ids = jnp.where(done.ids == NOWHERE, 0, done.ids + owners.first_key() + 1)
            kept = [x if keeps else None for x, keeps in zip(done.per_slot, is_kept, strict=True)]
            results = kept, None if result_types.ids is None else ids
            return {k: done.tables[k] for k in written}, results, sums

        def serve(state: dict[int, jax.Array], ids: jax.Array, rows: jax.Array) -> Any:
            state, results, sums = update(state, Members(ids, None, None), rows)
            return state, _for_first_members(sums, results)

        members, values = gathered(replicas, lookups)
        state = {k: tables[k] for k in written}
        if not owners.senders:
            own = members._replace(indices=owners.own(members.indices))
            return pruned(lambda: update(state, own, values)[:2])()
        ids, runs, _ = _sums(members, values, size)
        assert runs is not None
        rows = sum_runs(runs, values, accumulator_dtype(values.dtype))
        ids, rows = vary_along(axes, (ids, rows))
        return exchange(owners, ids, rows, serve, state, together=True)

    columns = flat_axes(names for table in tables for names in axes_of(table)[1:])
    names = {
        *split,
        *axes,
        *(name for name in free_explicit_axes(owners.mesh) if name not in columns),
    }
    by_row = jax.P(owners.axes)
    takes = spec_of([split]), by_row, jax.P(), jax.P()
    run = on_each_device(owners.mesh, names, on_device, takes, by_row)
    state, (per_slot, ids) = run((members, values), tables, shared, skip_all)
    return Updated(
        list(map(state.get, range(len(writes)))), per_slot, ids if ids is None else ids - 1
    )


def _for_first_members(sums: RowSums, per_slot: Any) -> Any:
    """Gives each slot's results to the first of its members, and zeros to the others."""
    assert sums.runs is not None and sums.runs.bounds is not None
    members, slots = sums.runs.indices, jnp.arange(sums.ids.size, dtype=jnp.int32)
    first = jnp.where(sums.ids == NOWHERE, NOWHERE, take_rows(members, sums.runs.bounds[:-1]))
    slot = write_distinct_rows("set", jnp.full_like(members, NOWHERE), first, slots)
    return jax.tree.map(lambda x: keep_rows(slot != NOWHERE, take_rows(x, slot)), per_slot)


# A move, so that JAX prunes the results that nothing reads, which it can't do in a loop.
UPDATE = Move("update_rows", _update, on_mesh=_update)
