"""Code that one of JAX's transforms must not look into."""

from collections.abc import Callable
from typing import Any

import jax
from jax.custom_batching import custom_vmap

from jaxroute._core.jaxprs import walk, with_constants_as_inputs
from jaxroute._primitives.forms import new_primitive


@custom_vmap
def greatest_of_lanes(count: jax.Array) -> jax.Array:
    """One count for all lanes of a vmap, under which a branch or a loop then stays one."""
    return count


greatest_of_lanes.def_vmap(lambda _, __, count: (greatest_of_lanes(count.max(initial=0)), False))


def unchecked(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, hidden from checkify, which fails at a `shard_map` once it has added any check."""

    def run(*args: Any) -> Any:
        closed, types = jax.make_jaxpr(fn, return_shape=True)(*args)
        operands, body = [*closed.consts, *jax.tree.leaves(args)], with_constants_as_inputs(closed)
        return jax.tree.structure(types).unflatten(_unchecked.bind(*operands, body=body))

    return run


_unchecked = new_primitive("unchecked", lambda *operands, body: walk(body, operands))
_unchecked.def_abstract_eval(lambda *_, body: [var.aval for var in body.outvars])
