"""Cross-entropy over a tied vocabulary, of which only some labels count."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxroute
from benchmarks import pytorch
from benchmarks.harness import Contender, Contest, jitted
from benchmarks.inputs import draw_ids, normal


def cross_entropy(table: jax.Array, hidden: jax.Array, label: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(hidden @ table.T, label)


def ours(data: Any, labels: jax.Array) -> jax.Array:
    table, hidden = data
    ids, branch = jnp.where(labels >= 0, 0, -1), lambda row: cross_entropy(table, *row)
    return jaxroute.switch_rows(ids, [branch], (hidden, labels), ignore_label=-1).sum()


def dense(data: Any, labels: jax.Array) -> jax.Array:
    return jnp.where(labels >= 0, cross_entropy(*data, jnp.maximum(labels, 0)), 0).sum()


def by_capacity(capacity: int, data: Any, labels: jax.Array) -> jax.Array:
    (kept,) = jnp.nonzero(labels >= 0, size=capacity, fill_value=len(labels))
    return dense((data[0], data[1][kept]), labels.at[kept].get(mode="fill", fill_value=-1))


def select_and_project(batches: list[Any]) -> Contender:
    import torch

    table, hidden = (pytorch.tensor(x, grad=True) for x in batches[0][0])
    all_labels = [pytorch.tensor(labels) for _, labels in batches]

    def step(n: int) -> Any:
        labels = all_labels[n % len(all_labels)]
        kept = labels >= 0
        logits = hidden[kept] @ table.T
        loss = torch.nn.functional.cross_entropy(logits, labels[kept], reduction="sum")
        return loss, torch.autograd.grad(loss, [table, hidden])

    return pytorch.contender(step)


def exported(fn: Any, batches: list[Any]) -> Contender:
    return jitted(jax.export.export(jax.jit(fn))(*batches[0]).call, batches)()


def loss(vocabulary: int, width: int, rows: int, kept: float) -> Contest:
    table, hidden = normal(vocabulary, width) / width**0.5, normal(rows, width)
    labels = draw_ids("zipf", vocabulary, rows, ignored=1 - kept)
    batches, count = [((table, hidden), each) for each in labels], round(kept * rows)
    only_kept = (table, hidden[:count]), np.abs(labels[0][:count])
    step, dense_step = jax.value_and_grad(ours), jax.value_and_grad(dense)
    capacity = int(max((each >= 0).sum() for each in labels))
    return Contest(
        f"loss f+b, {vocabulary:,}x{width}, {rows:,} rows, {kept:.0%} kept",
        {"jit": jitted(step, batches), "exported": partial(exported, step, batches)},
        {
            "dense": jitted(dense_step, batches),
            "capacity": jitted(jax.value_and_grad(partial(by_capacity, capacity)), batches),
            "PyTorch": partial(select_and_project, batches),
        },
        jitted(dense_step, [only_kept]),
    )


def contests() -> Iterator[Contest]:
    yield loss(30_522, 256, 4096, 0.15)
    yield loss(8_000, 128, 3000, 0.15)
    yield loss(8_000, 128, 3000, 1.0)
