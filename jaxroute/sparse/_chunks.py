"""Cutting a batch of rows into chunks that stay in a CPU's cache."""

from typing import Any

import jax
from jax import lax

CHUNK_BYTES = 2**19
MOST_CHUNKS = 64


def whole_chunks(count: int) -> int:
    """Rounds a large number of rows up, so that any `chunk_count` divides it."""
    return count if count < 8 * MOST_CHUNKS else -(-count // MOST_CHUNKS) * MOST_CHUNKS


def chunk_count(rows: Any) -> int:
    """Into how many chunks to cut `rows`: a power of two."""
    if len(rows) < 8 * MOST_CHUNKS or len(rows) % MOST_CHUNKS:
        return 1
    fitting = rows.size * rows.dtype.itemsize // CHUNK_BYTES
    return min(2 ** max(fitting.bit_length() - 1, 0), MOST_CHUNKS)


def read_chunk(rows: jax.Array, turn: Any, turns: int) -> jax.Array:
    """Chunk number `turn` of `turns`."""
    size = len(rows) // turns
    return lax.dynamic_slice_in_dim(rows, turn * size, size, allow_negative_indices=False)


def write_chunk(rows: jax.Array, turn: Any, chunk: jax.Array) -> jax.Array:
    """Replaces chunk number `turn`."""
    return lax.dynamic_update_slice_in_dim(
        rows, chunk, turn * len(chunk), 0, allow_negative_indices=False
    )
