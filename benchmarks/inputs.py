"""Seeded inputs."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

BATCHES = 4
# The rows that a few batches touch would stay in the cache, as they don't in a real run.
TRAINING_BATCHES = 64
rng = np.random.default_rng(0)


def normal(*shape: int, dtype: Any = jnp.float32) -> jax.Array:
    """Standard normal data on the device."""
    return jnp.asarray(rng.standard_normal(shape, np.float32), dtype)


def draw_ids(
    law: str, size: int, *shape: int, ignored: float = 0.0, batches: int = BATCHES
) -> list[np.ndarray]:
    """Batches of "zipf", "uniform" or "equal" ids below `size`, with a share of them set to -1."""
    shape = (batches, *shape)
    if law == "zipf":
        weights = np.arange(1, size + 1) ** -1.05
        ids = rng.permutation(size)[rng.choice(size, shape, p=weights / weights.sum())]
    else:
        ids = rng.integers(0, size, shape) if law == "uniform" else np.full(shape, size // 2)
    return list(np.where(rng.random(shape) < ignored, -1, ids).astype(np.int32))


draw_training_ids = functools.partial(draw_ids, batches=TRAINING_BATCHES)
