"""Sorting ids into runs of equal ones."""

import itertools
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import jax
import jax.core
import jax.numpy as jnp
from jax import lax

from jaxroute._core.arrays import is_static
from jaxroute._core.ids import NOWHERE
from jaxroute._mesh.sharding import vary_together
from jaxroute._primitives.forms import Move, may_use_kernel
from jaxroute._primitives.rows import add_rows, take_rows, write_distinct_rows
from jaxroute._primitives.runs import Members, Runs

# Below this many ids, XLA's own sort and scatters are quick enough, and need no Numba.
LEAST_KERNEL_IDS = 128


class Groups(NamedTuple):
    """Slot `s` stands for `ids[s]`, and holds `labels[bounds[s]:bounds[s + 1]]`."""

    ids: Annotated[jax.Array, "int32[slots]"]
    """The distinct ids in ascending order, then NOWHERE."""
    bounds: Annotated[jax.Array, "int32[slots + 1]"]
    labels: Annotated[jax.Array, "int32[given ids]"]
    """The labels of the given ids, in their order within each slot. The rest are unspecified."""


def slot_count(ids: Any, size: Any) -> Any:
    """Enough slots for that many ids below `size`."""
    # XLA:CPU would copy a table to scatter a single row into it.
    return jax.core.max_dim(jax.core.min_dim(ids, size), 2)


def group(
    ids: Sequence[jax.Array], labels: Sequence[jax.Array], sizes: Sequence[int]
) -> list[Groups]:
    """Groups the flat ids of several tables at once. Those outside `[0, size)` are left out."""
    pairs = [vary_together(pair) for pair in zip(ids, labels, strict=True)]
    result_types, total = _types(pairs, sizes), sum(each.size for each in ids)
    if is_static(*sizes) and may_use_kernel(pairs, lambda: total >= LEAST_KERNEL_IDS):
        return GROUP(pairs, result_types=result_types, sizes=tuple(sizes))
    return _group_in_xla(pairs, result_types=result_types, sizes=tuple(sizes))


def sorted_by(keys: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
    """For flat keys in `[0, size]`, their stable order, and where in it each value starts."""
    positions = jnp.arange(keys.size, dtype=jnp.int32)
    zeros, _ = vary_together((jnp.zeros(size + 2, jnp.int32), keys))
    if may_use_kernel(keys, lambda: keys.size >= LEAST_KERNEL_IDS):
        ((ids, bounds, order),) = group([keys], [positions], [size + 1])
        loads = add_rows(zeros, ids + 1, jnp.diff(bounds))
    else:
        order = lax.sort_key_val(*vary_together((keys, positions)))[1]
        loads = add_rows(zeros, keys + 1, jnp.ones_like(keys))
    return order, jnp.cumsum(loads, dtype=jnp.int32)[:-1]


def inverse_order(order: jax.Array) -> jax.Array:
    """For each position, where it stands in the permutation `order`."""
    return write_distinct_rows("set", order, order, jnp.arange(order.size, dtype=jnp.int32))


def transpose_runs(tables: Sequence[Members], sizes: Sequence[int]) -> list[tuple[jax.Array, Runs]]:
    """For each table, its distinct ids, and for each of those a run of the runs it was in."""
    positions = [jnp.arange(table.indices.size, dtype=jnp.int32) for table in tables]
    # Without weights to reorder too, the sort can move the runs' numbers themselves.
    labels = [
        table.run if table.run is not None and table.weights is None else own
        for table, own in zip(tables, positions, strict=True)
    ]
    results = []
    for table, groups in zip(
        tables, group([t.indices for t in tables], labels, sizes), strict=True
    ):
        index, weights = groups.labels, None
        if table.weights is not None:
            weights = take_rows(table.weights, index)
            index = index if table.run is None else take_rows(table.run, index)
        results.append((groups.ids, Runs(index, weights, groups.bounds)))
    return results


def _types(pairs: list[Any], sizes: Sequence[int]) -> list[Groups]:
    counts = [
        (ids.size, slot_count(ids.size, size)) for (ids, _), size in zip(pairs, sizes, strict=True)
    ]
    return [
        Groups(*(jax.ShapeDtypeStruct((n,), jnp.int32) for n in (slots, slots + 1, count)))  # pyright: ignore[reportArgumentType]
        for count, slots in counts
    ]


def _group_in_xla(pairs: list[Any], *, result_types: Any, sizes: tuple[int, ...]) -> list[Groups]:
    # Each table gets a range of keys, whose last one stands for its ids that are left out.
    firsts = list(itertools.accumulate((size + 1 for size in sizes), initial=0))
    if len(pairs) > 1 and not (is_static(firsts[-1]) and firsts[-1] < 2**31):
        halves = slice(len(pairs) // 2), slice(len(pairs) // 2, None)
        return [
            groups
            for half in halves
            for groups in _group_in_xla(pairs[half], result_types=None, sizes=sizes[half])
        ]
    keys = [
        first + jnp.where((ids >= 0) & (ids < size), ids, size)
        for (ids, _), size, first in zip(pairs, sizes, firsts, strict=False)
    ]
    ordered = lax.sort_key_val(jnp.concatenate(keys), jnp.concatenate([x for _, x in pairs]))
    keys, labels = (lax.split(each, [ids.size for ids, _ in pairs]) for each in ordered)
    return [
        _find_runs(own_keys - first, own_labels, size)
        for own_keys, own_labels, size, first in zip(keys, labels, sizes, firsts, strict=False)
    ]


def _find_runs(ordered: jax.Array, labels: jax.Array, size: int) -> Groups:
    positions = jnp.arange(ordered.size, dtype=jnp.int32)
    is_first = ((ordered != jnp.roll(ordered, 1)) | (positions == 0)) & (ordered < size)
    slots = jnp.where(is_first, jnp.cumsum(is_first, dtype=jnp.int32) - 1, NOWHERE)
    count = (ordered < size).sum(dtype=jnp.int32)
    empty = jnp.broadcast_to(count, (slot_count(ordered.size, size) + 1,))
    bounds = write_distinct_rows("set", empty, slots, positions)
    ids = jnp.where(bounds[:-1] < count, take_rows(ordered, bounds[:-1]), NOWHERE)
    return Groups(ids, bounds, labels)


def _group_on_cpu(pairs: list[Any], *, result_types: Any, sizes: tuple[int, ...]) -> list[Groups]:
    from jaxroute._cpu import group as kernels

    return [Groups(*each) for each in kernels.group(pairs, sizes, _types(pairs, sizes))]


GROUP = Move("group", _group_in_xla, _group_on_cpu)
