"""A table-shaped array as a short sum of terms, and what each primitive does to such a sum."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxroute._core.arrays import accumulator_dtype
from jaxroute._core.ids import NOWHERE
from jaxroute._core.jaxprs import Equation
from jaxroute._mesh.lookups import flat_members
from jaxroute._mesh.sharding import mesh_of, replicate, vary_together
from jaxroute.sparse._lookups import Lookups, from_all_devices


class NotSparseError(Exception):
    """Part of a gradient is not made of row lookups. The argument is the equation to blame."""


Term: TypeAlias = Lookups
"""Its ids are `[count, axes]`, and index that many leading axes, as under vmap."""
Sum = tuple[Term, ...]


def make_term(ids: jax.Array, values: jax.Array, shape: tuple[int, ...], *rest: Any) -> Term:
    """Builds a term, and drops the lookups whose ids lie outside `shape`."""
    limits = jnp.array([shape[: ids.shape[1]]], jnp.int32)
    inside = ((ids >= 0) & (ids < limits)).all(1, keepdims=True)
    return vary_together(Term(jnp.where(inside, ids, NOWHERE), values, *rest))


def densify(terms: Sum, like: Any) -> jax.Array:
    """The array that the terms stand for."""
    total = jnp.zeros(like.shape, accumulator_dtype(like.dtype))
    for ids, values, *_ in map(Term.expanded, replicate(terms)):
        total = total.at[tuple(ids.T)].add(
            values.astype(total.dtype), mode="drop", wrap_negative_indices=False
        )
    return total.astype(like.dtype)


def _at(array: jax.Array, term: Term) -> jax.Array:
    """The part of a dense operand that meets an expanded term's values."""
    if jnp.ndim(array) == 0:
        return array
    return replicate(jnp.asarray(array)).at[tuple(term.ids.T)].get(mode="clip")


def _as_int32(indices: jax.Array) -> jax.Array:
    """Saturates, where a cast would wrap an index that is far too large into a small one."""
    indices, limits = jnp.asarray(indices), jnp.iinfo(jnp.result_type(indices))
    if limits.max > np.iinfo(np.int32).max:
        indices = jnp.clip(indices, max(limits.min, -1), np.iinfo(np.int32).max)
    return indices.astype(jnp.int32)


def _spread_runs(eqn: Equation, *leaves: jax.Array) -> Sum:
    (runs, per_run), like = eqn.params["call"].operands.unflatten(leaves), eqn.outvars[0].aval
    (ids, source, weights), values = flat_members(runs, per_run, like)
    return (make_term(ids[:, None], values, like.shape, source, weights),)


def _scatter_add(eqn: Equation, terms: Sum, indices: jax.Array, updates: jax.Array) -> Sum:
    numbers, shape = eqn.params["dimension_numbers"], eqn.outvars[0].aval.shape
    indices, updates = replicate((_as_int32(indices), jnp.asarray(updates)))
    unit_axes = {*numbers.inserted_window_dims, *numbers.operand_batching_dims}
    sizes = iter(updates.shape[axis] for axis in numbers.update_window_dims)
    window = [1 if axis in unit_axes else next(sizes) for axis in range(len(shape))]
    # An index into an axis of size one, as in `bias[ids, 0]`, still reads a whole row.
    indexed = 1 + max([0, *(axis for axis, size in enumerate(window) if size != shape[axis])])
    if any(size != 1 for size in window[:indexed]):
        raise NotSparseError(eqn)

    batch = indices.shape[:-1]
    starts = [jnp.zeros(batch, jnp.int32)] * len(shape)
    for column, axis in enumerate(numbers.scatter_dims_to_operand_dims):
        starts[axis] = indices[..., column]
    for axis, along in zip(
        numbers.operand_batching_dims, numbers.scatter_indices_batching_dims, strict=True
    ):
        starts[axis] = lax.broadcasted_iota(jnp.int32, batch, along)
    if eqn.params["mode"] == lax.GatherScatterMode.CLIP:
        starts = [jnp.clip(s, 0, n - w) for s, n, w in zip(starts, shape, window, strict=True)]
    for axis in numbers.scatter_dims_to_operand_dims:
        if axis >= indexed:
            # A whole axis fits only at a start of zero.
            starts[0] = jnp.where(starts[axis] == 0, starts[0], NOWHERE)

    count, window_axes = math.prod(batch), numbers.update_window_dims
    values = jnp.moveaxis(updates, window_axes, range(-len(window_axes), 0))
    ids = jnp.stack(starts[:indexed], -1).reshape(count, indexed)
    return (*terms, make_term(ids, values.reshape(count, *shape[indexed:]), shape))


