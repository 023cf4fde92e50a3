"""A user's function of one row, made ready to run on many rows and in loops."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.core
from jax.extend.core import jaxprs_in_params

from jaxroute._core.arrays import PyTree, is_static
from jaxroute._core.derivatives import narrowed, needs_widening, widened
from jaxroute._core.jaxprs import walk
from jaxroute._core.row_keys import bind_with_own_keys, draws_from_first_key

# An element-wise operation takes about as long as this many multiply-adds of a matrix product.
ELEMENT_COST = 8


def check_leading_axes(
    op: str, name: str, tree: PyTree, shape: tuple[int, ...], source: str, fix: str = ""
) -> None:
    """Refuses a leaf whose shape doesn't start with `shape`, which comes from `source`."""
    for path, leaf in jax.tree.leaves_with_path(tree):
        if leaf.shape[: len(shape)] != shape:
            raise ValueError(
                f"{op}: {name}{jax.tree_util.keystr(path)} has shape {leaf.shape}, "
                f"but must start with {shape}, {source}.{fix}"
            )


def one_row(tree: PyTree, rank: int) -> PyTree:
    """The types of `tree`'s leaves without their first `rank` axes."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[rank:], x.dtype), tree)


class RowFunction(NamedTuple):
    """What tracing a function of one row tells."""

    call: Callable[..., Any]
    result_types: PyTree
    multiply_adds: int
    """A rough count, or 1 if it depends on a symbolic size."""


def trace_row_function(fn: Callable[..., Any], *row_types: PyTree) -> RowFunction:
    """Traces `fn`. Call it outside any loop that will run the result.

    The result draws random numbers from each row's own key, and lets a loop add up the gradients
    of the 16-bit parameters that `fn` closes over in float32.
    """

    def trace(*row: PyTree) -> tuple[Any, PyTree]:
        # JAX caches traces by function, which would miss a change to what `fn` closes over.
        return jax.make_jaxpr(lambda *row: fn(*row), return_shape=True)(*row)

    jaxpr, result_types = trace(*row_types)
    cost = _cost(jaxpr)
    wide = {
        id(x): widened(x)
        for x in jaxpr.consts
        if isinstance(x, jax.core.Tracer) and needs_widening(x)
    }

    def constant(x: Any, aval: Any) -> Any:
        return narrowed(wide[id(x)], x) if id(x) in wide else x

    def rewritten(*row: PyTree) -> PyTree:
        # Traced again, since only now are the rows' types on a mesh known.
        jaxpr, result_types = trace(*row)
        results = walk(jaxpr, jax.tree.leaves(row), bind_with_own_keys, constant)
        return jax.tree.structure(result_types).unflatten(results)

    call = rewritten if wide or draws_from_first_key(jaxpr) else fn
    return RowFunction(call, result_types, max(cost, 1) if is_static(cost) else 1)


def map_rows(fn: Callable[..., PyTree], flags: jax.Array, *rows: PyTree) -> PyTree:
    """`jax.vmap(fn)(*rows)`. One flag a row gives their number, since rows may have no leaves."""
    return jax.vmap(lambda _, row: fn(*row))(flags, rows)


def _cost(jaxpr: Any) -> int:
    total = 0
    for eqn in jaxpr.eqns:
        inner = sum(map(_cost, jaxprs_in_params(eqn.params)))
        size = sum(math.prod(getattr(var.aval, "shape", ())) for var in eqn.outvars)
        if eqn.primitive.name == "dot_general":
            (contracted, _), _ = eqn.params["dimension_numbers"]
            total += size * math.prod(eqn.invars[0].aval.shape[axis] for axis in contracted)
        elif eqn.primitive.name == "conv_general_dilated":
            kernel = eqn.invars[1].aval.shape
            total += size * math.prod(kernel) // kernel[eqn.params["dimension_numbers"].rhs_spec[0]]
        else:
            total += jax.core.max_dim(inner * eqn.params.get("length", 1), size * ELEMENT_COST)
    return total
