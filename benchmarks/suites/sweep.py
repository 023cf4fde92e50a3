"""Every op through every interface, beside stock JAX, on inputs that nobody tuned for.

Each op meets every kind of input under `grad`, and once more through one of the other interfaces.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import linen, nnx
from jax import lax

import jaxroute
import jaxroute.linen as L
import jaxroute.nnx as N
from benchmarks import training
from benchmarks.harness import Contender, Contest, eager, forward_and_backward, jitted
from benchmarks.inputs import draw_ids, normal
from benchmarks.suites import embed_bag, embed_id, masking, multiplex, sparse_adam
from jaxroute import sparse

Op = Callable[[Any, Any], Any]


class Input(NamedTuple):
    name: str
    rows: int
    width: int
    law: str
    dtype: Any

    def normal(self, *shape: int) -> jax.Array:
        return normal(*shape, dtype=self.dtype)

    def ids(self, size: int, *shape: int, ignored: float = 0.0) -> Any:
        return draw_ids(self.law, size, *shape, ignored=ignored)[0]


INPUTS = [
    Input("tiny", 6, 3, "uniform", jnp.float32),
    Input("odd", 1_237, 77, "zipf", jnp.float32),
    Input("narrow", 50_000, 2, "uniform", jnp.float32),
    Input("wide bfloat16", 301, 1_500, "uniform", jnp.bfloat16),
    Input("all-equal bfloat16", 8_192, 64, "equal", jnp.bfloat16),
    Input("large", 150_000, 96, "zipf", jnp.float32),
]


class Work(NamedTuple):
    ids: Any
    data: Any
    stock: Op
    function: Op
    nnx: Op | None = None
    linen: Op | None = None


def with_table(name: str, ids: Any, table: jax.Array, stock: Op, **options: Any) -> Work:
    function = {"EmbedID": jaxroute.embed_id, "EmbedBag": jaxroute.embed_bag}[name]
    sizes, options = table.shape, {"ignore_label": -1, **options}
    return Work(
        ids,
        table,
        stock,
        partial(function, **options),
        lambda i, t: getattr(N, name)(
            *sizes, embedding_init=lambda *_: t, rngs=nnx.Rngs(0), **options
        )(i),
        lambda i, t: getattr(L, name)(*sizes, **options).apply({"params": {"embedding": t}}, i),
    )


def lookups(x: Input) -> Work:
    size = 2 * x.rows
    ids = x.ids(size, x.rows, ignored=0.2)
    return with_table("EmbedID", ids, x.normal(size, x.width), embed_id.take_and_where)


def bags(x: Input) -> Work:
    size = 2 * x.rows
    ids = x.ids(size, -(-x.rows // 13), 13, ignored=0.2)
    return with_table(
        "EmbedBag", ids, x.normal(size, x.width), embed_bag.gather_and_sum, mode="sum"
    )


def masked_steps(x: Input) -> Work:
    padding = draw_ids("uniform", 3, x.rows, 1)[0] == 0
    return Work(
        None,
        jnp.where(padding, -1, x.normal(x.rows, x.width)),
        lambda _, v: masking.any_and_where(v, -1),
        lambda _, v: jaxroute.masking(v, -1, axis=-1),
        lambda _, v: N.Masking(-1, axis=-1)(v),
        lambda _, v: L.Masking(-1, axis=-1).apply({}, v),
    )


def masks(x: Input) -> Work:
    return Work(
        None,
        masked_steps(x).data,
        lambda _, v: v[..., 0] * (v != -1).any(-1),
        lambda _, v: v[..., 0] * jaxroute.compute_mask(v, -1, axis=-1),
    )


def entries(x: Input) -> Work:
    return Work(
        x.ids(5),
        [x.normal(x.rows // 2, x.width) for _ in range(5)],
        lambda i, table: lax.select_n(i, *table),
        lambda i, table: jaxroute.select_table(table, i),
        lambda i, table: N.SelectTable(i)(table),
        lambda i, table: L.SelectTable(i).apply({}, table),
    )


def parts(x: Input) -> Work:
    return Work(
        None,
        x.normal(7 * -(-x.rows // 7), x.width),
        lambda _, v: tuple(jnp.split(v, 7)),
        lambda _, v: jaxroute.unstack(v, 7),
        lambda _, v: N.Unstack(7)(v),
        lambda _, v: L.Unstack(7).apply({}, v),
    )


def padded_parts(x: Input) -> Work:
    def pad_and_join(_: None, parts: list[jax.Array]) -> jax.Array:
        return jnp.concatenate([jnp.pad(p, [(0, 0), (0, x.width - p.shape[1])]) for p in parts])

    data = [x.normal(x.rows // 3, x.width - less) for less in (0, 1, 0)]
    return Work(None, data, pad_and_join, lambda _, p: jaxroute.stack(p, pad_value=0))


def candidates(x: Input) -> Work:
    return Work(
        x.ids(9, x.rows // 3),
        [x.normal(x.rows // 3, x.width) for _ in range(9)],
        multiplex.chain_of_wheres,
        jaxroute.multiplex,
        lambda i, c: N.Multiplex()(i, c),
        lambda i, c: L.Multiplex().apply({}, i, c),
    )


def experts(x: Input) -> Work:
    rows, dense = min(x.rows, 40_000), {"use_bias": False, "param_dtype": x.dtype}

    def run_all(ids: jax.Array, data: Any) -> jax.Array:
        return multiplex.chain_of_wheres(ids, [data[1] @ w for w in data[0]])

    def in_nnx(ids: jax.Array, data: Any) -> jax.Array:
        layer = N.Experts(lambda r: nnx.Linear(x.width, 48, rngs=r, **dense), 7, rngs=nnx.Rngs(0))
        layer.experts.kernel.set_value(data[0])
        return layer(ids, data[1])

    layer = L.Experts(lambda: linen.Dense(48, **dense), 7)
    return Work(
        x.ids(7, rows),
        (x.normal(7, x.width, 48), x.normal(rows, x.width)),
        run_all,
        lambda i, data: jaxroute.route(i, lambda w, row: row @ w, *data),
        in_nnx,
        lambda i, data: layer.apply({"params": {"experts": {"kernel": data[0]}}}, i, data[1]),
    )


def branches(x: Input) -> Work:
    ids, (stacked, rows), *_ = experts(x)
    return Work(
        ids,
        (list(stacked), rows),
        lambda i, data: multiplex.chain_of_wheres(i, [data[1] @ w for w in data[0]]),
        lambda i, data: jaxroute.switch_rows(i, [lambda r, w=w: r @ w for w in data[0]], data[1]),
    )


def sequences(x: Input) -> Work:
    time = min(x.rows, 37)
    batch, hidden = x.rows // time, 48
    mask = (
        draw_ids("uniform", 3, batch, time)[0] == 0
        if x.law != "equal"
        else jnp.ones((batch, time), bool)
    )
    init = jnp.zeros((batch, hidden), x.dtype)
    options = {
        "dtype": x.dtype,
        "param_dtype": x.dtype,
        "recurrent_kernel_init": nnx.initializers.zeros,
    }

    def cell(weights: Any, carry: jax.Array, row: jax.Array) -> Any:
        return (jnp.tanh(row @ weights[0] + carry @ weights[1]),) * 2

    def scan_and_select(mask: jax.Array, data: Any) -> jax.Array:
        def step(carry: jax.Array, inputs: Any) -> Any:
            new, kept = cell(data[0], carry, inputs[0])[0], inputs[1][:, None]
            return jnp.where(kept, new, carry), jnp.where(kept, new, 0)

        return lax.scan(step, init, (data[1].swapaxes(0, 1), mask.T))[1].swapaxes(0, 1)

    def in_nnx(mask: jax.Array, data: Any) -> jax.Array:
        simple = nnx.SimpleCell(x.width, hidden, rngs=nnx.Rngs(0), **options)
        simple.dense_i.kernel.set_value(data[0][0])
        simple.dense_h.kernel.set_value(data[0][1])
        return N.MaskedRNN(simple)(data[1], mask=mask)

    def in_linen(mask: jax.Array, data: Any) -> jax.Array:
        params = {"i": {"kernel": data[0][0], "bias": init[0]}, "h": {"kernel": data[0][1]}}
        layer = L.MaskedRNN(linen.SimpleCell(hidden, **options))
        return layer.apply({"params": {"cell": params}}, data[1], mask=mask)

    weights = x.normal(x.width, hidden) / x.width, x.normal(hidden, hidden) / hidden
    return Work(
        mask,
        (weights, x.normal(batch, time, x.width)),
        scan_and_select,
        lambda mask, data: jaxroute.masked_scan(partial(cell, data[0]), init, data[1], mask)[1],
        in_nnx,
        in_linen,
    )


OPS = {
    "embed_id": lookups,
    "embed_bag": bags,
    "masking": masked_steps,
    "compute_mask": masks,
    "select_table": entries,
    "unstack": parts,
    "stack": padded_parts,
    "multiplex": candidates,
    "route": experts,
    "switch_rows": branches,
    "masked_scan": sequences,
}


def through(interface: str, op: Op, work: Work) -> Contender:
    ids, data = work.ids, work.data
    if interface in ("eager", "jit"):
        return (eager if interface == "eager" else jitted)(op, [(ids, data)])()
    if interface == "vmap":
        both = jax.tree.map(lambda x: jnp.stack([x, x]), data if ids is None else ids)
        axes, batch = ((None, 0), (ids, both)) if ids is None else ((0, None), (both, data))
        return jitted(jax.vmap(op, axes), [batch])()
    contender = jitted(forward_and_backward(op), [(ids, data, jax.jit(work.stock)(ids, data))])()
    # Stock JAX adds up bfloat16 gradients in bfloat16, which is no reference.
    is_exact = jax.tree.leaves(data)[0].dtype == jnp.float32
    return dataclasses.replace(contender, result=lambda out: out if is_exact else out[0])


def sparse_step(x: Input) -> Contest:
    size, tx = 10 * x.rows, optax.sgd(0.1, momentum=0.9)
    tables, batches = [x.normal(size, x.width)], draw_ids(x.law, size, x.rows // 2)
    ours = training.plain(tables, jaxroute.embed_id, sparse_adam.loss, sparse.lazy(tx), batches)
    dense = training.plain(
        tables, jaxroute.embed_id, sparse_adam.loss, tx, batches, jax.value_and_grad
    )
    return Contest(
        f"sparse step, {x.name}, jit", {"jaxroute": ours}, {"stock JAX": dense}, tolerance=0.02
    )


def contests() -> Iterator[Contest]:
    for shift, (name, make) in enumerate(OPS.items()):
        others = itertools.cycle(["eager", "jit", "vmap", "NNX", "Linen"])
        for x, other in zip(INPUTS, itertools.islice(others, shift, None), strict=False):
            work = make(x)
            forms = {"NNX": work.nnx, "Linen": work.linen}
            for interface in ("grad", other if forms.get(other, True) else "jit"):
                yield Contest(
                    f"{name}, {x.name}, {interface}",
                    {
                        "jaxroute": partial(
                            through, interface, forms.get(interface, work.function), work
                        )
                    },
                    {"stock JAX": partial(through, interface, work.stock, work)},
                    tolerance=1e-4 if x.dtype == jnp.float32 else 0.05,
                    burst_seconds=0.02,
                )
    yield from map(sparse_step, INPUTS)
