"""Lookup and reduction of bags of ids."""

from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jaxroute._core.arrays import ArrayInput, accumulator_dtype, as_array, keep_rows, per_row
from jaxroute._core.derivatives import with_rule
from jaxroute._core.ids import NOWHERE, Ids, as_integers, blank_rows, check_ids
from jaxroute._core.jaxprs import is_computed
from jaxroute._core.options import row_dtype
from jaxroute._mesh.sharding import axes_of, replicate, shard_as
from jaxroute._mesh.tables import read_rows, spread_runs, sum_runs
from jaxroute._ops.embed_id import check_table
from jaxroute._ops.offsets import check_offsets, runs_between
from jaxroute._primitives.runs import Runs
from jaxroute._primitives.sum_runs import any_member, reduce_members

Mode = Literal["sum", "mean", "sqrtn", "max"]
TableAndWeights = tuple[jax.Array, jax.Array | None]


def embed_bag(
    ids: ArrayInput,
    table: ArrayInput,
    *,
    mode: Mode = "mean",
    weights: ArrayInput | None = None,
    offsets: ArrayInput | None = None,
    include_last_offset: bool = False,
    ignore_label: int | None = None,
    dtype: DTypeLike | None = None,
) -> jax.Array:
    """Looks up bags of ids and reduces each to one row, without storing the rows in between.

    Ignored ids don't count. An empty bag, or one whose divisor is zero, is zero. A bad id or offset
    raises `IndexError` if it is concrete; traced, it makes its bag NaN and trains nothing.

    Args:
      ids: `[..., length]`, one bag along the last axis; or flat, with `offsets`.
      table: `[rows, ...]`.
      mode: `"sum"`; `"mean"`, which divides by the sum of the weights; `"sqrtn"`, by the root of
        their summed squares; or `"max"`, where NaN wins and the first of a tie takes the gradient.
      weights: One for each id, 1 by default. They get gradients. Not for `"max"`.
      offsets: Where each bag starts in flat `ids`: from 0, never decreasing, at most `len(ids)`.
      include_last_offset: Whether a last offset ends the last bag. Ids past it are unused.
      ignore_label: Any integer, which marks padding.
      dtype: The dtype of the result. Sums are float32 or wider whatever it is, and those of
        narrow integers are returned as int32.

    Example:
      >>> table = jnp.array([[1., 2.], [3., 4.], [5., 6.]])
      >>> embed_bag([[0, 1], [2, -1]], table, ignore_label=-1).tolist()
      [[2.0, 3.0], [5.0, 6.0]]
    """
    table, values = check_table("embed_bag", table), as_integers("embed_bag", "ids", ids)
    starts, used = None, True
    if offsets is not None:
        starts, used = check_offsets(offsets, values.shape, include_last_offset)
    elif include_last_offset:
        raise ValueError("embed_bag: include_last_offset=True needs offsets, but none were given.")
    elif values.ndim == 0:
        raise ValueError("embed_bag: ids is a scalar, but needs the shape [..., length].")
    checked = check_ids(
        "embed_bag", values, table.shape[0], ignore_label, of="table rows", used=used
    )
    if weights is not None:
        weights = as_array("embed_bag", "weights", weights)
    if mode not in ("sum", "mean", "sqrtn", "max"):
        raise ValueError(f"embed_bag: mode must be 'sum', 'mean', 'sqrtn' or 'max', got {mode!r}.")
    if dtype is None and mode == "sum" and _is_narrow_integer(table.dtype):
        dtype = jnp.int32
    dtype = row_dtype("embed_bag", dtype, table)
    options = mode, bool(include_last_offset), dtype, is_computed(table)
    return _embed_bag(checked, table, weights, starts, *options)


def _is_narrow_integer(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, jnp.integer) and dtype.itemsize < 4


def _check_operands(
    ids: Ids, table: jax.Array, weights: jax.Array | None, mode: Mode, dtype: np.dtype
) -> None:
    if weights is not None:
        if mode == "max":
            raise ValueError(
                "embed_bag: mode='max' takes no weights. Use 'sum', 'mean' or 'sqrtn'."
            )
        if weights.shape != ids.values.shape:
            raise ValueError(
                f"embed_bag: weights has shape {weights.shape}, but needs that of ids, "
                f"{ids.values.shape}."
            )
        if jnp.iscomplexobj(weights):
            raise TypeError(f"embed_bag: weights must be real, got {weights.dtype}.")
    if mode == "max" and jnp.issubdtype(dtype, jnp.complexfloating):
        raise TypeError(f"embed_bag: {dtype} has no order, so mode='max' needs a real table.")
    is_fraction = mode in ("mean", "sqrtn") or (
        weights is not None and weights.dtype.kind not in "biu"
    )
    if not jnp.issubdtype(dtype, jnp.inexact if is_fraction else jnp.number):
        raise TypeError(
            f"embed_bag: {dtype} can't hold the result of mode={mode!r} on this input. "
            "Pass dtype=jnp.float32."
        )
    may_be_negative = any(x is not None and x.dtype.kind == "i" for x in (table, weights))
    if mode == "sum" and (_is_narrow_integer(dtype) or (dtype.kind == "u" and may_be_negative)):
        raise TypeError(
            f"embed_bag: a sum in {dtype} could wrap around. Pass dtype=jnp.int32, or a float."
        )


