"""The table of ops that the suites of transforms and of sharding run over."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxroute
from tests import loops
from tests.helpers import normal

BATCH = 8


class Case(NamedTuple):
    """`op` and `loop` take (ids, rows, params). Rows, outputs and non-scalar ids are batched."""

    draw: Callable
    op: Callable
    loop: Callable
    core: bool = True
    form: str | None = None
    """The form of the primitives, which conftest.py sets for the whole of a test."""


def ids_below(rng, size, *shape):
    return rng.integers(-1, size, shape).astype(np.int32)


def _with_padding(keep, x, xp):
    # Padding is put in by the case, so that a finite difference doesn't unmask it.
    return xp.where(keep[..., None] >= 0, x, xp.asarray(-7, x.dtype))


def _masking_loop(ids, x, _):
    x = _with_padding(ids, x, np)
    return loops.keep_steps(loops.compute_mask(x, -7), x)


CASES = {
    "embed_id": Case(
        lambda r: (ids_below(r, 4, BATCH, 2), (), normal(r, 4, 4)),
        lambda ids, _, table: jaxroute.embed_id(ids, table, ignore_label=-1),
        lambda ids, _, table: loops.embed_id(ids, table, -1),
    ),
    "masking": Case(
        lambda r: (ids_below(r, 2, BATCH, 3), normal(r, BATCH, 3, 2), ()),
        lambda ids, x, _: jaxroute.masking(_with_padding(ids, x, jnp), -7),
        _masking_loop,
    ),
    "select_table_static": Case(
        lambda r: ((), [normal(r, BATCH), {"a": normal(r, BATCH, 2)}], ()),
        lambda _, table, __: jaxroute.select_table(table, -1),
        lambda _, table, __: table[-1],
    ),
    "select_table_traced": Case(
        lambda r: (ids_below(r, 3), [{"a": normal(r, BATCH, 2)} for _ in range(3)], ()),
        lambda index, table, _: jaxroute.select_table(table, index),
        lambda index, table, _: table[index],
    ),
    "unstack": Case(
        lambda r: ((), normal(r, BATCH, 6), ()),
        lambda _, x, __: jaxroute.unstack(x, 3, axis=1),
        lambda _, x, __: tuple(np.split(x, 3, 1)),
    ),
    "unstack_static_part": Case(
        lambda r: ((), normal(r, BATCH, 6), ()),
        lambda _, x, __: jaxroute.unstack(x, 3, index=1, axis=1),
        lambda _, x, __: np.split(x, 3, 1)[1],
    ),
    "unstack_traced_part": Case(
        lambda r: (ids_below(r, 3), normal(r, BATCH, 6), ()),
        lambda index, x, _: jaxroute.unstack(x, 3, index=index, axis=-1),
        lambda index, x, _: np.split(x, 3, 1)[index],
    ),
    "stack": Case(
        lambda r: ((), [normal(r, BATCH, 1, 2), normal(r, BATCH, 1, 3)], ()),
        lambda _, parts, __: jaxroute.stack(parts, axis=1, pad_value=0.5),
        lambda _, parts, __: loops.stack(parts, 1, 0.5),
    ),
    "multiplex": Case(
        lambda r: (ids_below(r, 3, BATCH), [normal(r, BATCH, 2) for _ in range(3)], ()),
        lambda ids, candidates, _: jaxroute.multiplex(ids, candidates, ignore_label=-1),
        lambda ids, candidates, _: loops.multiplex(ids, candidates, -1),
    ),
    "multiplex_stacked": Case(
        lambda r: (ids_below(r, 3, BATCH), normal(r, BATCH, 3, 2), ()),
        lambda ids, x, _: jaxroute.multiplex(ids, jnp.swapaxes(x, 0, 1), ignore_label=-1),
        lambda ids, x, _: loops.multiplex(ids, x.swapaxes(0, 1), -1),
    ),
    "embed_bag": Case(
        lambda r: (
            ids_below(r, 4, BATCH, 3),
            r.uniform(0.5, 2, (BATCH, 3)).astype("f"),
            normal(r, 4, 2),
        ),
        lambda ids, weights, table: jaxroute.embed_bag(
            ids, table, weights=weights, ignore_label=-1
        ),
        lambda ids, weights, table: loops.embed_bag(ids, table, "mean", weights, -1),
        core=False,
    ),
    "embed_bag_offsets": Case(
        lambda r: (ids_below(r, 4, BATCH, 3), (), normal(r, 4, 2)),
        lambda ids, _, table: jaxroute.embed_bag(
            ids.ravel(), table, mode="max", offsets=jnp.arange(ids.shape[0]) * 3, ignore_label=-1
        ),
        lambda ids, _, table: loops.embed_bag(ids, table, "max", None, -1),
        core=False,
    ),
    "route": Case(
        lambda r: (
            ids_below(r, 4, BATCH, 2),
            (normal(r, BATCH, 2), normal(r, BATCH, 2)),
            normal(r, 4, 2, 2),
        ),
        (
            lambda ids, rows, w: jaxroute.route(
                ids, lambda w, x: jnp.tanh(x @ w), w, rows[0], weights=rows[1], ignore_label=-1
            )
        ),
        lambda ids, rows, w: loops.route(ids, lambda w, x: np.tanh(x @ w), w, *rows),
        core=False,
    ),
    "switch_rows": Case(
        lambda r: (ids_below(r, 2, BATCH), normal(r, BATCH, 2), normal(r, 2, 2)),
        (
            lambda ids, x, w: jaxroute.switch_rows(
                ids, [lambda v: v @ w, jnp.sin], x, ignore_label=-1
            )
        ),
        lambda ids, x, w: loops.route(ids, lambda f, v: f(v), [lambda v: v @ w, np.sin], x),
        core=False,
    ),
    "masked_scan": Case(
        lambda r: (
            ids_below(r, 2, BATCH, 3),
            (normal(r, BATCH, 2), normal(r, BATCH, 3, 2)),
            normal(r, 2, 2),
        ),
        (
            lambda ids, rows, w: jaxroute.masked_scan(
                lambda c, x: (jnp.tanh(c @ w + x),) * 2, *rows, ids >= 0
            )
        ),
        lambda ids, rows, w: loops.masked_scan(
            lambda c, x: (np.tanh(c @ w + x),) * 2, *rows, ids >= 0
        ),
        core=False,
    ),
}

CASES |= {
    f"{name}_kernel": CASES[name]._replace(core=False, form="kernel")
    for name in ("embed_id", "embed_bag", "embed_bag_offsets", "route")
}
for name in ("route", "switch_rows", "masked_scan"):
    CASES[name] = CASES[name]._replace(form="portable" if name == "route" else "tiled")

every_float64_case = pytest.mark.parametrize(
    "case", [pytest.param(case, id=name) for name, case in CASES.items() if case.form != "kernel"]
)
"""Kernels take no float64, so their cases would only repeat the others."""
every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def inputs(case, seed=0):
    """Returns (ids, data), where data is the differentiable pair (rows, params)."""
    ids, rows, params = case.draw(np.random.default_rng(seed))
    return ids, (rows, params)


def loss_of(case):
    """A scalar of the op that is not linear, so that second derivatives don't vanish."""
    return lambda ids, data: sum(jnp.sin(y).sum() for y in jax.tree.leaves(case.op(ids, *data)))


def loop_gradient(case, ids, data, step=1e-6):
    """The gradient of `loss_of`, by central differences of the NumPy loop in float64."""
    data = jax.tree.map(lambda x: np.array(x, np.float64), data)
    gradient = jax.tree.map(np.zeros_like, data)

    def loss():
        return sum(np.sin(y).sum() for y in jax.tree.leaves(case.loop(ids, *data)))

    for leaf, slope in zip(jax.tree.leaves(data), jax.tree.leaves(gradient), strict=True):
        for position in np.ndindex(leaf.shape):
            centre = leaf[position]
            for sign in (1, -1):
                leaf[position] = centre + sign * step
                slope[position] += sign * loss() / (2 * step)
            leaf[position] = centre
    return gradient
