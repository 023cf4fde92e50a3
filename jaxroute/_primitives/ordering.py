"""What it takes for XLA to update a donated table in place, instead of copying it."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import batching, mlir

from jaxroute._core.arrays import PyTree
from jaxroute._mesh.sharding import partitioned, varying_axes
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


def _tie_on_cpu(flag: jax.Array, *results: jax.Array) -> list[jax.Array]:
    # The CPU compiler drops barriers before it places copies. So the flag comes out of a loop that
    # reads the results, and never turns. Anything but a loop would be fused away.
    numbers = [
        leaf
        for leaf in results
        if jnp.issubdtype(leaf.dtype, jnp.number)
        and leaf.size != 0
        and varying_axes(leaf) <= varying_axes(flag)
    ]

    def is_never_true(flag: jax.Array) -> jax.Array:
        firsts = [partitioned(lambda x: x[(0,) * x.ndim], (), leaf).real for leaf in numbers]
        return (jnp.stack([False, *((x != x) & (x == x) for x in firsts)]).any() & ~flag).any()

    return [lax.while_loop(is_never_true, lambda flag: flag | True, flag), *results]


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
