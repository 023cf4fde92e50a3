"""Routing on a mesh: each device groups its own rows, and rows travel to experts that are split.

Only the moves run in a `shard_map`. A user's function stays outside, vmapped over the devices,
where it can use whatever it closes over.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxroute._core.arrays import PyTree, is_static
from jaxroute._core.ids import NOWHERE
from jaxroute._core.jaxprs import Jaxpr, walk, with_constants_as_inputs
from jaxroute._mesh.exchange import Owners, Plan, as_numbers, from_numbers, send_back
from jaxroute._mesh.free_axes import dividing, free_auto_axes, free_explicit_axes, present_mesh
from jaxroute._mesh.sharding import (
    AxisNames,
    axes_of,
    device_count,
    flat_axes,
    in_parts,
    leading_axes,
    on_each_device,
    replicate,
    spec_of,
    vary_along,
    vary_together,
)
from jaxroute._primitives.forms import counts_as_large
from jaxroute._primitives.opaque import unchecked
from jaxroute._primitives.turns import sum_over_turns

Run = Callable[[list[jax.Array], jax.Array, list[jax.Array]], list[jax.Array]]
"""`run(experts, group, rows)` for `[rows, k]` groups, which are NOWHERE where there is none."""


# On fewer rows for each device, the time goes into reading parameters, which may be split already.
LEAST_DIVIDED_ROWS = 32


class Spread(NamedTuple):
    """Which mesh axes split the leading axes of the rows, and which the experts."""

    mesh: Any
    leading: tuple[AxisNames, ...]
    expert_axes: AxisNames
    is_quiet: bool = True
    """Whether the functions have no effects, as prints, checks and reads of a Ref are."""

    @classmethod
    def of(
        cls, group: jax.Array, rows: Any, experts: Sequence[jax.Array], jaxprs: Sequence[Jaxpr]
    ) -> "Spread | None":
        """None if there is nothing to divide the work over."""
        mesh = present_mesh((group, rows, experts))
        # Later rounds of an exchange are hidden from checks and prints.
        is_quiet = not any(jaxpr.effects for jaxpr in jaxprs)
        may_travel = is_quiet and is_static(group.size) and not mesh.manual_axes
        experts = experts if may_travel else []
        leading = leading_axes([group, *rows], group.ndim - 1)
        (expert_axes,) = leading_axes(experts, 1)
        expert_axes = expert_axes if set(expert_axes) <= set(free_explicit_axes(mesh)) else ()
        if any(leading) or expert_axes:
            return cls(mesh, leading, expert_axes, is_quiet)
        if not may_travel or not (free := free_auto_axes(mesh, jaxprs)):
            return None
        expert_axes = _axes_for_experts(mesh, free, group, rows, experts)
        devices = device_count(mesh, free)
        is_worthwhile = expert_axes or counts_as_large(group.size >= LEAST_DIVIDED_ROWS * devices)
        return cls(mesh, (free,), expert_axes) if is_worthwhile else None

    @property
    def is_auto(self) -> bool:
        """Whether types don't say how anything is split, so that these axes were chosen."""
        return set(flat_axes(self.leading) + self.expert_axes) <= set(self.mesh.auto_axes)

    @property
    def replicas(self) -> AxisNames:
        """The axes along which devices have other rows and the same experts."""
        return tuple(name for name in flat_axes(self.leading) if name not in self.expert_axes)

    @property
    def _lanes(self) -> Any:
        return spec_of([self.replicas, self.expert_axes])

    def _map(self, fn: Callable[..., Any], takes: Any, gives: Any, *args: Any) -> Any:
        names = self.replicas + self.expert_axes
        return unchecked(on_each_device(self.mesh, names, fn, (takes,) * len(args), gives))(*args)

    def _in_lanes(self, tree: PyTree) -> PyTree:
        """A device's own arrays, as its part of ones with a first axis for each of `_lanes`."""
        tree = vary_along(frozenset(self.replicas + self.expert_axes), tree)
        return jax.tree.map(lambda x: x[None, None], tree)

    def _on_each(self, fn: Callable[..., PyTree], *args: PyTree) -> PyTree:
        return self._map(lambda *xs: self._in_lanes(fn(*_own(xs))), self._lanes, self._lanes, *args)

    def run(self, run: Run, experts: list[jax.Array], group: jax.Array, rows: Any) -> Any:
        """`run` on every device, for `[..., k]` groups. The results are `[..., k, *result]`."""
        if not self.is_auto:
            return self._run(run, experts, group, rows)
        count, rank = math.prod(group.shape[:-1]), group.ndim - 1
        spare = -count % device_count(self.mesh, self.leading[0])

        def flat(x: jax.Array, fill: int = 0) -> jax.Array:
            filler = jnp.full_like(x, fill, shape=(spare, *x.shape[rank:]))
            return jnp.concatenate([x.reshape(count, *x.shape[rank:]), filler])

        results = self._run(run, experts, flat(group, NOWHERE), list(map(flat, rows)))
        return [y[:count].reshape(*group.shape, *y.shape[2:]) for y in results]

    def _run(self, run: Run, experts: list[jax.Array], group: jax.Array, rows: Any) -> Any:
        rank, spec = len(self.leading), spec_of(self.leading)
        shape = [
            n // device_count(self.mesh, own)
            for n, own in zip(group.shape, self.leading, strict=False)
        ]
        count = len(experts[0]) if self.expert_axes else 1
        owners = Owners.of(self.mesh, self.expert_axes, count, flat_axes(self.leading))

        def enter(tree: PyTree) -> PyTree:
            flat = jax.tree.map(lambda x: x.reshape(math.prod(shape), *x.shape[rank:]), tree)
            return self._in_lanes(flat)

        def leave(results: list[jax.Array]) -> list[jax.Array]:
            totals = from_numbers(lax.psum(as_numbers(_own(results)), owners.copies), results)
            return [y.reshape(*shape, *y.shape[1:]) for y in totals]

        inputs = vary_together((group, rows))
        if not self.is_auto:
            inputs = jax.sharding.reshard(inputs, jax.NamedSharding(self.mesh, spec))
        else:
            inputs = replicate(inputs)
        group, rows = self._map(enter, spec, self._lanes, inputs)
        run = partial(self._on_lanes, run, experts)
        if owners.senders:
            results = self._in_rounds(owners, run, group, rows)
        else:
            results = run(self._on_each(owners.own, group) if owners.axes else group, rows)
        return self._map(leave, self._lanes, spec, results)

    def _with_lane(self, x: jax.Array) -> jax.Array:
        """`[devices, own experts, ...]`. Splits along axes that hold other rows are gathered."""
        devices = device_count(self.mesh, self.expert_axes)
        if self.is_auto:
            return x.reshape(devices, len(x) // devices, *x.shape[1:])
        taken = self.replicas + self.expert_axes
        others = (tuple(name for name in names if name not in taken) for names in axes_of(x)[1:])
        sharding = jax.NamedSharding(self.mesh, spec_of([self.expert_axes, *others]))
        return in_parts(jax.sharding.reshard(x, sharding), 0)

    def _on_lanes(self, run: Run, experts: list[jax.Array], *inputs: Any) -> list[jax.Array]:
        experts = list(map(self._with_lane, experts))
        for axes, own in [(self.expert_axes, 0), (self.replicas, None)]:
            if axes:
                run = jax.vmap(run, (own, 0, 0), spmd_axis_name=axes if self.is_auto else None)
            else:
                run = partial(_on_one_lane, run, own)
        # checkify also fails on vmapped scatters.
        return (unchecked(run) if self.is_quiet else run)(experts, *inputs)

    def _in_rounds(self, owners: Owners, run: Any, group: jax.Array, rows: Any) -> list[jax.Array]:
        items = math.prod(group.shape[2:])
        plan, capacity = self._on_each(partial(Plan.of, owners), group), owners.capacity(items)

        def send(number: jax.Array, plan: Plan, rows: Any) -> Any:
            window = plan.window(plan.bounds[:-1] + number * capacity, plan.bounds[1:], capacity)
            keys, rows = plan.send(owners, window, rows)
            return window, keys[:, None], rows

        def run_round(number: jax.Array) -> list[jax.Array]:
            numbers = jnp.full_like(plan.bounds[..., 0], number)
            window, keys, arrived = self._on_each(send, numbers, plan, rows)
            replies = [y[:, :, :, 0] for y in run(keys, arrived)]
            return self._on_each(partial(send_back, owners), window, replies)

        closed, types = jax.make_jaxpr(run_round, return_shape=True)(jnp.int32(0))
        results = walk(closed, [jnp.int32(0)])
        if capacity == items:
            return results
        # The first round stores its activations as usual. At an even load it is the only one.
        later = jax.make_jaxpr(lambda number: as_numbers(walk(closed, [number])))(jnp.int32(0))
        count = (jnp.diff(plan.bounds).max() - 1) // capacity
        turns = jnp.arange(1, -(-items // capacity), dtype=jnp.int32)
        rest = sum_over_turns(
            with_constants_as_inputs(later), later.consts, turns, jnp.maximum(count, 0)
        )
        return from_numbers(list(map(jnp.add, as_numbers(results), rest)), types)


def _own(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x.squeeze((0, 1)), tree)


def _on_one_lane(run: Run, own: int | None, experts: Any, *inputs: Any) -> list[jax.Array]:
    experts = experts if own is None else [x.squeeze(0) for x in experts]
    return [y[None] for y in run(experts, *jax.tree.map(lambda x: x.squeeze(0), inputs))]


def _axes_for_experts(
    mesh: Any, free: AxisNames, group: jax.Array, rows: Any, experts: Sequence[jax.Array]
) -> AxisNames:
    """On Auto axes, experts are dealt out if that moves less than gathering them would."""
    devices = device_count(mesh, free)
    # Rows go there and back, and so do their gradients. Parameters and theirs go one way each.
    travelling = 4 * group.shape[-1] * sum(x.size for x in rows) / devices
    if travelling >= 2 * sum(x.size for x in experts):
        return ()
    # By custom, the axes for parameters come after those for the batch.
    return dividing(mesh, reversed(free), len(experts[0]))[::-1]
