"""Sends items to the devices that own their keys, and replies back, in rounds of a fixed size.

Each round is one `all_to_all` each way. Rounds repeat until no device has items left, which all
agree on, so nothing is dropped and no device waits for a collective that another has skipped.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxroute._core.arrays import PyTree, select_rows
from jaxroute._core.ids import NOWHERE
from jaxroute._core.jaxprs import pruned, result_types
from jaxroute._mesh.sharding import AxisNames, device_count, vary_along, varying_axes, zeros_like
from jaxroute._primitives.group import inverse_order, sorted_by
from jaxroute._primitives.regroup import Placement, combine, dispatch
from jaxroute._primitives.rows import take_rows

# A round has room for this many times an even share, and for this many deviations of a random one.
HEADROOM, DEVIATIONS = 1.25, 4.5


class Owners(NamedTuple):
    """Keys are dealt out in blocks of `share`, to the devices along `axes`."""

    mesh: Any
    axes: AxisNames
    share: int
    senders: AxisNames
    """Those of `axes` along which devices hold different items. Along the rest, each holds a copy
    of the same items, and serves the ones that it owns."""

    @classmethod
    def of(cls, mesh: Any, axes: AxisNames, keys: int, item_axes: AxisNames) -> "Owners":
        """For items that are split along `item_axes`."""
        share = -(-keys // device_count(mesh, axes))
        return cls(mesh, axes, share, tuple(name for name in axes if name in item_axes))

    @property
    def copies(self) -> AxisNames:
        """The other axes."""
        return tuple(name for name in self.axes if name not in self.senders)

    def count(self, axes: AxisNames) -> int:
        """The number of devices along these axes."""
        return device_count(self.mesh, axes)

    def capacity(self, items: int) -> int:
        """How many of a device's items can go to each other one in a round."""
        mean = items / self.count(self.axes)
        return min(math.ceil(max(HEADROOM * mean, mean + DEVIATIONS * math.sqrt(mean))), items)

    def first_key(self) -> jax.Array:
        """Of this device's block."""
        return lax.axis_index(self.axes).astype(jnp.int32) * self.share

    def own(self, keys: jax.Array) -> jax.Array:
        """Keys counted from the start of this device's block, and NOWHERE for those outside it."""
        local = keys - self.first_key()
        return jnp.where((keys >= 0) & (local >= 0) & (local < self.share), local, NOWHERE)

    def destination(self, keys: jax.Array) -> jax.Array:
        """Each key's owner along `senders`, or their number if this device isn't to send it."""
        block, device = keys // self.share, 0
        is_sent = (keys >= 0) & (block < self.count(self.axes))
        for k, name in enumerate(self.axes):
            coordinate = block // self.count(self.axes[k + 1 :]) % self.mesh.shape[name]
            if name in self.senders:
                device = device * self.mesh.shape[name] + coordinate
            else:
                is_sent &= coordinate == lax.axis_index(name)
        return jnp.where(is_sent, device, self.count(self.senders))


class Plan(NamedTuple):
    """One device's `[rows, k]` items, in the order of their destinations."""

    keys: jax.Array
    destination: jax.Array
    order: jax.Array
    position: jax.Array
    bounds: jax.Array

    @classmethod
    def of(cls, owners: Owners, keys: jax.Array) -> "Plan":
        """An item whose key is out of range isn't sent."""
        destination = owners.destination(keys)
        order, bounds = sorted_by(destination.ravel(), owners.count(owners.senders))
        return cls(keys, destination, order, inverse_order(order).reshape(keys.shape), bounds)

    def window(self, starts: jax.Array, ends: jax.Array, capacity: int) -> Placement:
        """A round of `[devices, capacity]` slots, for the items from `starts` to `ends`."""
        positions = starts[:, None] + jnp.arange(capacity, dtype=jnp.int32)[None]
        device = jnp.minimum(self.destination, len(starts) - 1)
        rank = self.position - take_rows(starts, device)
        placed = (rank >= 0) & (rank < capacity) & (self.position < take_rows(ends, device))
        return Placement(
            take_rows(self.order, jnp.minimum(positions, self.order.size - 1)),
            positions < ends[:, None],
            jnp.where(placed, device * capacity + rank, 0),
            placed,
        )

    def send(self, owners: Owners, window: Placement, rows: PyTree) -> tuple[jax.Array, PyTree]:
        """The flat keys that arrive, counted within this device's block, and their rows."""
        keys = jnp.where(window.real, take_rows(self.keys.ravel(), window.item_of), NOWHERE)
        arrived = _swap(owners.senders, (keys, dispatch(window, rows)))
        keys, rows = jax.tree.map(lambda x: lax.collapse(x, 0, 2), arrived)
        return owners.own(keys), rows


