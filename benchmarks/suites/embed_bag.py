"""The forward pass of bags."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxroute
from benchmarks import pytorch
from benchmarks.harness import Contender, Contest, jitted
from benchmarks.inputs import draw_ids, normal, rng

ROWS, WIDTH = 1_000_000, 128


def gather_and_sum(ids: jax.Array, table: jax.Array) -> jax.Array:
    return jnp.where((ids != -1)[..., None], jnp.take(table, ids, axis=0), 0).sum(-2)


def unrolled_gathers(ids: jax.Array, table: jax.Array) -> jax.Array:
    """Adds one column of ids at a time, so that the rows are never stored together."""

    def add(total: jax.Array, column: jax.Array) -> tuple[jax.Array, None]:
        return total + jnp.where(
            (column != -1)[:, None], table.at[column].get(mode="clip"), 0
        ), None

    return jax.lax.scan(add, jnp.zeros((len(ids), table.shape[1]), table.dtype), ids.T, unroll=10)[
        0
    ]


def torch_bag(table: jax.Array, batches: list[tuple[Any, ...]], padding: int | None) -> Contender:
    import torch

    weight = pytorch.tensor(table)
    tensors = [(pytorch.tensor(ids % ROWS), *map(pytorch.tensor, rest)) for ids, *rest in batches]

    def step(n: int) -> Any:
        ids, *offsets = tensors[n % len(tensors)]
        return torch.nn.functional.embedding_bag(
            ids, weight, *offsets, mode="sum", padding_idx=padding
        )

    return pytorch.contender(step)


def bags(table: jax.Array, count: int, length: int, law: str, form: str) -> Contest:
    """ "full" bags all have `length` ids. In the other forms lengths vary from half of that."""
    lengths = (
        np.full(count, length) if form == "full" else rng.integers(length // 2, length + 1, count)
    )
    inside = np.arange(length) < lengths[:, None]
    padded = [np.where(inside, ids, -1) for ids in draw_ids(law, ROWS - 1, count, length)]
    offsets = (np.cumsum(lengths) - lengths).astype(np.int32)
    flat = [(ids[inside], offsets) for ids in padded]

    def ours(table: jax.Array, ids: jax.Array, offsets: jax.Array | None = None) -> jax.Array:
        label = -1 if form == "padded" else None
        return jaxroute.embed_bag(ids, table, mode="sum", offsets=offsets, ignore_label=label)

    own_batches = flat if form == "offsets" else [(ids,) for ids in padded]
    return Contest(
        f"embed_bag, {count:,} bags of {length}, {form}, {law} ids",
        {"jaxroute": jitted(ours, [(table, *batch) for batch in own_batches])},
        {
            "gather and sum": jitted(gather_and_sum, [(ids, table) for ids in padded]),
            "unrolled gathers": jitted(unrolled_gathers, [(ids, table) for ids in padded]),
            "PyTorch padded": lambda: torch_bag(table, [(ids,) for ids in padded], ROWS - 1),
            "PyTorch offsets": lambda: torch_bag(table, flat, None),
        },
    )


def contests() -> Iterator[Contest]:
    table = normal(ROWS, WIDTH)
    for count, length in [(32_768, 4), (4_096, 40), (320, 500)]:
        for form in ("padded", "offsets"):
            yield bags(table, count, length, "zipf", form)
    for form in ("full", "padded", "offsets"):
        yield bags(table, 4_096, 40, "uniform", form)
