"""Timestep masking."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp

import jaxroute
from benchmarks.harness import Contest, forward_and_backward, jitted
from benchmarks.inputs import BATCHES, normal, rng


def any_and_where(x: jax.Array, mask_value: float) -> jax.Array:
    return jnp.where((x != mask_value).any(-1, keepdims=True), x, 0)


def steps(shape: tuple[int, int, int], mask_value: float) -> Contest:
    cotangent = normal(*shape)
    batches = [
        (None, jnp.where(rng.random((*shape[:2], 1)) < 0.3, mask_value, normal(*shape)), cotangent)
        for _ in range(BATCHES)
    ]
    ours = forward_and_backward(lambda _, x: jaxroute.masking(x, mask_value))
    idiom = forward_and_backward(lambda _, x: any_and_where(x, mask_value))
    return Contest(
        f"masking f+b, {list(shape)}, value {mask_value:g}",
        {"jaxroute": jitted(ours, batches)},
        {"any and where": jitted(idiom, batches)},
        jitted(lambda _, x, cotangent: (x.copy(), cotangent.copy()), batches),
    )


def contests() -> Iterator[Contest]:
    yield steps((128, 256, 128), 0.0)
    yield steps((128, 256, 128), -1.0)
    yield steps((100, 200, 96), 0.0)
    yield steps((32, 128, 768), 0.0)
    yield steps((256, 256, 13), 0.0)
