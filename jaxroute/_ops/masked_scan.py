"""A scan along each row that skips masked steps."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import jax
import jax.core
import jax.numpy as jnp
from jax import lax

from jaxroute._core.arrays import (
    ArrayInput,
    PyTree,
    as_array,
    as_tree,
    check_alike,
    is_inexact,
    is_static,
    keep_rows,
    select_rows,
)
from jaxroute._core.derivatives import recomputed
from jaxroute._core.row_functions import check_leading_axes, map_rows, one_row, trace_row_function
from jaxroute._mesh.devices import Devices
from jaxroute._mesh.sharding import shard_like
from jaxroute._ops.embed_id import embed_id
from jaxroute._primitives.platforms import on_one_cpu
from jaxroute._primitives.regroup import Placement, combine, dispatch, filler_from
from jaxroute._primitives.rows import take_rows

Step = Callable[[Any, Any], tuple[Any, Any]]

# A batch is not halved further once a step costs fewer multiply-adds than this.
LEAST_STEP_COST = 500_000


@jax.named_scope("masked_scan")
def masked_scan(
    f: Step,
    init: PyTree,
    xs: PyTree,
    mask: ArrayInput,
    *,
    reverse: bool = False,
    masked_output: Literal["zero", "hold"] = "zero",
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
      reverse: Whether to run from the last step to the first.
      masked_output: What a masked step outputs: `"zero"`, or with `"hold"` the last output made, in
        processing order (zero before the first).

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
    f, result, row_cost = trace_row_function(f, one_row(init, 1), one_row(xs, 2))
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError("masked_scan: f must return a pair (carry, y).")
    check_alike("masked_scan", "(init, the carry from f)", [one_row(init, 1), result[0]])
    if mask.size == 0:
        return init, jax.tree.map(lambda y: jnp.zeros(mask.shape + y.shape, y.dtype), result[1])

    devices = Devices.holding((init, xs, mask), 1)
    init, xs, kept = devices.place((init, xs, mask))
    f = devices.with_closure_frozen_unless(kept.any(), f, init, jax.tree.map(lambda x: x[:, 0], xs))
    every_step = partial(_scan_every_step, f, reverse, devices)
    widths = _widths(len(kept), row_cost) if is_static(*kept.shape) else []
    # An eager scan is compiled on every call, so there the simpler one is faster.
    if len(widths) > 1 and isinstance(kept.any(), jax.core.Tracer):
        kept_steps = partial(_scan_kept_steps, f, reverse, devices, widths)
        carry, ys = on_one_cpu(kept_steps, every_step, init, xs, kept)
    else:
        carry, ys = every_step(init, xs, kept)
    if masked_output == "hold":
        ys = devices.on_each_device(partial(_hold, reverse), ys, kept)
    return carry, ys


def as_mask(op: str, mask: ArrayInput) -> jax.Array:
    """Converts booleans or integers. Floats are refused: in an additive mask, 0 means "keep"."""
    mask = as_array(op, "mask", mask)
    if is_inexact(mask) and mask.size != 0:
        raise TypeError(
            f"{op}: mask must be boolean or integer, got {mask.dtype}. Pass mask != 0, the result "
            "of compute_mask, or for lengths jnp.arange(time) < lengths[:, None]."
        )
    return mask.astype(bool)


def _widths(batch: int, row_cost: int) -> list[int]:
    """The batch sizes that a step is compiled for."""
    narrower = {-(-batch // parts) for parts in (2, 4, 8)}
    return sorted({batch} | {width for width in narrower if width * row_cost >= LEAST_STEP_COST})


def _flat(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: lax.collapse(x, 0, 2), tree)


def _filler(devices: Devices, init: PyTree, xs: PyTree, mask: jax.Array, reverse: bool) -> PyTree:
    """The carry and input of some row's first kept step, on which `f` really is evaluated."""
    row = jnp.argmax(mask.any(1))
    carry, steps, kept = filler_from((init, xs, mask), row)
    step = kept.shape[0] - 1 - jnp.argmax(kept[::-1]) if reverse else jnp.argmax(kept)
    return devices.filler_from_any_device(mask.any(), (carry, filler_from(steps, step)))


