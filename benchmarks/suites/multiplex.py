"""Row multiplexing."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxroute
from benchmarks.harness import Contender, Contest, forward_and_backward, jitted
from benchmarks.inputs import draw_ids, normal


def stack_and_take(ids: jax.Array, candidates: list[jax.Array]) -> jax.Array:
    return jnp.take_along_axis(jnp.stack(candidates), ids[None, :, None], axis=0)[0]


def chain_of_wheres(ids: jax.Array, candidates: list[jax.Array]) -> jax.Array:
    out = candidates[0]
    for k, candidate in enumerate(candidates[1:], 1):
        out = jnp.where((ids == k)[:, None], candidate, out)
    return out


def write_outputs(ids: jax.Array, candidates: list[jax.Array], cotangent: jax.Array) -> Any:
    return [jnp.full_like(cotangent, x[0, 0]) for x in [*candidates, cotangent]]


def choice(count: int, rows: int, width: int, law: str) -> Contest:
    candidates, cotangent = [normal(rows, width) for _ in range(count)], normal(rows, width)
    batches = [(ids, candidates, cotangent) for ids in draw_ids(law, count, rows)]

    def paddle_multiplex() -> Contender:
        import paddle

        inputs = [paddle.to_tensor(np.array(x), stop_gradient=False) for x in candidates]
        seed = paddle.to_tensor(np.array(cotangent))
        all_ids = [paddle.to_tensor(ids[:, None]) for ids, *_ in batches]

        def step(n: int) -> Any:
            out = paddle.multiplex(inputs, all_ids[n % len(all_ids)])
            return [out, *paddle.grad(out, inputs, seed)]

        return Contender(step, lambda tensors: [t.numpy() for t in tensors], spins=True)

    return Contest(
        f"multiplex f+b, {count} x [{rows}, {width}], {law} ids",
        {"jaxroute": jitted(forward_and_backward(jaxroute.multiplex), batches)},
        {
            "stack and take": jitted(forward_and_backward(stack_and_take), batches),
            "chain of wheres": jitted(forward_and_backward(chain_of_wheres), batches),
            "Paddle": paddle_multiplex,
        },
        jitted(write_outputs, batches),
    )


def contests() -> Iterator[Contest]:
    yield choice(4, 4096, 512, "uniform")
    yield choice(16, 4096, 256, "uniform")
    yield choice(16, 3000, 200, "zipf")
    yield choice(64, 1024, 256, "uniform")
    yield choice(256, 256, 128, "uniform")
