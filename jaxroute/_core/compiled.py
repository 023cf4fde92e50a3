"""Eager calls that compile once, although they run a user's function that may have changed."""

import dataclasses
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np

from jaxroute._core.arrays import PyTree
from jaxroute._core.jaxprs import Equation, called_jaxpr, is_jaxpr, open_jaxpr, walk


def call_compiled(fn: Callable[..., PyTree], *args: PyTree) -> PyTree:
    """`fn(*args)`. An eager call is traced every time, and compiled once for each distinct trace.

    `jax.jit(fn)` would miss a change to what `fn` closes over, or compile on every call.
    """
    leaves = jax.tree.leaves(args)
    if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
        return fn(*args)
    closed, result_types = jax.make_jaxpr(lambda *args: fn(*args), return_shape=True)(*args)
    jaxpr, constants = open_jaxpr(closed)
    if any(isinstance(constant, jax.core.Tracer) for constant in constants):
        return fn(*args)
    results = _run(_Trace(_fingerprint(closed, by_value=False), jaxpr), constants, leaves)
    return jax.tree.structure(result_types).unflatten(results)


@dataclasses.dataclass(frozen=True)
class _Trace:
    fingerprint: Hashable
    jaxpr: Any = dataclasses.field(compare=False)


@partial(jax.jit, static_argnums=0)
def _run(trace: _Trace, constants: list[Any], args: list[Any]) -> list[Any]:
    return jax.core.eval_jaxpr(trace.jaxpr, constants, *args)


def _fingerprint(closed: Any, by_value: bool = True) -> Hashable:
    """Equal for jaxprs that compute the same, though their derivatives may differ."""
    jaxpr, constants = open_jaxpr(closed)
    entries: list[Hashable] = [var.aval for var in jaxpr.invars]
    handed_in = set() if by_value else set(map(id, constants))

    def add(entry: Hashable) -> int:
        entries.append(entry)
        return len(entries) - 1

    def constant(value: Any, aval: Any) -> int:
        return add((aval, None if id(value) in handed_in else _key(value)))

    def apply(eqn: Equation, operands: list[int]) -> list[int]:
        if body := called_jaxpr(eqn, drop_rules=True):
            inner = _fingerprint(body)
            # What differs between two such calls is only the objects that hold their rules.
            number = add((eqn.primitive, inner, *operands))
        else:
            number = add((eqn.primitive, eqn.ctx, _key(tuple(eqn.params.items())), *operands))
        return [add((number, var.aval)) for var in eqn.outvars]

    results = walk(closed, range(len(entries)), apply, constant)
    return tuple(entries), tuple(results)


def _key(x: Any) -> Hashable:
    if is_jaxpr(x):
        return _fingerprint(x)
    if isinstance(x, tuple | list):
        return type(x), *map(_key, x)
    if isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        return _key(jax.random.key_data(x))
    if isinstance(x, float | complex | np.generic | np.ndarray | jax.Array):
        return np.asarray(x).dtype, np.asarray(x).tobytes()
    if dataclasses.is_dataclass(x) and type(x).__module__.startswith("jaxroute."):
        return _key(list(vars(x).values()))
    return x
