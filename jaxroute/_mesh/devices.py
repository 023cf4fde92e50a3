"""Regrouping each device's own rows, with control flow that all devices agree on."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.core
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding

from jaxroute._core.arrays import PyTree, is_static, keep_rows
from jaxroute._core.jaxprs import Jaxpr, result_types
from jaxroute._mesh.free_axes import dividing, free_auto_axes, present_mesh
from jaxroute._mesh.sharding import (
    AxisNames,
    leading_axes,
    on_each_device,
    replicate,
    vary_together,
    varying_axes,
    zeros_like,
)
from jaxroute._primitives.opaque import greatest_of_lanes, unchecked


class Devices(NamedTuple):
    """How the rows of a batch are spread over devices. On one device both fields are empty.

    Only moves of rows run in a `shard_map`. A user's function stays outside, where it can use
    whatever it closes over.
    """

    axes: AxisNames
    """Inside the caller's `shard_map`, the axes along which devices hold different rows."""
    leading: NamedSharding | None
    """How other axes of the mesh split the batch."""

    @classmethod
    def holding(cls, rows: PyTree, jaxprs: Sequence[Jaxpr] = ()) -> "Devices":
        """The devices of `rows`, on which these functions are to run."""
        mesh, (split,) = present_mesh(rows), leading_axes(rows, 1)
        batch = jax.tree.leaves(rows)[0].shape[0]
        if not split and is_static(batch):
            split = dividing(mesh, free_auto_axes(mesh, jaxprs), batch)
        return cls(
            tuple(sorted(varying_axes(rows))), NamedSharding(mesh, jax.P(split)) if split else None
        )

    @property
    def split_axes(self) -> AxisNames:
        """The axes of `leading`."""
        return tuple(jax.tree.leaves(self.leading.spec.partitions)) if self.leading else ()

    def place(self, rows: PyTree) -> PyTree:
        """Splits all leaves alike, and gathers their other axes."""
        rows = vary_together(rows)
        if self.leading and self.split_axes[0] in self.leading.mesh.explicit_axes:
            return jax.sharding.reshard(rows, self.leading)
        rows = replicate(rows)
        return self.on_each_device(lambda rows: rows, rows)

    def on_each_device(self, fn: Callable[..., PyTree], *args: PyTree) -> PyTree:
        """Runs `fn` on each device's part of the rows, which lie along the first axis."""
        if self.leading is None:
            return fn(*args)
        mesh, spec = self.leading.mesh, jax.P(self.split_axes)
        return unchecked(on_each_device(mesh, self.split_axes, fn, (spec,) * len(args), spec))(
            *args
        )

    def switch(
        self, index: jax.Array, branches: Sequence[Callable[..., Any]], *operands: Any
    ) -> Any:
        """Runs the last branch that any device, or lane of vmap, asks for. 0 asks for zeros.

        The gradient of a shared parameter is summed inside the branch, so devices that took
        different ones would wait for each other forever.
        """
        index = greatest_of_lanes(jnp.asarray(index, jnp.int32))

        def zeros(*operands: Any) -> Any:
            return jax.tree.map(zeros_like, result_types(branches[0], *operands))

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
