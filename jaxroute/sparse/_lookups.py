"""A table's gradient as the lookups that made it, before equal ids are summed."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxroute._core.arrays import accumulator_dtype
from jaxroute._core.ids import NOWHERE
from jaxroute._mesh.lookups import join_on_each_device, split_like, with_own_values
from jaxroute._mesh.sharding import axes_of, vary_together
from jaxroute._primitives.group import transpose_runs
from jaxroute._primitives.rows import take_rows
from jaxroute._primitives.runs import Members
from jaxroute._primitives.update_rows import RowSums


class Lookups(NamedTuple):
    """Zeros, plus `weights[n] * values[source[n]]` at `ids[n]`. A bag's ids share one value.

    Explicit axes split them only if they have neither `source` nor `weights`.
    """

    ids: jax.Array
    """int32, and NOWHERE where the lookup doesn't count, whatever its value."""
    values: jax.Array
    source: jax.Array | None = None
    """None if each lookup has its own value."""
    weights: jax.Array | None = None

    @property
    def members(self) -> Members:
        """All but the values."""
        return Members(self.ids, self.source, self.weights)

    @property
    def sources(self) -> jax.Array:
        """`source`, filled in."""
        return (
            jnp.arange(self.ids.shape[0], dtype=jnp.int32) if self.source is None else self.source
        )

    def widened(self, *dtypes: Any) -> "Lookups":
        """With values in a dtype that is fit for arithmetic with these."""
        wide = accumulator_dtype(self.values.dtype, *dtypes)
        return self._replace(values=self.values.astype(wide))

    def expanded(self) -> "Lookups":
        """With a value for each lookup, and no weights."""
        wide = self.widened().values
        return Lookups(self.ids, with_own_values(self.members, wide)[1].astype(wide.dtype))

    def without_zeros(self) -> "Lookups":
        """With NOWHERE for the lookups that add nothing."""
        counts = (self.values != 0).any(tuple(range(1, self.values.ndim)))
        if self.source is not None:
            counts = take_rows(counts, self.source)
        if self.weights is not None:
            counts &= self.weights != 0
        return self._replace(ids=jnp.where(counts, self.ids, NOWHERE))

    def unstacked(self) -> "Lookups":
        """Joins the parts that lie along an extra first axis, from a scan or from devices."""
        source = self.source
        if axes_of(self.ids)[1]:
            return jax.tree.map(lambda x: lax.collapse(x.swapaxes(0, 1), 0, 2), self)
        if source is not None:
            source += lax.broadcasted_iota(jnp.int32, source.shape, 0) * self.values.shape[1]
        return jax.tree.map(lambda x: lax.collapse(x, 0, 2), self._replace(source=source))


def concatenate(parts: Sequence[Lookups], like: Any) -> Lookups:
    """The sum of gradients of the table `like`."""
    parts = [part for part in parts if part.ids.size != 0]
    if not parts:
        return Lookups(jnp.full(1, NOWHERE, jnp.int32), jnp.zeros((1, *like.shape[1:]), like.dtype))
    if len(parts) == 1:
        return vary_together(parts[0])
    split = next((part.ids for part in parts if any(axes_of(part.ids))), None)
    if split is not None:
        parts = [Lookups(*split_like(part.members, part.values, split)) for part in parts]
    dtypes = {part.values.dtype for part in parts}
    parts = [part.widened(*dtypes) for part in parts] if len(dtypes) > 1 else parts
    if split is not None:
        return join_on_each_device(parts, axes_of(split)[0])
    source = weights = None
    if any(part.source is not None for part in parts):
        firsts = [sum(part.values.shape[0] for part in parts[:k]) for k in range(len(parts))]
        source = jnp.concatenate([p.sources + n for p, n in zip(parts, firsts, strict=True)])
    if given := [part.weights.dtype for part in parts if part.weights is not None]:
        each = [jnp.ones(p.ids.shape) if p.weights is None else p.weights for p in parts]
        weights = jnp.concatenate([w.astype(accumulator_dtype(*given)) for w in each])
    ids, values = (jnp.concatenate(each) for each in zip(*(p[:2] for p in parts), strict=True))
    return vary_together(Lookups(ids, values, source, weights))


def from_all_devices(lookups: Lookups, axis_name: Any) -> Lookups:
    """The sum of every device's lookups."""
    # Only a mesh's axes, and not those of vmap, have types that say that all devices agree.
    if not set(jax.tree.leaves(axis_name)) <= set(jax.sharding.get_abstract_mesh().manual_axes):
        return lax.all_gather(lookups, axis_name).unstacked()
    lookups, _ = vary_together((lookups, lax.axis_index(axis_name)))
    return lax.all_gather(lookups, axis_name, to="invarying").unstacked()


def sums_by_id(tables: Sequence[Lookups], sizes: Sequence[int]) -> list[RowSums]:
    """For each table's lookups, its distinct ids in ascending order, and what each adds up."""
    transposed = transpose_runs([table.members for table in tables], sizes)
    return [RowSums(*pair, table.values) for pair, table in zip(transposed, tables, strict=True)]
