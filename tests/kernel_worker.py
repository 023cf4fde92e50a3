"""Tests of kernels that need their own process: `python -m tests.kernel_worker <tasks>`."""

import functools
import hashlib
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxroute import embed_bag, sparse
from jaxroute._primitives.forms import named_form

EXTREMES = [-(2**31), -2, -1, 2**30, 2**31 - 1]


def training(width=40, dtype=jnp.float32):
    """A step that calls every kernel, on input large enough for them to use threads."""
    tx = sparse.rowwise_adagrad(0.1)

    def loss(params, ids, offsets):
        bags = embed_bag(ids, params["embedding"], mode="sum", offsets=offsets, ignore_label=-1)
        return jnp.sin(bags).sum()

    @jax.jit
    def step(table, ids, offsets=None):
        params = {"embedding": table}
        updates, state = tx.update(sparse.grad(loss)(params, ids, offsets), tx.init(params), params)
        return optax.apply_updates(params, updates), state, jax.grad(loss)(params, ids, offsets)

    rng = np.random.default_rng(0)
    table = rng.standard_normal((7000, width), np.float32).astype(dtype)
    return step, table, (rng.zipf(1.2, (1000, 9)) % 7000).astype(np.int32)


def digest():
    step, *args = training()
    leaves = jax.tree.leaves(step(*args))
    return hashlib.sha256(b"".join(np.asarray(x).tobytes() for x in leaves)).hexdigest()


def train():
    hits = []
    jax.monitoring.register_event_listener(lambda event, **_: hits.append(event))
    print(digest(), "/jax/compilation_cache/cache_hits" in hits)


def fuzz():
    """Hands kernels ids and bounds that no op would, and ops any ids and offsets."""
    from jaxroute._cpu import sum_runs as kernels
    from jaxroute._primitives.group import group
    from jaxroute._primitives.grouped_matmul import grouped_matmul
    from jaxroute._primitives.runs import Runs
    from jaxroute._primitives.update_rows import RowSums, update_rows

    rng, (step, table, _) = np.random.default_rng(0), training(133, jnp.bfloat16)

    def anything(limit, count):
        sane = np.sort(rng.integers(0, limit + 1, count))
        wild = rng.choice([*EXTREMES, limit - 1, limit, limit + 1, *sane], count)
        return np.where(rng.random(count) < rng.random() ** 2, wild, sane).astype(np.int32)

    @jax.jit
    def raw(table, ids, runs):
        options = {"skip_all": jnp.array(False), "skip_zeros": True}
        sums = RowSums(ids, runs, table)
        matrices = jnp.ones((len(ids), 133, 3), table.dtype)
        product = functools.partial(grouped_matmul, bounds=runs.bounds, dtype=table.dtype)
        out, pullback = jax.vjp(product, table, matrices)
        return (
            pullback(out),
            out,
            kernels.sum_runs(
                runs, table, jax.ShapeDtypeStruct((len(ids), 133), table.dtype), "add", True
            ),
            kernels.sum_into_table(ids, runs, table, table),
            group([runs.indices, ids], [runs.indices, ids], [len(table), 2**31 - 1]),
            update_rows(lambda _, x, *__: [x, x], sums, [table], ["add"], **options),
        )

    with named_form("kernel"):
        for rows, members, bags in [(1, 1, 1), (37, 300, 41)]:
            for _ in range(200):
                own = table[:rows] * (rng.random((rows, 1)) < 0.7)
                index, bounds = (
                    rng.permutation(anything(rows, members)),
                    anything(members, bags + 1),
                )
                jax.block_until_ready(raw(own, anything(rows, bags), Runs(index, bounds=bounds)))
                jax.block_until_ready(step(own, index, bounds))
    print("survived", flush=True)


def overrun():
    """Shows that the fuzzer's bounds checks are on."""
    from jaxroute._cpu.bridge import buffers, call_kernel

    def read_past_the_end(frame, part, parts):
        given, out = buffers(frame, 0, "int32 int32")
        out[0] = given[len(given)]

    jax.block_until_ready(call_kernel(read_past_the_end, [np.int32([1])], [jnp.int32([1])], 1))


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    for task in sys.argv[1:]:
        {"train": train, "fuzz": fuzz, "overrun": overrun}[task]()
