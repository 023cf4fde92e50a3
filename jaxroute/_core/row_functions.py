"""What can be learnt of a user's function of one row without running it."""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import jaxprs_in_params

from jaxroute._core.arrays import PyTree
from jaxroute._core.sharding import axes_of, replicate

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


def describe(
    op: str, fn: Callable[..., Any], batch: PyTree, *row_types: PyTree
) -> tuple[PyTree, int]:
    """Returns the types of `fn`'s result, and roughly how many multiply-adds it costs."""
    # JAX caches traces by function, which would miss a change to what `fn` closes over.
    jaxpr, result = jax.make_jaxpr(lambda *row: fn(*row), return_shape=True)(*row_types)
    for array in jaxpr.consts:
        if _mesh_axes(array) & _mesh_axes(batch):
            raise ValueError(
                f"{op}: a function closes over {jax.typeof(array)}, which is split over the same "
                "Explicit mesh axis as the batch, but each device runs its rows alone. Gather it "
                "first with jax.sharding.reshard(array, jax.P())."
            )
    return result, max(_cost(jaxpr), 1)


def _mesh_axes(tree: PyTree) -> set[str]:
    return {name for leaf in jax.tree.leaves(tree) for axis in axes_of(leaf) for name in axis}


def over_rows(fn: Callable[..., PyTree], in_axes: Any = 0) -> Callable[..., PyTree]:
    """vmaps a function of one row. Its result is whole, however its parameters are split."""
    return jax.vmap(lambda *row: replicate(fn(*row)), in_axes)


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
            total += max(inner * eqn.params.get("length", 1), size * ELEMENT_COST)
    return total


def rebound(fn: Callable[..., PyTree], *batches: PyTree) -> Callable[..., PyTree]:
    """`fn`, with the arrays that it closes over brought into the current `shard_map`.

    Left typed by the mesh outside, they would break the backward pass of a branch or a loop.
    """
    mesh = jax.sharding.get_abstract_mesh()
    if not mesh.manual_axes:
        return fn
    converted, closed_over = jax.closure_convert(
        lambda *row: fn(*row), *jax.tree.map(lambda x: x[0], batches)
    )
    inside = [
        x
        if jax.typeof(x).sharding.mesh == mesh
        else jax.sharding.reshard(x, jax.typeof(x).sharding.spec)
        for x in closed_over
    ]
    return lambda *row: converted(*row, *inside)
