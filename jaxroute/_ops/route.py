"""Running each row through its own expert."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxroute._core.arrays import (
    ArrayInput,
    PyTree,
    accumulator_dtype,
    as_array,
    as_tree,
    is_inexact,
    keep_rows,
    per_row,
)
from jaxroute._core.ids import Ids, check_ids
from jaxroute._core.row_functions import check_leading_axes, one_row, trace_row_function
from jaxroute._routing.engine import run_one_each, run_routed
from jaxroute._routing.families import Family, of_experts

Expert = Callable[[Any, Any], Any]

STACK_ADVICE = (
    " If params lists one pytree for each expert, stack them:"
    " jax.tree.map(lambda *leaves: jnp.stack(leaves), *params)."
)


@jax.named_scope("route")
def route(
    ids: ArrayInput,
    expert: Expert,
    params: PyTree,
    x: PyTree,
    *,
    weights: ArrayInput | None = None,
    ignore_label: int | None = None,
) -> PyTree:
    """Runs each row through its own expert: `out[i] = expert(params[ids[i]], x[i])`.

    No row is dropped, whatever the load. An expert without rows gets a zero gradient, even if its
    parameters are NaN. A bad id raises `IndexError` if it is concrete; traced, its row is NaN.

    Args:
      ids: Integers, shaped like the leading axes of `x`; with `weights`, `[..., k]`.
      expert: A function of one expert's parameters and one row, returning any pytree.
      params: A pytree whose leaves are `[experts, ...]`.
      x: A pytree of rows.
      weights: `[..., k]`. The result is then the weighted sum of each row's k experts.
      ignore_label: Any integer. Such a choice adds zero, and nothing is computed from its row.

    Example:
      >>> route([1, 0, 1], jnp.multiply, jnp.array([2, 10]), jnp.array([1, 2, 3])).tolist()
      [10, 4, 30]
    """
    if not callable(expert):
        raise TypeError(
            f"route: expert must be a function of (params, row), got {type(expert).__name__}."
        )
    params, x = as_tree("route", "params", params), as_tree("route", "x", x)
    experts = _count_experts(params)
    checked = check_ids("route", ids, experts, ignore_label, of="experts")
    shape, source = checked.values.shape, "the shape of ids (ids of shape [..., k] need weights)"
    if weights is not None:
        weights = as_array("route", "weights", weights)
        if weights.shape != shape or not shape or jnp.iscomplexobj(weights):
            raise ValueError(
                f"route: weights must be real and have the shape [..., k] of ids, {shape}, "
                f"got {weights.dtype}{list(weights.shape)}."
            )
        shape, source = shape[:-1], "the shape of ids without its last axis"
    check_leading_axes("route", "x", x, shape, source)

    try:
        types = one_row(params, 1, (checked, x)), one_row(x, len(shape), (checked, x))
        traced = trace_row_function(expert, *types, given=(params, x))
    except (TypeError, ValueError, IndexError, AttributeError, KeyError) as error:
        # A list of bare arrays is as likely to be one expert's layers, each of them stacked.
        if _looks_unstacked(params) and not isinstance(params[0], jax.Array):
            raise ValueError(f"route: expert raised {error!r}.{STACK_ADVICE}") from error
        raise
    family, rows = of_experts(traced, jax.tree.leaves(params)), jax.tree.leaves(x)
    if weights is None:
        return traced.results.unflatten(run_one_each([family], checked, rows))
    return traced.results.unflatten(_mix(family, checked, rows, weights))


def _count_experts(params: PyTree) -> int:
    leaves, fix = jax.tree.leaves(params), STACK_ADVICE if _looks_unstacked(params) else ""
    if not leaves or not leaves[0].ndim or not len(leaves[0]):
        raise ValueError(
            f"route: params must hold arrays of shape [experts, ...], with 1 or more.{fix}"
        )
    check_leading_axes("route", "params", params, leaves[0].shape[:1], "the number of experts", fix)
    return len(leaves[0])


def _looks_unstacked(params: PyTree) -> bool:
    if not isinstance(params, list | tuple) or len(params) < 2:
        return False
    layouts = {(jax.tree.structure(p), *map(jnp.shape, jax.tree.leaves(p))) for p in params}
    return len(layouts) == 1


@jax.jit
def _mix(family: Family, ids: Ids, rows: list[jax.Array], weights: jax.Array) -> list[jax.Array]:
    weights = keep_rows(ids.classify(len(family.members)).selected, weights)

    def total(y: jax.Array) -> jax.Array:
        if not is_inexact(y):
            raise TypeError(
                f"route: weights can't mix an expert's {y.dtype} output. Return floats."
            )
        wide = accumulator_dtype(y.dtype, weights.dtype)
        return (
            (y.astype(wide) * per_row(weights.astype(wide), y))
            .sum(weights.ndim - 1)
            .astype(y.dtype)
        )

    return list(map(total, run_routed([family], ids, rows)))
