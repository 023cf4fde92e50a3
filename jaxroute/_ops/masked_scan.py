"""A scan along each row that skips masked steps."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import lax

from jaxroute._core.arrays import ArrayInput, PyTree, as_array, as_tree, check_alike, is_inexact
from jaxroute._core.ids import as_integers
from jaxroute._core.options import static_int
from jaxroute._core.row_functions import (
    RowFunction,
    check_leading_axes,
    one_row,
    trace_row_function,
)
from jaxroute._mesh.devices import Devices
from jaxroute._ops.embed_id import embed_id
from jaxroute._primitives.rows import take_rows
from jaxroute._primitives.scan_rows import Steps, scan_rows

Step = Callable[[Any, Any], tuple[Any, Any]]


@jax.named_scope("masked_scan")
def masked_scan(
    f: Step,
    init: PyTree,
    xs: PyTree,
    mask: ArrayInput,
    *,
    segment_ids: ArrayInput | None = None,
    reverse: bool = False,
    masked_output: Literal["zero", "hold"] = "zero",
    unroll: int | bool = 1,
) -> tuple[PyTree, PyTree]:
    """`lax.scan` along each row, over only the steps that `mask` keeps.

    A masked step leaves the carry alone. `f` never sees its input, which may be NaN, and that input
    gets a zero gradient.

    Args:
      f: `f(carry, x) -> (carry, y)`, for one step of one row.
      init: A pytree of `[batch, ...]`.
      xs: A pytree of `[batch, time, ...]`.
      mask: `[batch, time]`, True where a step is kept, as from `compute_mask`. Of integers, any
        but 0 keeps its step.
      segment_ids: `[batch, time]` integers, for several sequences packed into a row. Where a kept
        step's id differs from that of the kept step before it, the carry restarts from `init`.
      reverse: Whether to run from the last step to the first.
      masked_output: What a masked step outputs: `"zero"`, or with `"hold"` the last output made, in
        processing order (zero before the first).
      unroll: As in `lax.scan`.

    Returns:
      The final carry, and the outputs as `[batch, time, ...]` in time order.

    Example:
      >>> step = lambda c, x: (2 * c + x, 2 * c + x)
      >>> carry, ys = masked_scan(step, [0.], [[1., jnp.nan, 3.]], [[True, False, True]])
      >>> carry.tolist(), ys.tolist()
      ([5.0], [[1.0, 0.0, 5.0]])
    """
    init, xs = as_tree("masked_scan", "init", init), as_tree("masked_scan", "xs", xs)
    mask = as_mask("masked_scan", mask)
    if mask.ndim != 2:
        raise ValueError(f"masked_scan: mask must be [batch, time], got shape {mask.shape}.")
    if masked_output not in ("zero", "hold"):
        raise ValueError(
            f"masked_scan: masked_output must be 'zero' or 'hold', got {masked_output!r}."
        )
    check_leading_axes("masked_scan", "xs", xs, mask.shape, "the shape of mask")
    check_leading_axes("masked_scan", "init", init, mask.shape[:1], "the batch size of mask")
    if segment_ids is not None:
        segment_ids = as_segment_ids("masked_scan", segment_ids, mask.shape)
    # To `lax.scan`, 0 means what True does. As a static argument, True would be taken for 1.
    unroll = int(not unroll) if isinstance(unroll, bool) else unroll
    if (unroll := static_int("masked_scan", "unroll", unroll)) < 0:
        raise ValueError(f"masked_scan: unroll can't be negative, got {unroll}.")
    arrays = init, xs, mask, segment_ids
    carry_type, x_type = one_row(init, 1, arrays), one_row(xs, 2, arrays)
    carry_type = jax.tree.map(lambda c: c.update(weak_type=False), carry_type)
    step = trace_row_function(f, carry_type, x_type, given=arrays)
    result = step.result_types
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError("masked_scan: f must return a pair (carry, y).")
    check_alike("masked_scan", "(init, the carry from f)", [carry_type, result[0]])
    if mask.size == 0:
        return init, jax.tree.map(lambda y: jnp.zeros(mask.shape + y.shape, y.dtype), result[1])
    options = bool(reverse), masked_output == "hold", unroll
    leaves = _masked_scan(step, *map(jax.tree.leaves, (init, xs)), mask, segment_ids, *options)
    return tuple(step.results.unflatten(leaves))


def as_mask(op: str, mask: ArrayInput) -> jax.Array:
    """Converts booleans or integers. Floats are refused: in an additive mask, 0 means "keep"."""
    mask = as_array(op, "mask", mask)
    if is_inexact(mask) and mask.size != 0:
        raise TypeError(
            f"{op}: mask must be boolean or integer, got {mask.dtype}. Pass mask != 0, the result "
            "of compute_mask, or for lengths jnp.arange(time) < lengths[:, None]."
        )
    return mask.astype(bool)


def as_segment_ids(op: str, segment_ids: ArrayInput, steps: tuple[int, ...]) -> jax.Array:
    """Converts one integer for each step."""
    ids = as_array(op, "segment_ids", as_integers(op, "segment_ids", segment_ids))
    if ids.shape != steps:
        raise ValueError(f"{op}: segment_ids has shape {ids.shape}, but the steps are {steps}.")
    return ids


@partial(jax.jit, static_argnames=("reverse", "hold", "unroll"))
def _masked_scan(
    f: RowFunction,
    init: list[jax.Array],
    xs: list[jax.Array],
    kept: jax.Array,
    segment_ids: jax.Array | None,
    reverse: bool,
    hold: bool,
    unroll: int,
) -> list[jax.Array]:
    devices, restarts = Devices.holding((init, xs, kept, segment_ids), [f.trace.jaxpr]), None
    init, xs, kept, segment_ids = devices.place((init, xs, kept, segment_ids))
    if segment_ids is not None:
        restarts = devices.on_each_device(partial(_restarts, reverse), segment_ids, kept)
    carry, ys = scan_rows(f, devices, init, Steps(xs, kept, restarts), reverse, unroll)
    return [*carry, *(devices.on_each_device(partial(_hold, reverse), ys, kept) if hold else ys)]


def _latest_kept(reverse: bool, kept: jax.Array) -> jax.Array:
    """For each step, the flat position of the last kept one up to it, or -1."""
    step = jnp.arange(kept.size, dtype=jnp.int32).reshape(kept.shape)
    none, latest = (jnp.iinfo(jnp.int32).max, lax.cummin) if reverse else (-1, lax.cummax)
    source = latest(jnp.where(kept, step, none), 1, reverse=reverse)
    return jnp.where(source == none, -1, source)


def _restarts(reverse: bool, segment_ids: jax.Array, kept: jax.Array) -> jax.Array:
    # What this gives a row's first kept step doesn't matter, since its carry is `init` anyway.
    before = jnp.roll(_latest_kept(reverse, kept), -1 if reverse else 1, axis=1)
    return kept & (segment_ids != take_rows(segment_ids.ravel(), jnp.maximum(before, 0)))


def _hold(reverse: bool, ys: list[jax.Array], kept: jax.Array) -> list[jax.Array]:
    source = _latest_kept(reverse, kept)
    return [embed_id(source, lax.collapse(y, 0, 2), ignore_label=-1) for y in ys]
