"""What can be learnt of a user's function of one row without running it."""

import math
from collections.abc import Callable
from typing import Any

import jax

from jaxroute._core.arrays import PyTree

# An element-wise operation takes about as long as this many multiply-adds of a matrix product.
ELEMENT_COST = 8


def check_leading_axes(
    op: str, name: str, tree: PyTree, shape: tuple[int, ...], source: str
) -> None:
    """Refuses a leaf whose shape doesn't start with `shape`, which comes from `source`."""
    for path, leaf in jax.tree.leaves_with_path(tree):
        if leaf.shape[: len(shape)] != shape:
            raise ValueError(
                f"{op}: {name}{jax.tree_util.keystr(path)} has shape {leaf.shape}, "
                f"but must start with {shape}, {source}."
            )


def one_row(tree: PyTree, rank: int) -> PyTree:
    """The types of `tree`'s leaves without their first `rank` axes."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[rank:], x.dtype), tree)


def describe(fn: Callable[..., Any], *row_types: PyTree) -> tuple[PyTree, int]:
    """Returns the types of `fn`'s result, and roughly how many multiply-adds it costs."""
    # JAX caches traces by function, which would miss a change to what `fn` closes over.
    jaxpr, result = jax.make_jaxpr(lambda *row: fn(*row), return_shape=True)(*row_types)
    return result, max(_cost(jaxpr), 1)


def _cost(jaxpr: Any) -> int:
    # At the top of the file, this would double the time that importing jaxroute takes.
    from jax.extend.core import jaxprs_in_params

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
            total += max(inner * eqn.params.get("length", 1), size * ELEMENT_COST)
    return total
