"""Reading distinct rows of tables, applying a rule to each, and writing them back in place."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.interpreters import partial_eval as pe

from jaxroute._core.arrays import accumulator_dtype, keep_rows
from jaxroute._core.ids import NOWHERE
from jaxroute._core.jaxprs import Equation, Jaxpr, bind, called_jaxpr, open_jaxpr, walk
from jaxroute._mesh.sharding import replicate, vary_together
from jaxroute._primitives.forms import KERNEL_FLOATS, Move, may_use_kernel
from jaxroute._primitives.group import LEAST_KERNEL_IDS
from jaxroute._primitives.ordering import wait_for
from jaxroute._primitives.rows import take_rows, write_distinct_rows
from jaxroute._primitives.runs import Runs
from jaxroute._primitives.sum_runs import LEAST_KERNEL_VALUES, sum_runs

Write = Literal["set", "add"]
Rule = Callable[[jax.Array, jax.Array, list[jax.Array], list[jax.Array]], Sequence[jax.Array]]


class RowSums(NamedTuple):
    """For each slot, an id and the sum of a run of `values`. Without runs, slot s has value s."""

    ids: jax.Array
    """Distinct, except for NOWHERE."""
    runs: Runs | None
    values: jax.Array


class Updated(NamedTuple):
    """What `update_rows` returns. A skipped slot has the id NOWHERE, and zeros in `per_slot`."""

    tables: list[Any]
    per_slot: list[Any]
    ids: Any


def update_rows(
    rule: Rule,
    sums: RowSums,
    tables: Sequence[jax.Array],
    writes: Sequence[Write],
    shared: Sequence[jax.Array] = (),
    *,
    skip_all: jax.Array,
    skip_zeros: bool,
) -> Updated:
    """Runs `rule(id, sum, rows, shared)` for each slot, where `rows` are the tables' rows at `id`.

    Args:
      rule: Returns one row for each of `writes`, then any results to keep for each slot. It must
        get every array through its arguments.
      sums: The ids and their sums, which are float32 or wider.
      tables: Arrays with the same number of rows. Those past `writes` are only read.
      writes: What to do with each of the rule's first results.
      shared: Arrays that the rule gets whole.
      skip_all: A boolean. The writes wait for it; see `wait_for`.
      skip_zeros: Whether to skip a slot whose run has only zeros.
    """
    jaxpr = trace_rule(rule, sums.values, tables, writes, shared)
    slots = sums.ids.shape
    result_types = Updated(
        [jax.ShapeDtypeStruct(table.shape, table.dtype) for table in tables[: len(writes)]],
        [jax.ShapeDtypeStruct(slots + x.shape, x.dtype) for x in jaxpr.out_avals[len(writes) :]],
        jax.ShapeDtypeStruct(slots, jnp.int32),
    )
    operands = sums, list(tables), replicate(list(shared)), skip_all
    options = {"rule": jaxpr, "writes": tuple(writes), "skip_zeros": skip_zeros}

    def is_worthwhile() -> bool:
        members = sums.ids.size if sums.runs is None else sums.runs.indices.size
        # XLA:CPU may convert the whole of a 16-bit table to write one row.
        narrow = sum(table.size for table in tables if table.dtype.itemsize == 2)
        values = members * math.prod(sums.values.shape[1:]) + narrow // 8
        return members >= LEAST_KERNEL_IDS or values >= LEAST_KERNEL_VALUES

    if sums.values.dtype in KERNEL_FLOATS and may_use_kernel(operands, is_worthwhile):
        return UPDATE_ROWS(*operands, result_types=result_types, **options)
    return _update_in_xla(*operands, result_types=result_types, **options)


def trace_rule(
    rule: Rule, values: Any, tables: Sequence[Any], writes: Sequence[Write], shared: Sequence[Any]
) -> Jaxpr:
    """With the rows that it writes cast to their tables' dtypes."""

    def in_table_dtypes(*args: Any) -> list[jax.Array]:
        results = list(rule(*args))
        written = [
            x.astype(table.dtype) for x, table in zip(results, tables[: len(writes)], strict=False)
        ]
        return written + results[len(writes) :]

    wide = accumulator_dtype(values.dtype)
    return jax.make_jaxpr(in_table_dtypes)(
        jax.ShapeDtypeStruct((), jnp.int32),
        jax.ShapeDtypeStruct(values.shape[1:], wide),
        [jax.ShapeDtypeStruct(table.shape[1:], table.dtype) for table in tables],
        [jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=jax.typeof(x).weak_type) for x in shared],
    )


def _bind_anywhere(eqn: Equation, operands: list[Any]) -> list[Any]:
    """A rule is traced for no mesh, so inside `shard_map` its operands' types need evening out."""
    if eqn.primitive.name == "pvary":
        return operands
    body = called_jaxpr(eqn, drop_rules=True)
    return walk(body, operands, _bind_anywhere) if body else bind(eqn, vary_together(operands))


