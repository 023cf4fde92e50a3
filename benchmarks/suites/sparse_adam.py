"""Whole Adam steps on a large table."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax

import jaxroute
from benchmarks import pytorch, training
from benchmarks.harness import Contender, Contest, Entry
from benchmarks.inputs import draw_training_ids, normal
from jaxroute import sparse

RATE, WIDTH = 0.1, 64
# So small that it doesn't matter where each library adds it.
EPS = 1e-30


def loss(lookup: Callable[..., Any], ids: Any) -> Any:
    return (lookup(0, ids) ** 2).sum()


def lazy_adam(table: jax.Array, batches: list[Any]) -> Any:
    tx = sparse.lazy(optax.adam(RATE, eps=EPS))
    return training.plain([table], jaxroute.embed_id, loss, tx, batches)


def by_hand(table: jax.Array, batches: list[Any]) -> Contender:
    """Sparse Adam in stock JAX, from the gradient of the looked-up rows."""

    def update(state: Any, ids: jax.Array) -> Any:
        (table, mu, nu), count = state[0], state[1] + 1
        value, rows = jax.value_and_grad(lambda rows: loss(lambda *_: rows, ids))(table[ids])
        distinct, slot = jnp.unique(ids, return_inverse=True, size=ids.size, fill_value=len(table))
        grad = jax.ops.segment_sum(rows, slot, ids.size)
        m, v = 0.9 * mu[distinct] + 0.1 * grad, 0.999 * nu[distinct] + 0.001 * grad**2
        # Read back from what was written, the moments are updated in place.
        mu, nu = mu.at[distinct].set(m), nu.at[distinct].set(v)
        step = (
            RATE
            * mu[distinct]
            / (1 - 0.9**count)
            / (jnp.sqrt(nu[distinct] / (1 - 0.999**count)) + EPS)
        )
        return ((table.at[distinct].add(-step), mu, nu), count), value

    state = (jnp.copy(table), jnp.zeros_like(table), jnp.zeros_like(table)), jnp.int32(0)
    return training.donated(update, state, batches, lambda state: state[0][0])


def adam_step(rows: int, count: int, law: str, *, flax: bool = False) -> Contest:
    table, batches = normal(rows, WIDTH), draw_training_ids(law, rows, count)
    tx = optax.adam(RATE, eps=EPS)

    def sparse_adam() -> Contender:
        import torch

        weight, all_ids = pytorch.tensor(table, grad=True), list(map(pytorch.tensor, batches))
        optimizer = torch.optim.SparseAdam([weight], RATE, eps=EPS)

        def step(n: int) -> None:
            optimizer.zero_grad()
            ids = all_ids[n % len(all_ids)]
            loss(
                lambda _, ids: torch.nn.functional.embedding(ids, weight, sparse=True), ids
            ).backward()
            optimizer.step()

        return pytorch.contender(step, lambda _: weight[:100_000])

    ours = {"plain": lazy_adam(table, batches)}
    if flax:
        ours |= training.with_flax(table, loss, sparse.lazy(tx), batches, "EmbedID")
    dense = training.plain(
        [table], lambda ids, t: jnp.take(t, ids, axis=0), loss, tx, batches, jax.value_and_grad
    )
    name = f"Adam step, {rows:,}x{WIDTH}, {count:,} {law} ids"
    return Contest(
        name,
        ours,
        {
            "dense optax": dense,
            "JAX by hand": lambda: by_hand(table, batches),
            "SparseAdam": sparse_adam,
        },
    )


def growth(law: str) -> Contest:
    def step_on(rows: int) -> Contender:
        table = jnp.tile(normal(1000, WIDTH), (rows // 1000, 1))
        return lazy_adam(table, draw_training_ids(law, rows, 8192))()

    name = f"Adam step, 10,000,000x{WIDTH}, 8,192 {law} ids (floor: 1,000,000 rows)"
    return Contest(name, {"plain": lambda: step_on(10**7)}, {}, lambda: step_on(10**6))


def extras(law: str) -> Contest:
    """What else an optimizer may do, against plain Adam on the same batches."""
    table, batches = normal(1_000_000, WIDTH), draw_training_ids(law, 1_000_000, 8_192)
    adam = optax.adam(RATE, eps=EPS)

    def step(tx: Any, table: jax.Array = table) -> Entry:
        entry = training.plain([table], jaxroute.embed_id, loss, sparse.lazy(tx), batches)
        # These are different optimizers, so their results are not compared.
        return lambda: dataclasses.replace(entry(), result=None)

    ours = {
        "clipped by global norm": step(optax.chain(optax.clip_by_global_norm(1.0), adam)),
        "AdamW": step(optax.adamw(RATE, eps=EPS)),
        "bfloat16": step(adam, table.astype(jnp.bfloat16)),
    }
    name = f"Adam step, 1,000,000x{WIDTH}, 8,192 {law} ids (floor: plain Adam)"
    return Contest(name, ours, {}, lazy_adam(table, batches))


def contests() -> Iterator[Contest]:
    yield adam_step(1_000_000, 8_192, "zipf", flax=True)
    yield adam_step(1_000_000, 8_192, "uniform", flax=True)
    yield adam_step(1_000_000, 65_536, "zipf")
    yield adam_step(1_000_000, 65_536, "uniform")
    yield adam_step(10_000, 8_192, "zipf")
    yield adam_step(10_000, 8_192, "uniform")
    yield extras("zipf")
    yield extras("uniform")
    yield growth("zipf")
    yield growth("uniform")