def _block_of_rows(eqn: Equation, base: Sum, start: Any, rows: jax.Array) -> Sum:
    shape = eqn.outvars[0].aval.shape
    if base or rows.shape[1:] != shape[1:]:
        raise NotSparseError(eqn)
    ids = start + jnp.arange(rows.shape[0], dtype=jnp.int32)
    return (make_term(ids[:, None], replicate(jnp.asarray(rows)), shape),)


def _dynamic_update_slice(eqn: Equation, base: Sum, rows: jax.Array, *starts: jax.Array) -> Sum:
    last = eqn.outvars[0].aval.shape[0] - rows.shape[0]
    return _block_of_rows(eqn, base, jnp.clip(_as_int32(starts[0]), 0, last), rows)


def _pads_nothing(eqn: Equation) -> bool:
    return not any(map(any, eqn.params["padding_config"]))


def _pad(eqn: Equation, rows: Any, fill: Any) -> Sum:
    if _pads_nothing(eqn):
        return rows
    (low, _, interior), *others = eqn.params["padding_config"]
    if interior or any(map(any, others)):
        raise NotSparseError(eqn)
    return _block_of_rows(eqn, fill, low, rows)


def _reshape_rows(eqn: Equation, terms: Sum) -> Sum:
    """A change of shape that leaves the indexed axes alone, but for those of size one."""
    before, after = eqn.invars[0].aval.shape, eqn.outvars[0].aval.shape
    is_transposing = eqn.primitive.name == "reshape" and eqn.params["dimensions"]

    def reshaped(term: Term) -> Term:
        old = [axis for axis in range(term.ids.shape[1]) if before[axis] != 1]
        new = [axis for axis, size in enumerate(after) if size != 1][: len(old)]
        same_rows = [before[axis] for axis in old] == [after[axis] for axis in new]
        if is_transposing or not (old and same_rows and math.prod(before) == math.prod(after)):
            raise NotSparseError(eqn)
        columns = [jnp.minimum(term.ids[:, 0], 0)] * (new[-1] + 1)
        for source, axis in zip(old, new, strict=True):
            columns[axis] = term.ids[:, source]
        values = term.values.reshape(term.values.shape[0], *after[len(columns) :])
        return term._replace(ids=jnp.stack(columns, 1), values=values)

    return tuple(map(reshaped, terms))


def _map_values(terms: Sum, fn: Callable[[Term], jax.Array]) -> Sum:
    return tuple(vary_together(term._replace(values=fn(term))) for term in terms)


def _convert(eqn: Equation, terms: Sum) -> Sum:
    # Rounding waits until duplicates are summed, so only a change between real and complex counts.
    dtype = eqn.outvars[0].aval.dtype
    if accumulator_dtype(dtype) != jnp.float32:
        terms = tuple(term.widened(dtype) for term in terms)
    is_complex = jnp.issubdtype(dtype, jnp.complexfloating)
    return terms if is_complex else _map_values(terms, lambda term: term.values.real)


def _complex(eqn: Equation, real: Sum, imaginary: Sum) -> Sum:
    return _convert(eqn, real) + _map_values(_convert(eqn, imaginary), lambda t: t.values * 1j)


def _select(eqn: Equation, which: jax.Array, *cases: Sum) -> Sum:
    def own_values(k: int, term: Term) -> jax.Array:
        return jnp.where(_at(which, term).astype(jnp.int32) == k, term.values, 0)

    return sum(
        (
            _map_values(tuple(map(Term.expanded, replicate(case))), lambda t, k=k: own_values(k, t))
            for k, case in enumerate(cases)
        ),
        (),
    )


