"""A table-shaped array as a short sum of terms, and what each primitive does to such a sum."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from jaxroute._core.arrays import keep_rows
from jaxroute._core.sharding import replicate, vary_together


class NotSparseError(Exception):
    """Part of a gradient is not made of row lookups. The argument is the equation to blame."""


class Term(NamedTuple):
    """Zeros, plus `values[n]` at `coordinates[n]`, which index the leading axes."""

    coordinates: jax.Array
    """int32 `[count, axes]`, all within range. What a lookup dropped has values of zero."""
    values: jax.Array


Sum = tuple[Term, ...]
# JAX's own annotation hides the shapes of an equation's variables.
JaxprEqn: TypeAlias = Any


def make_term(coordinates: jax.Array, values: jax.Array, shape: tuple[int, ...]) -> Term:
    """Builds a term, and drops the values whose coordinates lie outside `shape`."""
    limits = jnp.array([shape[: coordinates.shape[1]]], coordinates.dtype)
    inside = ((coordinates >= 0) & (coordinates < limits)).all(1)
    term = Term(keep_rows(inside, coordinates).astype(jnp.int32), keep_rows(inside, values))
    return vary_together(term)


def densify(terms: Sum, like: Any) -> jax.Array:
    """The array that the terms stand for."""
    total = jnp.zeros(like.shape, like.dtype)
    for term in terms:
        total = total.at[tuple(term.coordinates.T)].add(term.values.astype(like.dtype))
    return total


def _at(array: jax.Array, term: Term) -> jax.Array:
    """The part of a dense operand that meets the term's values."""
    if jnp.ndim(array) == 0:
        return array
    count = term.coordinates.shape[1]
    index = [term.coordinates[:, axis] * (array.shape[axis] > 1) for axis in range(count)]
    return replicate(array)[tuple(index)]


def _scatter_add(eqn: JaxprEqn, terms: Sum, indices: jax.Array, updates: jax.Array) -> Sum:
    numbers, shape = eqn.params["dimension_numbers"], eqn.outvars[0].aval.shape
    indices, updates = replicate((jnp.asarray(indices), jnp.asarray(updates)))
    unit_axes = {*numbers.inserted_window_dims, *numbers.operand_batching_dims}
    sizes = iter(updates.shape[axis] for axis in numbers.update_window_dims)
    window = [1 if axis in unit_axes else next(sizes) for axis in range(len(shape))]
    partial_axes = [axis for axis, size in enumerate(window) if size != shape[axis]]
    indexed = 1 + max([0, *unit_axes, *partial_axes])
    if any(size != 1 for size in window[:indexed]):
        raise NotSparseError(eqn)

    batch = indices.shape[:-1]
    indices = indices.astype(jnp.int64 if indices.dtype.itemsize == 8 else jnp.int32)
    starts = [jnp.zeros(batch, indices.dtype)] * len(shape)
    for column, axis in enumerate(numbers.scatter_dims_to_operand_dims):
        starts[axis] = indices[..., column]
    for axis, along in zip(
        numbers.operand_batching_dims, numbers.scatter_indices_batching_dims, strict=True
    ):
        starts[axis] = lax.broadcasted_iota(indices.dtype, batch, along)
    if eqn.params["mode"] == lax.GatherScatterMode.CLIP:
        starts = [jnp.clip(s, 0, n - w) for s, n, w in zip(starts, shape, window, strict=True)]
    for axis in numbers.scatter_dims_to_operand_dims:
        if axis >= indexed:
            # A whole axis fits only at a start of zero.
            starts[0] = jnp.where(starts[axis] == 0, starts[0], -1)

    count, window_axes = math.prod(batch), numbers.update_window_dims
    values = jnp.moveaxis(updates, window_axes, range(-len(window_axes), 0))
    coordinates = jnp.stack(starts[:indexed], -1).reshape(count, indexed)
    return (*terms, make_term(coordinates, values.reshape(count, *shape[indexed:]), shape))


def _block_of_rows(eqn: JaxprEqn, base: Sum, start: Any, rows: jax.Array) -> Sum:
    shape = eqn.outvars[0].aval.shape
    if base or rows.shape[1:] != shape[1:]:
        raise NotSparseError(eqn)
    ids = start + jnp.arange(len(rows), dtype=jnp.int32)
    return (make_term(ids[:, None], replicate(jnp.asarray(rows)), shape),)


def _dynamic_update_slice(eqn: JaxprEqn, base: Sum, rows: jax.Array, *starts: jax.Array) -> Sum:
    last = eqn.outvars[0].aval.shape[0] - len(rows)
    return _block_of_rows(
        eqn, base, jnp.clip(jnp.asarray(starts[0], int), 0, last).astype(jnp.int32), rows
    )


