"""Flat lists of lookups that stay split over the devices which made them."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxroute._core.arrays import PyTree, accumulator_dtype, per_row
from jaxroute._core.ids import NOWHERE
from jaxroute._mesh.free_axes import free_explicit_axes
from jaxroute._mesh.sharding import (
    AxisNames,
    axes_of,
    flat_axes,
    gathered,
    mesh_of,
    on_each_device,
    replicate,
    shard_count,
    spec_of,
)
from jaxroute._mesh.tables import Layout, flat_runs, row_axes
from jaxroute._primitives.rows import take_rows
from jaxroute._primitives.runs import Members, Runs


def flat_members(runs: Runs, per_run: jax.Array, like: Any) -> tuple[Members, jax.Array]:
    """The lookups that `spread_runs` adds up, and their values.

    Those that will be exchanged stay on their devices, with a value each. Others are gathered.
    """
    if not row_axes(like) or not any(axes_of(runs.indices)):
        runs, per_run = replicate((runs, per_run))
        return runs.members(), per_run.reshape(-1, *like.shape[1:])
    layout = Layout.of(runs, like)
    is_exchanged = layout.owners.senders and not layout.is_pooled

    def on_device(runs: Runs, per_run: jax.Array) -> tuple[Members, jax.Array]:
        flat = flat_runs(runs), per_run.reshape(-1, *like.shape[1:])
        if is_exchanged:
            return with_own_values(flat[0].members(), flat[1])
        # XLA merges the first gather with that of the forward pass.
        runs, per_run = gathered(layout.replicas, gathered(layout.owners.senders, flat))
        return runs.members(), per_run

    mesh, takes = layout.owners.mesh, spec_of(layout.runs)
    gives = spec_of([flat_axes(layout.runs) if is_exchanged else ()])
    return on_each_device(mesh, free_explicit_axes(mesh), on_device, (takes, takes), gives)(
        runs, per_run
    )


def with_own_values(members: Members, values: jax.Array) -> tuple[Members, jax.Array]:
    """The same lookups, with a value each and no weights."""
    ids, source, weights = members
    values = values if source is None else take_rows(values, source)
    if weights is not None:
        wide = accumulator_dtype(values.dtype, weights.dtype)
        values = values.astype(wide) * per_row(weights, values).astype(wide)
    return Members(ids, None, None), values


def split_like(members: Members, values: jax.Array, like: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Ids and a value for each, split as the ids `like` are."""
    if axes_of(members.indices) == axes_of(like):
        return members.indices, values
    spare, mesh, spec = (
        -members.indices.size % shard_count(like, 0),
        mesh_of(like),
        spec_of(axes_of(like)),
    )
    members, values = replicate((members, values))
    if members.run is None:
        members = members._replace(run=jnp.arange(members.indices.size, dtype=jnp.int32))
    padded = jax.tree.map(lambda x: jnp.pad(x, (0, spare)), members._replace(indices=None))
    ids = jnp.pad(members.indices, (0, spare), constant_values=NOWHERE)
    run = on_each_device(mesh, free_explicit_axes(mesh), with_own_values, (spec, jax.P()), spec)
    members, values = run(padded._replace(indices=ids), values)
    return members.indices, values


def join_on_each_device(parts: Sequence[PyTree], axes: AxisNames) -> PyTree:
    """Concatenates lists whose order doesn't matter, so that no item leaves its device."""

    def join(parts: Sequence[PyTree]) -> PyTree:
        return jax.tree.map(lambda *leaves: lax.concatenate(leaves, 0), *parts)

    mesh = mesh_of(jax.tree.leaves(parts)[0])
    return on_each_device(mesh, free_explicit_axes(mesh), join, (jax.P(axes),), jax.P(axes))(parts)
