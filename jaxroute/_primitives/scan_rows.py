"""A scan of every row over its kept steps."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from jaxroute._core.arrays import PyTree, is_static, keep_rows, select_rows
from jaxroute._core.costs import Kind, RowCosts
from jaxroute._core.derivatives import recomputed, stop_gradient_unless
from jaxroute._core.jaxprs import must_not_run_idle
from jaxroute._core.row_functions import RowFunction, map_rows
from jaxroute._core.steps import StepFunction
from jaxroute._mesh.devices import Devices
from jaxroute._mesh.sharding import on_any_device, shard_like
from jaxroute._primitives.forms import counts_as_large, named_form, tile_rows
from jaxroute._primitives.platforms import on_one_cpu
from jaxroute._primitives.regroup import Placement, combine, dispatch, filler_from
from jaxroute._primitives.rows import take_rows

# In multiply-adds: the least for a step of the whole batch to be worth narrowing, and of a part.
LEAST_BATCH_COST, LEAST_STEP_COST = 2_000_000, 250_000
# Skipping steps a chunk at a time is quicker than one at a time, but each chunk is copied.
MOST_CHUNK_STEPS, MOST_CHUNK_COST = 16, 80_000_000


class Steps(NamedTuple):
    """Each leaf starts with an axis of rows and one of time, in either order."""

    xs: list[jax.Array]
    kept: jax.Array
    restarts: jax.Array | None
    """The steps before which the carry goes back to its initial value."""


class _Scan(NamedTuple):
    f: StepFunction
    filler: PyTree
    """The carry and input of some row's first kept step, on which `f` really is evaluated."""
    unroll: int | bool

    def prepare(self, step: Steps) -> Steps:
        """The part of one step that needs no carry."""
        xs = select_rows(step.kept, step.xs, self.filler[1])
        return step._replace(xs=map_rows(self.f.prepare, step.kept, xs))

    def finish(self, init: PyTree, carry: PyTree, step: Steps) -> tuple[PyTree, PyTree]:
        """The rest. Its results mean nothing where the step isn't kept."""
        start = carry if step.restarts is None else select_rows(step.restarts, init, carry)
        start = select_rows(step.kept, start, self.filler[0])
        return map_rows(self.f.finish, step.kept, start, step.xs)


