"""What it takes for XLA to update a donated table in place, instead of copying it."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import batching, mlir

from jaxroute._core.arrays import PyTree
from jaxroute._core.sharding import partitioned, varying_axes
from jaxroute._primitives.forms import new_primitive, prune_with


def wait_for(flag: jax.Array, results: PyTree) -> tuple[jax.Array, PyTree]:
    """Returns its arguments, such that whatever uses the boolean `flag` waits for the results.

    XLA copies a table unless it can prove that every read precedes the write, and a read that only
    feeds the loss, say, is unordered. A result that the program never uses is still not computed.
    """
    leaves, structure = jax.tree.flatten(results)
    flag, *leaves = _wait_for.bind(flag, *leaves)
    return flag, structure.unflatten(leaves)


def _barrier(*operands: jax.Array) -> list[jax.Array]:
    return lax.optimization_barrier(list(operands))


def _tie_on_cpu(*operands: jax.Array) -> list[jax.Array]:
    # The CPU compiler drops barriers before it places copies. So the flag also depends on a test of
    # the results that is never true.
    flag, *results = _barrier(*operands)
    firsts = [
        partitioned(lambda x: x[(0,) * x.ndim], (), leaf).real.astype(jnp.float32)
        for leaf in results
        if jnp.issubdtype(leaf.dtype, jnp.number)
        and leaf.size != 0
        and varying_axes(leaf) <= varying_axes(flag)
    ]
    never = jnp.stack([False, *((x != x) & (x == x) for x in firsts)]).any()
    # XLA would repeat anything but a loop wherever the flag is used, table reads and all.
    return [
        lax.while_loop(lambda flag: (never & ~flag).any(), lambda flag: flag | True, flag),
        *results,
    ]


def _drop_unused(is_used: list[bool], eqn: Any) -> tuple[list[bool], Any]:
    kept = [True, *is_used[1:]]
    return kept, eqn.replace(
        invars=list(itertools.compress(eqn.invars, kept)),
        outvars=list(itertools.compress(eqn.outvars, kept)),
    )


_wait_for = new_primitive("wait_for", _barrier)
mlir.register_lowering(_wait_for, mlir.lower_fun(_tie_on_cpu), platform="cpu")
_wait_for.def_abstract_eval(lambda *types: types)
batching.primitive_batchers[_wait_for] = lambda xs, axes: (_wait_for.bind(*xs), axes)
prune_with(_wait_for, _drop_unused)
