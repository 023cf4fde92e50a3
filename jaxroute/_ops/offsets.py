"""Offsets, which say where each bag starts in flat ids."""

from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxroute._core.arrays import is_static
from jaxroute._core.ids import Ids, as_integers, on_host
from jaxroute._primitives.runs import Runs


def check_offsets(
    offsets: Any, ids_shape: tuple[int, ...], include_last_offset: bool
) -> tuple[Ids, Any]:
    """Returns the offsets, and which ids are known to be in a bag."""
    offsets = as_integers("embed_bag", "offsets", offsets)
    if offsets.ndim != 1 or len(ids_shape) != 1:
        raise ValueError(
            f"embed_bag: with offsets, ids and offsets must be flat, got shapes {ids_shape} and "
            f"{offsets.shape}. For padded ids, leave offsets out."
        )
    (count,) = ids_shape
    if offsets.size == 0 and (include_last_offset or count != 0):
        raise ValueError("embed_bag: offsets is empty, but must start with 0.")
    if isinstance(offsets, jax.core.Tracer):
        return Ids(offsets), not include_last_offset
    host = on_host(offsets)
    # A symbolic count is only known at run time, where the traced rule takes over.
    bad = host > (count if is_static(count) else np.iinfo(np.int32).max)
    bad[:1] |= host[:1] != 0
    bad[1:] |= host[1:] < host[:-1]
    if bad.any():
        raise IndexError(
            f"embed_bag: offsets[{bad.argmax()}] is {host[bad.argmax()]}. Offsets must start at 0, "
            f"never decrease and stay in the range [0, {count}] of the {count} ids."
        )
    used = np.arange(count) < host[-1] if include_last_offset and is_static(count) else True
    return Ids(offsets if isinstance(offsets, jax.Array) else host.astype(np.int32)), used


def runs_between(offsets: Ids, index: jax.Array, include_last_offset: bool) -> Runs:
    """Splits `index` into bags. Those that a bad offset bounds are broken."""
    given, sound, _ = offsets.classify(index.size + 1)
    if not include_last_offset:
        given = jnp.append(given, jnp.asarray(index.size, jnp.int32))
        sound = jnp.append(sound, True)
    bounds = lax.cummax(jnp.where(sound, given, 0)).at[0].set(0)
    sound &= given == bounds
    bags = Runs(index, bounds=bounds, broken=~(sound[:-1] & sound[1:]))
    return bags._replace(indices=bags.indices_within_bounds()) if include_last_offset else bags
