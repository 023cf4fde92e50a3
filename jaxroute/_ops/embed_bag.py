"""Lookup and reduction of bags of ids."""

from functools import partial
from typing import Any, Literal

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jaxroute._core.arrays import ArrayInput, accumulator_dtype, as_array, keep_rows, per_row
from jaxroute._core.derivatives import with_rule
from jaxroute._core.ids import NOWHERE, Ids, Selection, as_integers, blank_rows, check_ids, on_host
from jaxroute._core.options import row_dtype
from jaxroute._core.platforms import on_cpu
from jaxroute._core.rows import sum_rows_into, take_rows
from jaxroute._core.sharding import axes_of, partitioned, replicate
from jaxroute._ops.bag_layouts import MAX, SUM, Lookup, Members, Padded, Reduction, Runs
from jaxroute._ops.embed_id import check_table

Mode = Literal["sum", "mean", "sqrtn", "max"]
Bags = tuple[Padded | Runs, Selection]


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
      dtype: The dtype of the result. Sums are float32 or wider whatever it is.

    Example:
      >>> table = jnp.array([[1., 2.], [3., 4.], [5., 6.]])
      >>> embed_bag([[0, 1], [2, -1]], table, ignore_label=-1).tolist()
      [[2.0, 3.0], [5.0, 6.0]]
    """
    table, values = check_table("embed_bag", table), as_integers("embed_bag", "ids", ids)
    starts, used = None, True
    if offsets is not None:
        starts, used = _check_offsets(offsets, values.shape, include_last_offset)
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
    dtype = row_dtype("embed_bag", dtype, table)
    return _embed_bag(checked, table, weights, starts, mode, bool(include_last_offset), dtype)


def _check_offsets(
    offsets: Any, ids_shape: tuple[int, ...], include_last_offset: bool
) -> tuple[Ids, Any]:
    """Returns the offsets, and which ids are known to be in a bag."""
    offsets = as_integers("embed_bag", "offsets", offsets)
    if offsets.ndim != 1 or len(ids_shape) != 1:
        raise ValueError(
            f"embed_bag: with offsets, ids and offsets must be flat, got shapes {ids_shape} and "
            f"{offsets.shape}. For padded ids, leave offsets out."
        )
    (count,) = ids_shape
    if len(offsets) == 0 and (include_last_offset or count):
        raise ValueError("embed_bag: offsets is empty, but must start with 0.")
    if isinstance(offsets, jax.core.Tracer):
        return Ids(offsets), not include_last_offset
    host = on_host(offsets)
    bad = host > count
    bad[:1] |= host[:1] != 0
    bad[1:] |= host[1:] < host[:-1]
    if bad.any():
        raise IndexError(
            f"embed_bag: offsets[{bad.argmax()}] is {host[bad.argmax()]}. Offsets must start at 0, "
            f"never decrease and stay in the range [0, {count}] of the {count} ids."
        )
    used = np.arange(count) < host[-1] if include_last_offset else True
    return Ids(offsets if isinstance(offsets, jax.Array) else host.astype(np.int32)), used


def _check_operands(ids: Ids, weights: jax.Array | None, mode: Mode, dtype: np.dtype) -> None:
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


@partial(jax.jit, static_argnames=("mode", "include_last_offset", "dtype"))
def _embed_bag(
    ids: Ids,
    table: jax.Array,
    weights: jax.Array | None,
    offsets: Ids | None,
    mode: Mode,
    include_last_offset: bool,
    dtype: np.dtype,
) -> jax.Array:
    _check_operands(ids, weights, mode, dtype)
    selection, bad_offsets = ids.classify(table.shape[0]), False
    layout: Padded | Runs = Padded(selection.target.ndim - 1)
    if offsets is not None:
        # A run may cross from one device's ids into another's.
        selection, weights = replicate((selection, weights))
        layout = Runs.from_offsets(replicate(offsets), len(selection.target), include_last_offset)
        target = jnp.where(layout.unused, NOWHERE, selection.target)
        selection = Selection(
            target, selection.selected & ~layout.unused, selection.ignored | layout.unused
        )
        bad_offsets = layout.bad

    if jnp.issubdtype(dtype, jnp.inexact):
        wide = accumulator_dtype(table.dtype, dtype, *([] if weights is None else [weights.dtype]))
    else:
        wide = dtype
    if weights is not None:
        weights = keep_rows(selection.selected, weights.astype(np.zeros((), wide).real.dtype))
        if mode == "sqrtn":
            # The scale cancels out, and this one keeps the squares from overflowing or vanishing.
            largest = layout.spread(layout.reduce(MAX, abs(lax.stop_gradient(weights))))
            weights /= jnp.where(largest > 0, largest, 1)
    forward = partial(
        _forward,
        dtype=wide,
        reduction=MAX if mode == "max" else SUM,
        all_count=offsets is None and ids.ignore_label is None,
    )
    backward = _max_backward if mode == "max" else _sum_backward
    out = with_rule(
        forward,
        backward,
        (layout, selection),
        (table, weights),
        opaque_forward=partial(forward, no_gradient=True),
    )

    sizes = layout.reduce(SUM, selection.selected.astype(jnp.int32))
    # An empty sum is zero already.
    filled = True if mode == "sum" else sizes > 0
    if mode in ("mean", "sqrtn"):
        if weights is not None:
            sizes = layout.reduce(SUM, weights if mode == "mean" else weights**2)
            filled = sizes != 0
        divisor = jnp.where(filled, sizes, 1).astype(wide)
        out /= per_row(divisor if mode == "mean" else jnp.sqrt(divisor), out)
    bad_ids = layout.reduce(SUM, (~selection.selected & ~selection.ignored).astype(jnp.int32)) > 0
    good = ~(bad_ids | bad_offsets)
    return blank_rows(out.astype(dtype), selected=filled & good, ignored=good)


def _forward(
    bags: Bags,
    data: tuple[jax.Array, jax.Array | None],
    dtype: np.dtype,
    reduction: Reduction,
    all_count: bool,
    no_gradient: bool = False,
) -> jax.Array:
    (layout, selection), (table, weights) = bags, data
    # Only bad ids stay out of range, for checkify to report. Their bags become NaN afterwards.
    target = jnp.where(selection.ignored, 0, selection.target)
    members = Members(target, None if all_count else selection.selected, weights)

    def at_once(layout: Padded | Runs, table: jax.Array, members: Members) -> jax.Array:
        return layout.reduce(reduction, Lookup(table, dtype, reduction)(members))

    def in_passes(layout: Padded | Runs, table: jax.Array, members: Members) -> jax.Array:
        return layout.reduce_in_passes(Lookup(table, dtype, reduction, no_gradient), members)

    def reduce(*operands: Any) -> jax.Array:
        if target.size == 0 or (isinstance(layout, Runs) and len(layout.starts) == 0):
            return at_once(*operands)
        # Accelerators fuse the gather into the reduction on their own.
        return on_cpu(in_passes, at_once, *operands)

    bag_axes = axes_of(target)[:-1] if isinstance(layout, Padded) else ((),)
    return partitioned(reduce, bag_axes + axes_of(table)[1:], layout, table, members)


def _sum_backward(
    bags: Bags, data: tuple[jax.Array, jax.Array | None], cotangent: jax.Array
) -> tuple[jax.Array, jax.Array | None]:
    (layout, selection), (table, weights) = bags, data
    per_id = layout.spread(cotangent)
    if weights is None:
        return sum_rows_into(table, selection.target, per_id), None
    rows = keep_rows(selection.selected, take_rows(table, selection.target)).astype(per_id.dtype)
    weights_grad = (rows * per_id).sum(tuple(range(weights.ndim, rows.ndim))).real
    weighted = per_id * per_row(weights, per_id).astype(per_id.dtype)
    return sum_rows_into(table, selection.target, weighted), weights_grad


def _max_backward(
    bags: Bags, data: tuple[jax.Array, None], cotangent: jax.Array
) -> tuple[jax.Array, None]:
    (layout, selection), (table, _) = bags, data
    lookup = Lookup(lax.stop_gradient(table), cotangent.dtype, MAX)
    rows = lookup(Members(selection.target, selection.selected, None))
    is_largest = (rows == layout.spread(layout.reduce(MAX, rows))) | jnp.isnan(rows)
    is_largest &= per_row(selection.selected, rows)
    length = selection.target.shape[-1]
    earliness = jnp.arange(length, 0, -1, dtype=jnp.int32)
    earliness = per_row(lax.broadcast_to_rank(earliness, selection.target.ndim), rows)
    wins = earliness == layout.spread(layout.reduce(MAX, jnp.where(is_largest, earliness, 0)))
    return sum_rows_into(table, selection.target, keep_rows(wins, layout.spread(cotangent))), None