def _has_nonzero(rows: jax.Array) -> jax.Array:
    return (rows != 0).any(tuple(range(1, rows.ndim)))


def _update_in_xla(
    sums: RowSums,
    tables: list[jax.Array],
    shared: list[jax.Array],
    skip_all: jax.Array,
    *,
    result_types: Updated,
    rule: Any,
    writes: tuple[Write, ...],
    skip_zeros: bool,
    write: Callable[..., jax.Array] = write_distinct_rows,
) -> Updated:
    (ids, runs, values), wide = sums, accumulator_dtype(sums.values.dtype)
    totals = values.astype(wide) if runs is None else sum_runs(runs, values, wide)
    is_live = (ids != NOWHERE) & ~skip_all
    if skip_zeros:
        is_nonzero = _has_nonzero(totals)
        if runs is not None:
            # Members may cancel.
            weights = None if runs.weights is None else (runs.weights != 0).astype(jnp.float32)
            flags = _has_nonzero(values).astype(jnp.float32)
            is_nonzero |= sum_runs(runs._replace(weights=weights), flags, flags.dtype) > 0
        is_live &= is_nonzero
    rows = [replicate(take_rows(table, ids)) for table in tables]
    results = jax.vmap(lambda *row: walk(rule, [*row, *shared], _bind_anywhere))(ids, totals, *rows)

    types = [*result_types.tables, *result_types.per_slot]
    results = [None if wanted is None else x for x, wanted in zip(results, types, strict=True)]
    never, results = wait_for(vary_together((jnp.array(False), results))[0], results)
    ids = jnp.where(is_live & ~never, ids, NOWHERE)
    return Updated(
        [
            table if new is None else write(how, table, ids, new)
            for how, table, new in zip(writes, tables, results, strict=False)
        ],
        [x if x is None else keep_rows(is_live, x) for x in results[len(writes) :]],
        ids,
    )


def _update_on_cpu(
    sums: RowSums,
    tables: list[jax.Array],
    shared: list[jax.Array],
    skip_all: jax.Array,
    **options: Any,
) -> Updated:
    from jaxroute._cpu.rule import UntranslatableError

    try:
        return _update_in_one_kernel(sums, tables, shared, skip_all, **options)
    except UntranslatableError:
        return _update_in_xla(sums, tables, shared, skip_all, write=_write_by_kernel, **options)


def _update_in_one_kernel(
    sums: RowSums,
    tables: list[jax.Array],
    shared: list[jax.Array],
    skip_all: jax.Array,
    *,
    result_types: Updated,
    rule: Any,
    writes: tuple[Write, ...],
    skip_zeros: bool,
) -> Updated:
    from jaxroute._cpu import update_rows as kernels

    assert not open_jaxpr(rule)[1], "a rule gets every array through its arguments"
    if sums.runs is None:
        each = jnp.arange(sums.ids.size + 1, dtype=jnp.int32)
        sums = sums._replace(runs=Runs(each[:-1], bounds=each))
    # The kernel gets only the results that are read, and the operands that those need.
    types = [*result_types.tables, *result_types.per_slot]
    is_read = [wanted is not None for wanted in types]
    is_written = [*is_read[: len(writes)], *[False] * (len(tables) - len(writes))]
    kept = [True, True, *is_written, *[False] * len(shared)]
    jaxpr, (_, _, *used) = pe.dce_jaxpr(open_jaxpr(rule)[0], is_read, kept)
    numbers = list(itertools.compress(range(len(tables)), used))
    written, per_slot, ids = kernels.update_rows(
        sums,
        [tables[k] for k in numbers],
        list(itertools.compress(shared, used[len(tables) :])),
        skip_all,
        jaxpr,
        [(numbers.index(k), how == "add") for k, how in enumerate(writes) if is_read[k]],
        [wanted for wanted in result_types.per_slot if wanted is not None],
        skip_zeros,
    )
    computed = iter([*written, *per_slot])
    results: list[Any] = [next(computed) if flag else None for flag in is_read]
    return Updated(results[: len(writes)], results[len(writes) :], ids)


def _write_by_kernel(how: Write, table: jax.Array, ids: jax.Array, rows: jax.Array) -> jax.Array:
    if table.dtype not in KERNEL_FLOATS:
        return write_distinct_rows(how, table, ids, rows)
    options = {"skip_all": jnp.array(False), "skip_zeros": False}
    sums = RowSums(ids, None, rows)
    return update_rows(lambda _, row, *__: [row], sums, [table], [how], **options).tables[0]


UPDATE_ROWS = Move("update_rows", _update_in_xla, _update_on_cpu)