@partial(jax.jit, static_argnames=("mode", "include_last_offset", "dtype", "computed"))
@jax.named_scope("embed_bag")
def _embed_bag(
    ids: Ids,
    table: jax.Array,
    weights: jax.Array | None,
    offsets: Ids | None,
    mode: Mode,
    include_last_offset: bool,
    dtype: np.dtype,
    computed: bool,
) -> jax.Array:
    _check_operands(ids, table, weights, mode, dtype)
    # No bag may cross from one device's ids into another's.
    indices, weights = jax.tree.map(
        lambda x: shard_as(x, (*axes_of(x)[:-1], ())), (ids.row_index(table.shape[0]), weights)
    )
    bags = Runs(indices)
    if offsets is not None:
        bags = runs_between(replicate(offsets), indices, include_last_offset)
    selected = _selected(bags, table)

    wide = dtype
    if jnp.issubdtype(dtype, jnp.inexact):
        wide = accumulator_dtype(table.dtype, dtype, *([] if weights is None else [weights.dtype]))
    real = np.real(np.zeros((), wide)).dtype
    if weights is not None:
        weights = keep_rows(selected, weights.astype(real))
    forward = partial(
        _forward, reduction="max" if mode == "max" else "add", rows_are_computed=computed
    )
    if mode in ("sum", "max"):
        backward = _sum_backward if mode == "sum" else _max_backward
        return with_rule(partial(forward, dtype=dtype), backward, bags, (table, weights))

    if weights is not None and mode == "sqrtn":
        # The scale cancels out, and this one keeps the squares from overflowing or vanishing.
        largest = bags.for_members(reduce_members(bags, abs(lax.stop_gradient(weights)), "max"))
        weights /= jnp.where(largest > 0, largest, 1)
    sums = with_rule(partial(forward, dtype=wide), _sum_backward, bags, (table, weights))
    shares = selected.astype(real) if weights is None else weights
    sizes = reduce_members(bags, shares if mode == "mean" else shares**2)
    good, divisor = _good(bags, table), jnp.where(sizes != 0, sizes, 1).astype(wide)
    # A bad bag's NaN must not reach the gradient of its divisor.
    out = keep_rows(good, sums) / per_row(divisor if mode == "mean" else jnp.sqrt(divisor), sums)
    return blank_rows(out.astype(dtype), selected=good & (sizes != 0), ignored=good)


def _selected(bags: Runs, table: jax.Array) -> jax.Array:
    return (bags.indices != NOWHERE) & (bags.indices < table.shape[0])


def _good(bags: Runs, table: jax.Array) -> jax.Array:
    """Which bags have neither a bad id nor a bad offset."""
    good = ~any_member(bags, bags.indices >= table.shape[0])
    return good if bags.broken is None else good & ~bags.broken


def _forward(bags: Runs, data: TableAndWeights, dtype: np.dtype, **options: Any) -> jax.Array:
    table, weights = data
    return sum_runs(bags._replace(weights=weights), table, dtype, mark_bad=True, **options)


def _sum_backward(bags: Runs, data: TableAndWeights, cotangent: jax.Array) -> TableAndWeights:
    (table, weights), good = data, _good(bags, data[0])
    cotangent = keep_rows(good, cotangent)
    table_grad = spread_runs(bags._replace(weights=weights), cotangent, like=table)
    if weights is None:
        return table_grad, None
    wide = accumulator_dtype(table.dtype, cotangent.dtype, weights.dtype)
    rows = keep_rows(
        _selected(bags, table) & bags.for_members(good), read_rows(table, bags.indices)
    )
    products = rows.astype(wide) * bags.for_members(cotangent).astype(wide)
    return table_grad, products.sum(tuple(range(weights.ndim, rows.ndim))).real


def _max_backward(bags: Runs, data: TableAndWeights, cotangent: jax.Array) -> TableAndWeights:
    table, _ = data
    rows = read_rows(lax.stop_gradient(table), bags.indices).astype(cotangent.dtype)
    selected = per_row(_selected(bags, table), rows)
    largest = reduce_members(bags, jnp.where(selected, rows, -jnp.inf), "max")
    is_largest = selected & ((rows == bags.for_members(largest)) | jnp.isnan(rows))
    earliness = -lax.broadcasted_iota(jnp.int32, rows.shape, bags.indices.ndim - 1)
    never = np.iinfo(np.int32).min
    first = reduce_members(bags, jnp.where(is_largest, earliness, never), "max")
    per_id = bags.for_members(keep_rows(_good(bags, table), cotangent))
    wins = keep_rows(earliness == bags.for_members(first), per_id)
    return spread_runs(Runs(bags.indices[..., None]), wins, like=table), None
