"""Small inputs, where dispatch is most of the cost."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

import jaxroute
from benchmarks.harness import Contest, eager, forward_and_backward, jitted
from benchmarks.inputs import draw_ids, normal
from benchmarks.suites import embed_id, masking, multiplex

Op = Callable[[Any, Any], Any]


def every_way(name: str, ours: Op, idiom: Op, ids: Any, data: Any) -> Iterator[Contest]:
    batch = (ids, data, jax.jit(idiom)(ids, data))
    for way, wrap, fns, args in [
        ("eager", eager, (ours, idiom), batch[:2]),
        ("jit", jitted, (ours, idiom), batch[:2]),
        ("eager f+b", eager, map(forward_and_backward, (ours, idiom)), batch),
        ("jit f+b", jitted, map(forward_and_backward, (ours, idiom)), batch),
    ]:
        first, second = (wrap(fn, [args]) for fn in fns)
        yield Contest(
            f"{name}, {way}", {"jaxroute": first}, {"stock JAX": second}, burst_seconds=0.02
        )


def contests() -> Iterator[Contest]:
    parts = [normal(8, 16) for _ in range(3)]
    ids = draw_ids("uniform", 100, 32, ignored=0.3)[0]
    yield from every_way("embed_id", embed_id.ours, embed_id.take_and_where, ids, normal(100, 16))
    yield from every_way(
        "masking",
        lambda _, x: jaxroute.masking(x),
        lambda _, x: masking.any_and_where(x, 0.0),
        None,
        normal(4, 8, 16),
    )
    yield from every_way(
        "select_table", lambda _, t: jaxroute.select_table(t, 1), lambda _, t: t[1], None, parts
    )
    yield from every_way(
        "unstack",
        lambda _, x: jaxroute.unstack(x, 3),
        lambda _, x: tuple(jnp.split(x, 3)),
        None,
        normal(24, 16),
    )
    yield from every_way(
        "stack", lambda _, p: jaxroute.stack(p), lambda _, p: jnp.concatenate(p), None, parts
    )
    ids = draw_ids("uniform", 3, 8)[0]
    yield from every_way("multiplex", jaxroute.multiplex, multiplex.stack_and_take, ids, parts)
