"""Regrouping each device's own rows, with control flow that all devices agree on."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.core
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jax.sharding import NamedSharding

from jaxroute._core.arrays import PyTree, keep_rows
from jaxroute._mesh.sharding import (
    AxisNames,
    axes_of,
    replicate,
    sharding_for,
    vary_together,
    varying_axes,
    zeros_like,
)


@custom_vmap
def _greatest_of_lanes(index: jax.Array) -> jax.Array:
    """With an index for each lane, vmap would run every branch."""
    return index


_greatest_of_lanes.def_vmap(lambda _, __, index: (_greatest_of_lanes(index.max(initial=0)), False))


class Devices(NamedTuple):
    """How rows are spread over devices. On one device, and on Auto axes, both fields are empty.

    On Explicit axes only the regrouping of rows runs in a `shard_map`. A user's function stays
    outside, where it can use whatever it closes over.
    """

    axes: AxisNames
    """Inside the caller's `shard_map`, the axes along which devices hold different rows."""
    leading: NamedSharding | None
    """How Explicit axes split the leading axes that count rows."""

    @classmethod
    def holding(cls, rows: PyTree, rank: int) -> "Devices":
        """The devices of `rows`, whose first `rank` axes count rows."""
        splits = (axes_of(x)[:rank] for x in jax.tree.leaves(rows))
        leading = max(splits, key=lambda axes: sum(map(len, axes)))
        sharding = sharding_for(leading, rows) if any(leading) else None
        return cls(tuple(sorted(varying_axes(rows))), sharding)

    @property
    def split_axes(self) -> AxisNames:
        """The Explicit axes of `leading`."""
        return tuple(jax.tree.leaves(self.leading.spec.partitions)) if self.leading else ()

    @property
    def is_one(self) -> bool:
        """Whether, as far as types tell, one device holds all rows."""
        return not self.axes and self.leading is None

    def place(self, rows: PyTree) -> PyTree:
        """Splits all leaves alike, and gathers their other axes."""
        rows = vary_together(rows)
        return jax.sharding.reshard(rows, self.leading) if self.leading else replicate(rows)

    def on_each_device(self, fn: Callable[..., PyTree], *args: PyTree) -> PyTree:
        """Runs `fn` on each device's part of the rows, which lie along the first axis."""
        return self._map(fn, *[jax.P(self.split_axes)] * 2, *args) if self.leading else fn(*args)

    def for_each(
        self, before: Callable[..., Any], fn: Callable[..., Any], after: Callable[..., Any], x: Any
    ) -> PyTree:
        """`after(fn(before(x)))` for each device's part of `x`. `fn` is vmapped over devices."""
        if self.leading is None:
            return after(fn(before(x)))
        specs = self.leading.spec, jax.P(self.split_axes)
        parts = self._map(lambda x: jax.tree.map(lambda a: a[None], before(x)), *specs, x)
        results = jax.vmap(fn)(parts)
        return self._map(lambda y: after(jax.tree.map(lambda a: a[0], y)), *specs[::-1], results)

    def _map(self, fn: Callable[..., PyTree], takes: Any, gives: Any, *args: PyTree) -> PyTree:
        assert self.leading is not None
        mesh, names = self.leading.mesh, set(self.split_axes)
        args = jax.sharding.reshard(args, NamedSharding(mesh, takes))
        return jax.shard_map(fn, mesh=mesh, in_specs=takes, out_specs=gives, axis_names=names)(
            *args
        )

    def switch(
        self, index: jax.Array, branches: Sequence[Callable[..., Any]], *operands: Any
    ) -> Any:
        """Runs the last branch that any device, or lane of vmap, asks for. 0 asks for zeros.

        The gradient of a shared parameter is summed inside the branch, so devices that took
        different ones would wait for each other forever.
        """
        index = _greatest_of_lanes(jnp.asarray(index, jnp.int32))

        def zeros(*operands: Any) -> Any:
            return jax.tree.map(zeros_like, jax.eval_shape(branches[0], *operands))

        index = lax.pmax(index, self.axes) if self.axes else index
        return lax.switch(index, [zeros, *branches], *operands)

    def filler_from_any_device(self, is_real: jax.Array, filler: PyTree) -> PyTree:
        """Returns `filler`, taken from another device if this one's is not real."""
        if not self.axes:
            return filler

        rank = lax.axis_index(self.axes)
        is_donor = rank == lax.pmin(jnp.where(is_real, rank, jnp.iinfo(rank.dtype).max), self.axes)

        def from_donor(x: jax.Array) -> jax.Array:
            if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
                return x
            summand = lax.stop_gradient(x).astype(jnp.int32 if x.dtype == bool else x.dtype)
            donated = lax.psum(keep_rows(is_donor, summand), self.axes).astype(x.dtype)
            return jnp.where(is_real, x, donated)

        return jax.tree.map(from_donor, filler)
