"""Running an op on each device's own rows, with control flow that all devices agree on."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.core
import jax.numpy as jnp
from jax import lax

from jaxroute._core.arrays import PyTree, keep_rows
from jaxroute._core.sharding import (
    AxisNames,
    axes_of,
    replicate,
    sharding_for,
    vary_together,
    varying_axes,
    zeros_like,
)


class Devices(NamedTuple):
    """The named axes along which devices hold different rows. On one device there are none."""

    axes: AxisNames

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

    def run_and_select(self, needed: jax.Array, fn: Callable[..., Any], *operands: Any) -> Any:
        """`switch` with one branch, for work so small that branching costs more than doing it.

        vmap turns a switch into selects, and keeps the gradient of a branch not taken from all that
        the branch reads, closed-over parameters included.
        """
        if self.axes or not isinstance(needed, jax.core.Tracer):
            return self.switch(needed, [fn], *operands)
        out = jax.vmap(lambda needed: self.switch(needed, [fn], *operands))(needed[None])
        return jax.tree.map(lambda y: y[0], out)

    def borrow_unless(self, is_real: jax.Array, filler: PyTree) -> PyTree:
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


def per_device(fn: Callable[..., PyTree], rows: PyTree, rank: int, shared: PyTree = None) -> PyTree:
    """Calls `fn(devices, rows, shared)` on each device's part of `rows`' first `rank` axes.

    Whatever else Explicit axes split is gathered, so `fn` sees whole rows and whole parameters.
    """

    def on_device(rows: PyTree, shared: PyTree) -> PyTree:
        rows, shared = vary_together((rows, shared))
        return fn(Devices(tuple(sorted(varying_axes(rows)))), rows, shared)

    leading = max(
        (axes_of(x)[:rank] for x in jax.tree.leaves(rows)), key=lambda axes: sum(map(len, axes))
    )
    sharding = sharding_for(leading, rows)
    if sharding is None or not any(leading):
        return on_device(*replicate((rows, shared)))
    return jax.shard_map(
        on_device,
        mesh=sharding.mesh,
        in_specs=(sharding.spec, jax.P()),
        out_specs=sharding.spec,
        axis_names={name for axis in leading for name in axis},
    )(jax.sharding.reshard(rows, sharding), replicate(shared))
