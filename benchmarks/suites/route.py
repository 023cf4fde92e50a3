"""Experts and branches: two-layer MLPs, forward and backward."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxroute
from benchmarks import pytorch
from benchmarks.harness import Contender, Contest, Entry, forward_and_backward, jitted
from benchmarks.inputs import draw_ids, normal


def mlp(params: Any, x: jax.Array) -> jax.Array:
    return jnp.tanh(x @ params[0]) @ params[1]


def ours(ids: jax.Array, data: Any) -> jax.Array:
    return jaxroute.route(ids, mlp, *data)


def run_all(ids: jax.Array, data: Any) -> jax.Array:
    """On separate parameters, which is faster than vmap or einsum on stacked ones."""
    results = [mlp(own, data[1]) for own in data[0]]
    return lax.select_n(jnp.broadcast_to(ids[:, None], data[1].shape), *results)


def by_capacity(capacity: int, ids: jax.Array, data: Any) -> jax.Array:
    """One batched product over a fixed number of slots for each expert."""
    params, x = data
    order, loads = jnp.argsort(ids), jnp.bincount(ids, length=len(params[0]))
    rank = jnp.arange(len(ids)) - (loads.cumsum() - loads)[ids[order]]
    slot = jnp.zeros_like(ids).at[order].set(ids[order] * capacity + rank, unique_indices=True)
    slots = jnp.zeros((len(loads) * capacity, x.shape[1])).at[slot].set(x, unique_indices=True)
    y = jax.vmap(mlp)(params, slots.reshape(len(loads), capacity, -1))
    return y.reshape(len(slots), -1).at[slot].get(unique_indices=True)


def ragged_dot(ids: jax.Array, data: Any) -> jax.Array:
    (first, second), x = data
    order, loads = jnp.argsort(ids), jnp.bincount(ids, length=len(first))
    y = lax.ragged_dot(jnp.tanh(lax.ragged_dot(x[order], first, loads)), second, loads)
    return jnp.zeros_like(y).at[order].set(y)


def one_expert(ids: jax.Array, data: Any) -> jax.Array:
    return mlp([p[0] for p in data[0]], data[1])


def sort_and_loop(batches: list[Any]) -> Contender:
    import torch

    _, (params, x), cotangent = batches[0]
    first, second = ([pytorch.tensor(p, grad=True) for p in layer] for layer in params)
    rows, seed = pytorch.tensor(x, grad=True), pytorch.tensor(cotangent)
    all_ids = [pytorch.tensor(ids) for ids, *_ in batches]

    def step(n: int) -> Any:
        ids = all_ids[n % len(all_ids)]
        order = ids.argsort()
        groups = rows.index_select(0, order).split(ids.bincount(minlength=len(first)).tolist())
        y = torch.cat(
            [torch.tanh(g @ a) @ b for g, a, b in zip(groups, first, second, strict=True)]
        )
        out = y.index_select(0, order.argsort())
        return out, torch.autograd.grad(out, [*first, *second, rows], seed)

    def result(out: Any) -> Any:
        y, (*weights, dx) = out
        return y, torch.stack(weights[: len(first)]), torch.stack(weights[len(first) :]), dx

    return pytorch.contender(step, result)


def draw(count: int, width: int, rows: int, law: str) -> list[Any]:
    params = (
        normal(count, width, 2 * width) / width**0.5,
        normal(count, 2 * width, width) / width**0.5,
    )
    x, cotangent = normal(rows, width), normal(rows, width)
    return [(ids, (params, x), cotangent) for ids in draw_ids(law, count, rows)]


def timed(op: Callable[..., Any], batches: list[Any]) -> Any:
    return jitted(forward_and_backward(op), batches)


def timed_unstacked(op: Callable[..., Any], batches: list[Any]) -> Entry:
    """For an op that takes a list with each expert's parameters."""
    params = list(zip(*batches[0][1][0], strict=True))
    entry = timed(op, [(ids, (params, x), cotangent) for ids, (_, x), cotangent in batches])

    def stacked(out: Any) -> Any:
        y, (weights, dx) = out
        return y, [jnp.stack(layer) for layer in zip(*weights, strict=True)], dx

    return lambda: dataclasses.replace(entry(), result=stacked)


def peers(batches: list[Any]) -> dict[str, Entry]:
    """The capacity is the least multiple of 8 that drops no row of these batches."""
    capacity = 8 * math.ceil(max(np.bincount(ids).max() for ids, *_ in batches) / 8)
    return {
        "run all": timed_unstacked(run_all, batches),
        "capacity": timed(partial(by_capacity, capacity), batches),
        "PyTorch": partial(sort_and_loop, batches),
    }


def experts(count: int, width: int, rows: int, law: str) -> Contest:
    batches = draw(count, width, rows, law)
    return Contest(
        f"route f+b, {count} MLPs {width}-{2 * width}-{width}, {rows:,} {law} rows",
        {"jaxroute": timed(ours, batches)},
        peers(batches) | {"ragged_dot": timed(ragged_dot, batches)},
        timed(one_expert, batches),
    )


def branches(count: int, width: int, rows: int, law: str, *, unlike: bool = False) -> Contest:
    """`unlike` gives each branch code of its own, so that they can't run as experts."""
    batches = draw(count, width, rows, law)

    def branch(number: int, params: Any, x: jax.Array) -> jax.Array:
        return mlp(params, x + 1e-12 * number if unlike else x)

    def switch_rows(ids: jax.Array, data: Any) -> jax.Array:
        functions = [partial(branch, *each) for each in enumerate(data[0])]
        return jaxroute.switch_rows(ids, functions, data[1])

    kind = "unlike MLPs" if unlike else "MLPs"
    return Contest(
        f"switch_rows f+b, {count} {kind} {width}-{2 * width}-{width}, {rows:,} {law} rows",
        {"jaxroute": timed_unstacked(switch_rows, batches)},
        peers(batches),
        timed(one_expert, batches),
    )


def contests() -> Iterator[Contest]:
    for law in ("uniform", "zipf"):
        yield experts(8, 256, 4096, law)
        yield experts(32, 128, 4096, law)
        yield experts(64, 128, 4096, law)
        yield branches(8, 256, 4096, law)
    yield experts(20, 200, 3000, "zipf")
    yield branches(8, 256, 4096, "uniform", unlike=True)
    for count in (8, 96):
        for unlike in (False, True):
            yield branches(count, 64, 128 * count, "uniform", unlike=unlike)
    for size in [(8, 64, 1000), (4, 32, 256), (4, 8, 16)]:
        yield experts(*size, "uniform")
    for size in [(4, 32, 256), (4, 8, 16)]:
        yield branches(*size, "uniform")