def _pad(eqn: JaxprEqn, rows: jax.Array, fill: Sum) -> Sum:
    (low, _, interior), *others = eqn.params["padding_config"]
    if interior or any(map(any, others)):
        raise NotSparseError(eqn)
    return _block_of_rows(eqn, fill, low, rows)


def _only_zeros(eqn: JaxprEqn, terms: Sum, *_: Any) -> Sum:
    if terms:
        raise NotSparseError(eqn)
    return ()


def _map_values(terms: Sum, fn: Callable[[Term], jax.Array]) -> Sum:
    return tuple(vary_together(Term(term.coordinates, fn(term))) for term in terms)


def _convert(eqn: JaxprEqn, terms: Sum) -> Sum:
    # Rounding waits until duplicates are summed, so only the loss of an imaginary part counts.
    if jnp.issubdtype(eqn.outvars[0].aval.dtype, jnp.complexfloating):
        return terms
    return _map_values(terms, lambda term: term.values.real)


def _select(eqn: JaxprEqn, which: jax.Array, *cases: Sum) -> Sum:
    def own_values(k: int, term: Term) -> jax.Array:
        return jnp.where(_at(which, term).astype(jnp.int32) == k, term.values, 0)

    return sum(
        (_map_values(case, lambda t, k=k: own_values(k, t)) for k, case in enumerate(cases)), ()
    )


def _reduce_sum(eqn: JaxprEqn, terms: Sum) -> Sum:
    axes = eqn.params["axes"]

    def summed(term: Term) -> Term:
        indexed = term.coordinates.shape[1]
        kept = [axis for axis in range(indexed) if axis not in axes]
        if not kept:
            raise NotSparseError(eqn)
        values = term.values.sum([axis - indexed + 1 for axis in axes if axis >= indexed])
        return Term(term.coordinates[:, jnp.array(kept)], values)

    return tuple(map(summed, terms))


def _scale(eqn: JaxprEqn, *operands: Any) -> Sum:
    terms, factor = operands if isinstance(operands[0], tuple) else operands[::-1]
    scale = jnp.multiply if eqn.primitive.name == "mul" else jnp.divide

    def scaled(term: Term) -> jax.Array:
        # A dropped lookup sits at row 0, whose factor must not turn its zeros into NaN.
        values = scale(term.values, jnp.asarray(_at(factor, term), term.values.dtype))
        return jnp.where(term.values == 0, 0, values)

    return _map_values(terms, scaled)


def _reshard(eqn: JaxprEqn, terms: Sum) -> Sum:
    # Terms are replicated, but must follow the array between a mesh's Auto and Explicit views.
    everywhere = jax.NamedSharding(eqn.outvars[0].aval.sharding.mesh, jax.P())
    return jax.tree.map(lambda x: jax.sharding.reshard(x, everywhere), terms)


def _psum(eqn: JaxprEqn, terms: Sum) -> Sum:
    if eqn.params.get("axis_index_groups"):
        raise NotSparseError(eqn)
    axes = eqn.params["axes"]
    return jax.tree.map(lambda x: lax.all_gather(x, axes, tiled=True, to="invarying"), terms)


def _pvary(eqn: JaxprEqn, terms: Sum) -> Sum:
    return jax.tree.map(lambda x: lax.pcast(x, eqn.params["axes"], to="varying"), terms)


def _same(eqn: JaxprEqn, terms: Sum) -> Sum:
    return terms


def _largest_operand(eqn: JaxprEqn) -> list[int]:
    sizes = [math.prod(var.aval.shape) for var in eqn.invars]
    if sizes[0] == sizes[1]:
        raise NotSparseError(eqn)
    return [sizes.index(max(sizes))]


class Rule(NamedTuple):
    """`apply` gets sums for the operands that `sparse_operands` lists, and arrays for the rest."""

    apply: Callable[..., Sum]
    sparse_operands: Callable[[JaxprEqn], Any] = lambda eqn: [0]


RULES: dict[str, Rule] = {
    "scatter-add": Rule(_scatter_add),
    "dynamic_update_slice": Rule(_dynamic_update_slice),
    "pad": Rule(_pad, lambda eqn: [1]),
    "broadcast_in_dim": Rule(_only_zeros),
    "add_any": Rule(lambda eqn, a, b: a + b, lambda eqn: [0, 1]),
    "convert_element_type": Rule(_convert),
    "real": Rule(_convert),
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