def scan_rows(
    f: RowFunction, devices: Devices, init: Any, steps: Steps, reverse: bool, unroll: int | bool
) -> tuple[list[jax.Array], list[jax.Array]]:
    """The leaves of the last carry and of the outputs, which are zero where a step isn't kept."""
    any_kept = steps.kept.any()
    closed_over = [stop_gradient_unless(on_any_device(any_kept, x), x) for x in f.closed_over]
    filler = devices.filler_from_any_device(any_kept, _first_kept(init, steps, reverse))
    scan = _Scan(StepFunction.of(f.trace.jaxpr, closed_over, len(init)), filler, unroll)
    cost, batch = _row_cost(f), steps.kept.shape[0]
    widths = _widths(cost, batch) if is_static(*steps.kept.shape) else []
    # Small steps gain from taking their inputs' products all at once. Large ones lose the cache.
    every_step = partial(_scan_every_step, scan, reverse, len(widths) < 2)
    if must_not_run_idle(f.trace.jaxpr):
        every_step = partial(_unless_idle, every_step, devices)
    if len(widths) < 2:
        return every_step(init, steps)
    chunk = tile_rows(min(-(-MOST_CHUNK_COST // (batch * cost)), MOST_CHUNK_STEPS))
    kept_steps = partial(_scan_kept_steps, scan, devices, reverse, widths, chunk)
    return on_one_cpu(kept_steps, every_step, init, steps)


def _row_cost(f: RowFunction) -> int:
    kinds = [Kind.SHARED] * len(f.closed_over)
    kinds += [Kind.ROWS] * (len(f.trace.jaxpr.invars) - len(kinds))
    return RowCosts.of(f.trace.jaxpr, kinds).multiply_adds


def _widths(cost: int, batch: int) -> list[int]:
    """The batch sizes that a step is compiled for."""
    if named_form.value == "portable" or not counts_as_large(batch * cost >= LEAST_BATCH_COST):
        return [batch]
    widths = {-(-batch * eighths // 8) for eighths in (1, 2, 4, 6, 8)}
    return sorted(w for w in widths if counts_as_large(w * cost >= LEAST_STEP_COST))


def _first_kept(init: PyTree, steps: Steps, reverse: bool) -> PyTree:
    row = jnp.argmax(steps.kept.any(1))
    carry, xs, kept = filler_from((init, steps.xs, steps.kept), row)
    step = kept.shape[0] - 1 - jnp.argmax(kept[::-1]) if reverse else jnp.argmax(kept)
    return carry, filler_from(xs, step)


def _swap(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jnp.swapaxes(x, 0, 1), tree)


def _scan_every_step(
    scan: _Scan, reverse: bool, prepares_all: bool, init: Any, steps: Steps
) -> Any:
    def take_step(carry: PyTree, step: Steps) -> tuple[PyTree, PyTree]:
        new, y = scan.finish(init, carry, step if prepares_all else scan.prepare(step))
        return jax.tree.map(shard_like, select_rows(step.kept, new, carry), carry), y

    by_time = jax.vmap(scan.prepare)(_swap(steps)) if prepares_all else _swap(steps)
    carry, ys = lax.scan(take_step, init, by_time, reverse=reverse, unroll=scan.unroll)
    return carry, [keep_rows(steps.kept, y) for y in _swap(ys)]


def _unless_idle(run: Any, devices: Devices, init: PyTree, steps: Steps) -> Any:
    carry, ys = devices.switch(steps.kept.any(), [run], init, steps)
    return select_rows(steps.kept.any(1), carry, init), ys


def _scan_kept_steps(
    scan: _Scan,
    devices: Devices,
    reverse: bool,
    widths: list[int],
    most_steps: int,
    init: Any,
    steps: Steps,
) -> Any:
    """Moves each row's kept steps to the front, and the longest rows to the top.

    The rows still running are then always the first ones, so each step takes only a width that
    covers them, and a chunk of steps without any is skipped whole.
    """
    (batch, time), mask = steps.kept.shape, steps.kept
    chunks = -(-time // most_steps)
    length = -(-time // chunks)
    lengths = mask.sum(1, dtype=jnp.int32)
    order = jnp.argsort(-lengths).astype(jnp.int32)
    rows = Placement.of(order, jnp.ones(batch, bool), jnp.ones((batch, 1), bool))
    rank = lax.cumsum(mask.astype(jnp.int32), 1, reverse=reverse) - 1
    turns = jnp.arange(chunks * length, dtype=jnp.int32).reshape(chunks, length, 1)
    running = turns < take_rows(lengths, order)[None, None]
    slot_of = jnp.where(mask, rank * batch + rows.slot_of, 0)
    back = Placement.of(slot_of.ravel(), mask.ravel(), running.reshape(-1, 1))
    slots = Placement(
        back.slot_of.reshape(running.shape), running, slot_of.reshape(-1, 1), mask.reshape(-1, 1)
    )
    init = dispatch(rows, init)

    # Saved activations would be stored at every width for every step, so only carries are.
    def run_narrow(width: int, carry: PyTree, step: Steps) -> Any:
        first, current, step = jax.tree.map(lambda x: x[:width], (init, carry, step))
        results = scan.finish(first, current, scan.prepare(step))
        return jax.tree.map(lambda x: _padded(x, batch), results)

    @recomputed
    def run_step(carry: PyTree, step: Steps) -> Any:
        size = (step.kept.sum(dtype=jnp.int32) > jnp.array([0, *widths[:-1]], jnp.int32)).sum()
        branches = [recomputed(partial(run_narrow, width)) for width in widths]
        new, ys = devices.switch(size, branches, carry, step)
        return select_rows(step.kept, new, carry), ys

    def save_and_run(carry: PyTree, step: Steps) -> Any:
        return run_step([checkpoint_name(x, "jaxroute_carry") for x in carry], step)

    @partial(recomputed, policy=jax.checkpoint_policies.save_only_these_names("jaxroute_carry"))
    def run_chunk(carry: PyTree, chunk: Steps) -> Any:
        every_step = partial(lax.scan, save_and_run, unroll=scan.unroll)
        new, ys = devices.switch(chunk.kept[0, 0], [every_step], carry, chunk)
        return select_rows(chunk.kept[0], new, carry), ys

    flat = jax.tree.map(lambda x: lax.collapse(x, 0, 2), (steps.xs, steps.restarts))
    xs, restarts = dispatch(slots, flat)
    carry, ys = lax.scan(run_chunk, init, Steps(xs, running, restarts))
    ys = [y.reshape(batch, time, *y.shape[2:]) for y in combine(slots, ys)]
    return [c[:, 0] for c in combine(rows, carry)], ys


def _padded(x: jax.Array, rows: int) -> jax.Array:
    return jnp.concatenate([x, jnp.zeros((rows - len(x), *x.shape[1:]), x.dtype)])
