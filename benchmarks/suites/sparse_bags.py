"""Whole training steps of bags with row-wise Adagrad."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxroute
from benchmarks import pytorch, training
from benchmarks.harness import Contender, Contest
from benchmarks.inputs import draw_training_ids, normal, rng
from jaxroute import sparse

RATE, EPS = 0.1, 1e-8


def loss(lookup: Callable[..., Any], ids: Any) -> Any:
    return sum((lookup(k, ids[k]) ** 2).sum() for k in range(len(ids)))


def torch_step(tables: list[jax.Array], batches: list[np.ndarray]) -> Contender:
    import torch

    weights, all_ids = (
        [pytorch.tensor(t, grad=True) for t in tables],
        list(map(pytorch.tensor, batches)),
    )
    optimizer = torch.optim.Adagrad(weights, RATE, eps=EPS)

    def bag(k: int, ids: Any) -> Any:
        return torch.nn.functional.embedding_bag(ids, weights[k], mode="sum", sparse=True)

    def step(n: int) -> None:
        optimizer.zero_grad()
        loss(bag, all_ids[n % len(all_ids)]).backward()
        optimizer.step()

    # PyTorch has only element-wise Adagrad, whose result is not ours.
    return pytorch.contender(step, None)


def fbgemm_step(
    tables: list[jax.Array], batches: list[np.ndarray], bounds: Any = None
) -> Contender:
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe

    place = (tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU)
    if pytorch.device() == "cuda":
        place = (tbe.EmbeddingLocation.DEVICE, tbe.ComputeDevice.CUDA)
    # FBGEMM takes only multiples of 4. The extra columns of zeros change each row's mean.
    extra = -tables[0].shape[1] % 4
    tables = [jnp.pad(table, [(0, 0), (0, extra)]) for table in tables]
    bags = tbe.SplitTableBatchedEmbeddingBagsCodegen(
        [(*table.shape, *place) for table in tables],
        optimizer=tbe.OptimType.EXACT_ROWWISE_ADAGRAD,
        learning_rate=RATE,
        eps=EPS,
    )
    for weight, table in zip(bags.split_embedding_weights(), tables, strict=True):
        weight.copy_(pytorch.tensor(table))
    all_ids = [pytorch.tensor(ids.ravel()) for ids in batches]
    even = np.arange(0, batches[0].size + 1, batches[0].shape[-1], dtype=np.int32)
    offsets = pytorch.tensor(even if bounds is None else bounds)
    return pytorch.contender(
        lambda n: (bags(all_ids[n % len(all_ids)], offsets) ** 2).sum().backward(),
        None if extra else lambda _: bags.split_embedding_weights()[0][:100_000],
    )


def bag_step(
    rows: list[int], width: int, count: int, length: int, law: str, *, flax: bool = False
) -> Contest:
    tables = [normal(n, width) for n in rows]
    batches = list(np.stack([draw_training_ids(law, n, count, length) for n in rows], axis=1))
    tx, lookup = sparse.rowwise_adagrad(RATE, eps=EPS), partial(jaxroute.embed_bag, mode="sum")
    size = f"{rows[0]:,}x{width}" if len(rows) == 1 else f"{len(rows)} tables of width {width}"
    ours = {"plain": training.plain(tables, lookup, loss, tx, batches)}
    if flax:
        ours |= training.with_flax(tables[0], loss, tx, batches, "EmbedBag", mode="sum")
    return Contest(
        f"Adagrad step, {size}, {count:,} bags of {length}, {law} ids",
        ours,
        {
            "PyTorch": partial(torch_step, tables, batches),
            "FBGEMM": partial(fbgemm_step, tables, batches),
        },
    )


def ragged_step(width: int, count: int, length: int, law: str) -> Contest:
    """Bags by offsets, of 0 to twice `length` ids."""
    table, tx = normal(1_000_000, width), sparse.rowwise_adagrad(RATE, eps=EPS)
    bounds = np.cumsum([0, *rng.integers(0, 2 * length + 1, count)], dtype=np.int32)
    batches = draw_training_ids(law, len(table), bounds[-1])

    def lookup(batch: Any, table: jax.Array) -> jax.Array:
        return jaxroute.embed_bag(batch[0], table, mode="sum", offsets=batch[1])

    own_batches = [[(ids, bounds[:-1])] for ids in batches]
    return Contest(
        f"Adagrad step, 1,000,000x{width}, {count:,} ragged bags of {length}, {law} ids",
        {"plain": training.plain([table], lookup, loss, tx, own_batches)},
        {"FBGEMM": partial(fbgemm_step, [table], batches, bounds)},
    )


def recommender(tables: int) -> list[int]:
    return [int(rows) for rows in np.geomspace(1_000_000, 10, tables)]


def contests() -> Iterator[Contest]:
    for law in ("zipf", "uniform"):
        yield bag_step([1_000_000], 64, 8_192, 1, law, flax=True)
        yield bag_step([1_000_000], 64, 2_048, 32, law, flax=True)
        yield bag_step([1_000_000], 128, 4_096, 20, law)
        yield bag_step([1_000_000], 16, 4_096, 10, law)
        yield bag_step([1_000_000], 37, 3_000, 9, law)
        yield bag_step([500_000], 256, 512, 100, law)
        yield ragged_step(64, 4_096, 16, law)
        yield bag_step(recommender(26), 32, 2_048, 1, law)
        yield bag_step(recommender(26), 32, 2_048, 4, law)
    yield bag_step(recommender(100), 32, 2_048, 1, "zipf")
