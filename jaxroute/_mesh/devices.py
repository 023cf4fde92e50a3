"""Regrouping each device's own rows, with control flow that all devices agree on."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.core
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding

from jaxroute._core.arrays import PyTree, keep_rows, select_rows
from jaxroute._mesh.sharding import (
    AxisNames,
    axes_of,
    replicate,
    sharding_for,
    vary_together,
    varying_axes,
    zeros_like,
)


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
    def size(self) -> int:
        """Into how many parts `on_each_device` cuts the rows."""
        return (
            math.prod(self.leading.mesh.shape[name] for name in self.split_axes)
            if self.leading
            else 1
        )

    def place(self, rows: PyTree) -> PyTree:
        """Splits all leaves alike, and gathers their other axes."""
        rows = vary_together(rows)
        return jax.sharding.reshard(rows, self.leading) if self.leading else replicate(rows)

    def on_each_device(
        self,
        fn: Callable[..., PyTree],
        *args: PyTree,
        takes_flat_rows: bool = True,
        returns_flat_rows: bool = True,
    ) -> PyTree:
        """Runs `fn` on each device's part of the rows, which lie along one axis if "flat"."""
        if self.leading is None:
            return fn(*args)
        mesh, specs = self.leading.mesh, {True: jax.P(self.split_axes), False: self.leading.spec}
        args = jax.sharding.reshard(args, NamedSharding(mesh, specs[takes_flat_rows]))
        return jax.shard_map(
            fn,
            mesh=mesh,
            in_specs=specs[takes_flat_rows],
            out_specs=specs[returns_flat_rows],
            axis_names=set(self.split_axes),
        )(*args)

    def switch(
        self, index: jax.Array, branches: Sequence[Callable[..., Any]], *operands: Any
    ) -> Any:
        """Runs the last branch that any device asks for, where index 0 asks for zeros.

        The gradient of a shared parameter is summed inside the branch, so devices that took
        different ones would wait for each other forever.
        """
        index = jnp.asarray(index, jnp.int32)
        return switch_or_zeros(
            lax.pmax(index, self.axes) if self.axes else index, branches, *operands
        )

    def switch_by_select(self, needed: jax.Array, fn: Callable[..., Any], *operands: Any) -> Any:
        """`switch` with one branch, for work so small that branching costs more than doing it.

        vmap turns a switch into selects, and keeps the gradient of a branch not taken from all that
        the branch reads, closed-over parameters included.
        """
        if self.axes or self.leading or not isinstance(needed, jax.core.Tracer):
            return self.switch(needed, [fn], *operands)
        out = jax.vmap(lambda needed: self.switch(needed, [fn], *operands))(needed[None])
        return jax.tree.map(lambda y: y[0], out)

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

    def with_closure_frozen_unless(
        self, is_real: jax.Array, fn: Callable[..., PyTree], *batches: PyTree
    ) -> Callable[..., PyTree]:
        """`fn` of one row. A device that runs only borrowed filler trains nothing of its own."""
        if not self.axes:
            return fn
        row = jax.tree.map(lambda x: x[0], batches)
        converted, closed_over = jax.closure_convert(lambda *row: fn(*row), *row)
        guarded = [
            stop_gradient_unless(is_real, x) if varying_axes(x) >= set(self.axes) else x
            for x in closed_over
        ]
        return lambda *row: converted(*row, *guarded)


def stop_gradient_unless(is_real: jax.Array, tree: PyTree) -> PyTree:
    """The same values, through which no gradient flows unless `is_real`."""
    return select_rows(is_real, tree, lax.stop_gradient(tree))


def switch_or_zeros(
    index: jax.Array, branches: Sequence[Callable[..., Any]], *operands: Any
) -> Any:
    """`branches[index - 1](*operands)`, or for index 0 zeros of the same type."""

    def zeros(*operands: Any) -> Any:
        return jax.tree.map(zeros_like, jax.eval_shape(branches[0], *operands))

    if isinstance(index, jax.core.Tracer):
        return lax.switch(index, [zeros, *branches], *operands)
    # An eager `lax.switch` would compile on every call.
    return [zeros, *branches][int(index)](*operands)
