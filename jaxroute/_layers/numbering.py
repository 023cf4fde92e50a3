"""Numbers that travel with rows, so that a row's dropout doesn't depend on how rows are grouped."""

import math

import jax
import jax.numpy as jnp


def number_rows(shape: tuple[int, ...]) -> jax.Array:
    """A different number for each position, to fold into a random key."""
    return jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)


def changed_state_error(layer: str, what: str) -> ValueError:
    """The error for a module that changes more than its random streams."""
    return ValueError(
        f"{layer}: the module inside has mutable state ({what}). It sees one row at a time, so "
        "there is no batch to keep statistics of. Use LayerNorm for BatchNorm, or move it outside."
    )