def send_back(owners: Owners, window: Placement, replies: PyTree) -> PyTree:
    """One reply for each key that arrived, to `[rows, k, ...]`. Zeros for other rounds' items."""
    replies = jax.tree.map(lambda x: x.reshape(*window.real.shape, *x.shape[1:]), replies)
    return combine(window, _swap(owners.senders, replies))


def _swap(axes: AxisNames, tree: PyTree) -> PyTree:
    return from_numbers(lax.all_to_all(as_numbers(tree), axes, 0, 0, tiled=True), tree)


def _is_key(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def as_numbers(tree: PyTree) -> PyTree:
    """Keys and booleans in a form that can be sent, and added to zeros."""

    def convert(x: jax.Array) -> jax.Array:
        return (
            jax.random.key_data(x) if _is_key(x) else x.astype(jnp.uint8) if x.dtype == bool else x
        )

    return jax.tree.map(convert, tree)


def from_numbers(tree: PyTree, like: PyTree) -> PyTree:
    """Undoes `as_numbers(like)`."""

    def convert(x: jax.Array, like: Any) -> jax.Array:
        return (
            jax.random.wrap_key_data(x, dtype=like.dtype) if _is_key(like) else x.astype(like.dtype)
        )

    return jax.tree.map(convert, tree, like)


def exchange(
    owners: Owners,
    keys: jax.Array,
    rows: PyTree,
    serve: Callable[[PyTree, jax.Array, PyTree], tuple[PyTree, PyTree]],
    state: PyTree = None,
    *,
    together: bool = False,
) -> tuple[PyTree, PyTree]:
    """Inside `shard_map`, runs `state, replies = serve(state, own_keys, rows)` on the keys' owners.

    Returns the last state, and a reply for each of the flat keys. With `together`, all senders'
    items of one key arrive in the same round; each one's keys must be distinct and ascending.
    """
    if not owners.senders:
        return pruned(serve)(state, owners.own(keys), rows)
    plan, capacity = Plan.of(owners, keys[:, None]), owners.capacity(keys.size)
    axes = varying_axes((plan, rows, state))

    def run_round(starts: jax.Array, state: PyTree) -> tuple[jax.Array, PyTree, Any, PyTree]:
        ends = jnp.minimum(starts + capacity, plan.bounds[1:])
        ends = _cut_between_keys(owners, plan, starts, ends, capacity) if together else ends
        window = plan.window(starts, ends, capacity)
        state, replies = pruned(serve)(state, *plan.send(owners, window, rows))
        replies = jax.tree.map(lambda x: x[:, 0], send_back(owners, window, replies))
        return ends, state, window.placed[:, 0], replies

    def take_turn(carry: Any) -> Any:
        _, starts, state, earlier = carry
        ends, state, placed, replies = run_round(starts, state)
        is_unfinished = lax.pmax((ends < plan.bounds[1:]).any().astype(jnp.int32), tuple(axes))
        return is_unfinished, ends, state, select_rows(placed, replies, earlier)

    starts, state = vary_along(axes, plan.bounds[:-1]), vary_along(frozenset(owners.axes), state)
    blank = jax.tree.map(zeros_like, result_types(run_round, starts, state)[-1])
    carry = jnp.int32(1), starts, state, blank
    return lax.while_loop(lambda carry: carry[0] > 0, take_turn, carry)[2:]


def _cut_between_keys(
    owners: Owners, plan: Plan, starts: jax.Array, ends: jax.Array, capacity: int
) -> jax.Array:
    """Holds back every key from the least one on that any sender has no room for."""
    keys, largest = take_rows(plan.keys.ravel(), plan.order), jnp.iinfo(jnp.int32).max
    limit = lax.pmin(
        jnp.where(ends < plan.bounds[1:], take_rows(keys, ends), largest), owners.senders
    )
    window = plan.window(starts, ends, capacity)
    fits = window.real & (take_rows(plan.keys.ravel(), window.item_of) < limit[:, None])
    return starts + fits.sum(1, dtype=jnp.int32)