def _step(
    f: Step, filler: PyTree, carry: PyTree, x: PyTree, kept: jax.Array
) -> tuple[PyTree, PyTree]:
    new, y = map_rows(f, kept, *select_rows(kept, (carry, x), filler))
    return jax.tree.map(shard_like, select_rows(kept, new, carry), carry), y


def _scan_every_step(
    f: Step, reverse: bool, devices: Devices, init: PyTree, xs: PyTree, mask: jax.Array
) -> tuple[PyTree, PyTree]:
    def swap(tree: PyTree) -> PyTree:
        return jax.tree.map(lambda x: jnp.swapaxes(x, 0, 1), tree)

    def scan(init: PyTree, xs: PyTree, filler: PyTree) -> tuple[PyTree, PyTree]:
        return lax.scan(
            lambda c, s: _step(f, filler, c, *s), init, swap((xs, mask)), reverse=reverse
        )

    carry, ys = devices.switch(
        mask.any(), [scan], init, xs, _filler(devices, init, xs, mask, reverse)
    )
    return select_rows(mask.any(1), carry, init), jax.tree.map(partial(keep_rows, mask), swap(ys))


def _scan_kept_steps(
    f: Step,
    reverse: bool,
    devices: Devices,
    widths: list[int],
    init: PyTree,
    xs: PyTree,
    mask: jax.Array,
) -> tuple[PyTree, PyTree]:
    """Moves each row's kept steps to the front, and the longest rows to the top.

    The rows still running are then always the first ones, and each step takes only a width that
    covers them.
    """
    batch, time = mask.shape
    lengths = mask.sum(1, dtype=jnp.int32)
    order = jnp.argsort(-lengths).astype(jnp.int32)
    rows = Placement.of(order, jnp.ones(batch, bool), jnp.ones((batch, 1), bool))
    rank = lax.cumsum(mask.astype(jnp.int32), 1, reverse=reverse) - 1
    running = jnp.arange(time, dtype=jnp.int32)[:, None] < take_rows(lengths, order)[None]
    slot_of = jnp.where(mask, rank * batch + rows.slot_of, 0)
    back = Placement.of(slot_of.ravel(), mask.ravel(), running.reshape(-1, 1))
    steps = Placement(
        back.slot_of.reshape(time, batch), running, slot_of.reshape(-1, 1), mask.reshape(-1, 1)
    )
    filler = _filler(devices, init, xs, mask, reverse)

    def narrow_step(width: int, *operands: Any) -> tuple[PyTree, PyTree]:
        out = _step(f, filler, *jax.tree.map(lambda x: x[:width], operands))
        spare = batch - width
        return jax.tree.map(
            lambda y: jnp.concatenate([y, jnp.zeros((spare, *y.shape[1:]), y.dtype)]), out
        )

    # Saved activations would be stored at every width for every step, so they are recomputed.
    @recomputed
    def turn(carry: PyTree, step: tuple[PyTree, jax.Array, jax.Array]) -> tuple[PyTree, PyTree]:
        x, kept, size = step
        new, y = devices.switch(size, [partial(narrow_step, w) for w in widths], carry, x, kept)
        return select_rows(kept, new, carry), y

    sizes = jnp.searchsorted(jnp.array([0, *widths[:-1]]), running.sum(1), method="compare_all")
    carry, ys = lax.scan(turn, dispatch(rows, init), (dispatch(steps, _flat(xs)), running, sizes))
    carry = jax.tree.map(lambda c: c[:, 0], combine(rows, carry))
    return carry, jax.tree.map(lambda y: y.reshape(batch, time, *y.shape[2:]), combine(steps, ys))


def _hold(reverse: bool, ys: PyTree, mask: jax.Array) -> PyTree:
    step = jnp.arange(mask.size, dtype=jnp.int32).reshape(mask.shape)
    none, latest = (jnp.iinfo(jnp.int32).max, lax.cummin) if reverse else (-1, lax.cummax)
    source = latest(jnp.where(mask, step, none), 1, reverse=reverse)
    return jax.tree.map(lambda y: embed_id(source, y, ignore_label=none), _flat(ys))