def _reduce_sum(eqn: Equation, terms: Sum) -> Sum:
    axes = eqn.params["axes"]

    def summed(term: Term) -> Term:
        indexed = term.ids.shape[1]
        kept = [axis for axis in range(indexed) if axis not in axes]
        if not kept:
            raise NotSparseError(eqn)
        values = term.widened().values.sum([a - indexed + 1 for a in axes if a >= indexed])
        return term._replace(ids=jnp.stack([term.ids[:, axis] for axis in kept], 1), values=values)

    return tuple(map(summed, terms))


def _scale(eqn: Equation, *operands: Any) -> Sum:
    terms, factor = operands if isinstance(operands[0], tuple) else operands[::-1]
    scale = jnp.multiply if eqn.primitive.name == "mul" else jnp.divide
    # Values still have the dtype of the lookup, which may be too narrow for the product.
    terms = tuple(term.widened(eqn.outvars[0].aval.dtype) for term in terms)
    if jnp.ndim(factor):
        terms = tuple(map(Term.expanded, replicate(terms)))

    def scaled(term: Term) -> jax.Array:
        # A lookup that a branch didn't make must stay zero, whatever its row's factor.
        values = scale(term.values, jnp.asarray(_at(factor, term), term.values.dtype))
        return jnp.where(term.values == 0, 0, values)

    return _map_values(terms, scaled)


def _reshard(eqn: Equation, terms: Sum) -> Sum:
    # However the array is split, terms only have to follow it between Auto and Explicit views.
    mesh = mesh_of(eqn.outvars[0].aval)
    everywhere = jax.NamedSharding(mesh, jax.P())
    return jax.tree.map(
        lambda x: x if mesh_of(x) == mesh else jax.sharding.reshard(x, everywhere), terms
    )


def _psum(eqn: Equation, terms: Sum) -> Sum:
    if eqn.params.get("axis_index_groups"):
        raise NotSparseError(eqn)
    return tuple(from_all_devices(term, eqn.params["axes"]) for term in terms)


def _pvary(eqn: Equation, terms: Sum) -> Sum:
    return jax.tree.map(lambda x: lax.pcast(x, eqn.params["axes"], to="varying"), terms)


def _same(eqn: Equation, terms: Sum) -> Sum:
    return terms


def _largest_operand(eqn: Equation) -> list[int]:
    sizes = [math.prod(var.aval.shape) for var in eqn.invars]
    if sizes[0] == sizes[1]:
        raise NotSparseError(eqn)
    return [sizes.index(max(sizes))]


class Rule(NamedTuple):
    """`apply` gets sums for the operands that `sparse_operands` lists, and arrays for the rest."""

    apply: Callable[..., Sum]
    sparse_operands: Callable[[Equation], Any] = lambda eqn: [0]


RULES: dict[str, Rule] = {
    "scatter-add": Rule(_scatter_add),
    "dynamic_update_slice": Rule(_dynamic_update_slice),
    "spread_runs": Rule(_spread_runs, lambda eqn: []),
    "pad": Rule(_pad, lambda eqn: [0] if _pads_nothing(eqn) else [1]),
    "broadcast_in_dim": Rule(_reshape_rows),
    "reshape": Rule(_reshape_rows),
    "squeeze": Rule(_reshape_rows),
    "neg": Rule(lambda eqn, terms: _map_values(terms, lambda term: -term.values)),
    "add_any": Rule(lambda eqn, a, b: a + b, lambda eqn: [0, 1]),
    "convert_element_type": Rule(_convert),
    "real": Rule(_convert),
    "complex": Rule(_complex, lambda eqn: [0, 1]),
    "select_n": Rule(_select, lambda eqn: range(1, len(eqn.invars))),
    "reduce_sum": Rule(_reduce_sum),
    "mul": Rule(_scale, _largest_operand),
    "div": Rule(_scale),
    "copy": Rule(_same),
    "sharding_constraint": Rule(_same),
    "reshard": Rule(_reshard),
    "psum": Rule(_psum),
    "psum_invariant": Rule(_psum),
    "pvary": Rule(_pvary),
}
