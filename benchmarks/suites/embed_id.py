"""Lookups with a dense gradient."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

import jaxroute
from benchmarks import pytorch
from benchmarks.harness import Contender, Contest, forward_and_backward, jitted
from benchmarks.inputs import draw_ids, normal


def ours(ids: jax.Array, table: jax.Array) -> jax.Array:
    return jaxroute.embed_id(ids, table, ignore_label=-1)


def take_and_where(ids: jax.Array, table: jax.Array) -> jax.Array:
    return jnp.where((ids != -1)[..., None], jnp.take(table, ids, axis=0), 0)


def write_outputs(ids: jax.Array, table: jax.Array, cotangent: jax.Array) -> Any:
    return jnp.full_like(cotangent, table[0, 0]), jnp.full_like(table, cotangent[0, 0])


def lookup(rows: int, width: int, count: int, law: str) -> Contest:
    # PyTorch's padding id is a row of the table, so the last row is zero and never drawn.
    table, cotangent = normal(rows, width).at[-1].set(0), normal(count, width)
    batches = [(ids, table, cotangent) for ids in draw_ids(law, rows - 1, count, ignored=0.3)]

    def torch_embedding() -> Contender:
        import torch

        weight, seed = pytorch.tensor(table, grad=True), pytorch.tensor(cotangent)
        all_ids = [pytorch.tensor(ids % rows) for ids, *_ in batches]

        def step(n: int) -> Any:
            out = torch.nn.functional.embedding(all_ids[n % len(all_ids)], weight, rows - 1)
            return out, torch.autograd.grad(out, weight, seed)

        return pytorch.contender(step)

    return Contest(
        f"embed_id f+b, {rows:,}x{width}, {count:,} {law} ids",
        {"jaxroute": jitted(forward_and_backward(ours), batches)},
        {
            "take and where": jitted(forward_and_backward(take_and_where), batches),
            "PyTorch": torch_embedding,
        },
        jitted(write_outputs, batches),
    )


def contests() -> Iterator[Contest]:
    yield lookup(30_000, 128, 15_000, "zipf")
    yield lookup(30_000, 128, 15_000, "uniform")
    yield lookup(27_000, 128, 15_000, "zipf")
    yield lookup(33_000, 128, 15_000, "zipf")
    yield lookup(50_257, 768, 8_192, "zipf")
