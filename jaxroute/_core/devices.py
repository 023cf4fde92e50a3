"""Running an op on each device's own rows, with control flow that all devices agree on."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.core
import jax.numpy as jnp
from jax import lax

from jaxroute._core.arrays import PyTree
from jaxroute._core.sharding import (
    axes_of,
    shard_as,
    shard_count,
    sharding_for,
    vary_together,
    varying_axes,
    zeros_like,
)


class Devices(NamedTuple):
    """The named axes along which devices hold different rows. On one device there are none."""

    axes: tuple[Hashable, ...]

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

    def borrow_unless(self, is_real: jax.Array, filler: PyTree) -> PyTree:
        """Returns `filler`, taken from another device if this one's is not real."""
        if not self.axes:
            return filler

        def from_any_device(x: jax.Array) -> jax.Array:
            donor = jnp.argmax(lax.all_gather(is_real, self.axes))
            return jnp.where(is_real, x, lax.all_gather(lax.stop_gradient(x), self.axes)[donor])

        return jax.tree.map(from_any_device, filler)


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


def per_device(fn: Callable[[Devices, Any], Any], rows: PyTree, rank: int) -> PyTree:
    """Calls `fn(devices, rows)` on each device's part of the first `rank` axes of `rows`.

    Explicit axes are peeled off with vmap, because `shard_map` refuses closed-over parameters.
    """

    def peel(rows: PyTree, axis: int, names: tuple[Hashable, ...]) -> PyTree:
        if axis == rank:
            return fn(Devices((*sorted(varying_axes(rows)), *names)), rows)
        leader = max(jax.tree.leaves(rows), key=lambda x: shard_count(x, axis))
        count, mesh_axes, size = (
            shard_count(leader, axis),
            axes_of(leader)[axis],
            leader.shape[axis],
        )
        if not mesh_axes or size == 0:
            return peel(rows, axis + 1, names)

        def reshaped(x: jax.Array, old: int, sizes: tuple[int, ...]) -> jax.Array:
            others = [tuple(n for n in each if n not in mesh_axes) for each in axes_of(x)]
            before, after = others[:axis], others[axis + old :]
            x = shard_as(x, (*before, mesh_axes, *[()] * (old - 1), *after), leader)
            axes = (*before, mesh_axes, *[()] * (len(sizes) - 1), *after)
            shape = (*x.shape[:axis], *sizes, *x.shape[axis + old :])
            return jnp.reshape(x, shape, out_sharding=sharding_for(axes, x))

        name = f"jaxroute_rows_{axis}"
        mapped = jax.vmap(lambda rows: peel(rows, axis + 1, (*names, name)), axis, axis, name)
        out = mapped(jax.tree.map(lambda x: reshaped(x, 1, (count, size // count)), rows))
        return jax.tree.map(lambda y: reshaped(y, 2, (size,)), out)

    return peel(vary_together(rows), 0, ())
