"""Stochastic rounding, by which updates too small for a 16-bit table still count on average."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

# Any odd numbers with well spread bits would do. The first is 2**32 over the golden ratio.
_GOLDEN, _FIRST_MIX, _SECOND_MIX = map(np.uint32, [0x9E3779B1, 0x7FEB352D, 0x846CA68B])


def _scramble(bits: jax.Array) -> jax.Array:
    bits = (bits ^ (bits >> 16)) * _FIRST_MIX
    bits = (bits ^ (bits >> 15)) * _SECOND_MIX
    return bits ^ (bits >> 16)


def combine_seeds(seed: jax.Array, number: jax.Array | int) -> jax.Array:
    """A uint32 that is unrelated to that of any other pair."""
    return _scramble(_scramble(seed) + jnp.asarray(number).astype(jnp.uint32) * _GOLDEN)


def round_stochastically(row: jax.Array, dtype: np.dtype, seed: jax.Array) -> jax.Array:
    """Rounds float32 values up or down, with the odds that keep their mean.

    The noise is a hash of the seed and the column, which unlike `jax.random` costs a kernel only a
    few instructions, and is the same on every platform and mesh.
    """
    limits, wide = jnp.finfo(dtype), jnp.finfo(jnp.float32)
    dropped = wide.nmant - limits.nmant
    noise = _scramble(seed + lax.iota(jnp.uint32, row.size).reshape(row.shape) * _GOLDEN)
    lifted, lift = row, None
    if limits.minexp > wide.minexp:
        # Subnormal values are spaced like the smallest normal ones, so they are rounded there.
        tiny = np.float32(limits.tiny)
        lift = jnp.where(abs(row) < tiny, jnp.where(row < 0, -tiny, tiny), np.float32(0))
        lifted = row + lift
    bits = lax.bitcast_convert_type(lifted, jnp.uint32) + (noise >> (32 - dropped))
    rounded = lax.bitcast_convert_type(bits >> dropped << dropped, jnp.float32)
    # Noise could carry a NaN's bits over into the sign.
    return jnp.where(row == row, rounded if lift is None else rounded - lift, row).astype(dtype)
