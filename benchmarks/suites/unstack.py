"""Splitting and joining batches."""

from collections.abc import Iterator

import jax.numpy as jnp

import jaxroute
from benchmarks.harness import Contest, forward_and_backward, jitted
from benchmarks.inputs import normal


def split(rows: int, width: int, parts: int) -> Contest:
    size = rows // parts
    batches = [(None, normal(rows, width), tuple(normal(size, width) for _ in range(parts)))]
    ours, by_split, by_slices = (
        jitted(forward_and_backward(op), batches)
        for op in (
            lambda _, x: jaxroute.unstack(x, parts),
            lambda _, x: tuple(jnp.split(x, parts)),
            lambda _, x: tuple(x[k * size : (k + 1) * size] for k in range(parts)),
        )
    )
    return Contest(
        f"unstack f+b, [{rows}, {width}] in {parts}",
        {"jaxroute": ours},
        {"jnp.split": by_split, "slices": by_slices},
    )


def contests() -> Iterator[Contest]:
    yield split(12_288, 256, 3)
    yield split(12_288, 256, 32)
