"""Telling whether two traces are the same function, so that they can share a compilation."""

import dataclasses
import weakref
from collections.abc import Hashable
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np

from jaxroute._core.arrays import is_inexact
from jaxroute._core.jaxprs import Equation, Jaxpr, bind, called_jaxpr, is_jaxpr, walk

# Most bodies come from jit's cache, so the same ones turn up in trace after trace.
_known: dict[bool, Any] = {with_rules: weakref.WeakKeyDictionary() for with_rules in (False, True)}


def fingerprint(jaxpr: Jaxpr, *, with_rules: bool) -> Hashable:
    """Equal for jaxprs that compute the same. `with_rules`, their derivatives are the same too."""
    known = _known[with_rules]
    if jaxpr not in known:
        known[jaxpr] = _fingerprint(jaxpr, with_rules)
    return known[jaxpr]


def _fingerprint(jaxpr: Jaxpr, with_rules: bool) -> Hashable:
    entries: list[Hashable] = [var.aval for var in jaxpr.invars]

    def add(entry: Hashable) -> int:
        entries.append(entry)
        return len(entries) - 1

    def apply(eqn: Equation, operands: list[int]) -> list[int]:
        if not called_jaxpr(eqn) and (body := called_jaxpr(eqn, drop_rules=True)):
            # The objects that hold the rules differ from trace to trace, whatever the rules do.
            meaning = _key(body, with_rules), with_rules and _derivative(eqn)
        else:
            meaning = _key(tuple(eqn.params.items()), with_rules)
        number = add((eqn.primitive, eqn.ctx, meaning, *operands))
        return [add((number, var.aval)) for var in eqn.outvars]

    def constant(value: Any, aval: Any) -> int:
        return add((aval, _key(value, with_rules)))

    results = walk(jaxpr, range(len(entries)), apply, constant)
    return with_rules, tuple(entries), tuple(results)


def _derivative(eqn: Equation) -> Hashable:
    def pull_back(*operands: Any) -> Any:
        fixed = eqn.params.get("num_consts", 0)
        moving = {k: x for k, x in enumerate(operands) if k >= fixed and is_inexact(x)}

        def inexact_results(moving: dict[int, Any]) -> list[Any]:
            results = bind(eqn, [moving.get(k, x) for k, x in enumerate(operands)])
            return list(filter(is_inexact, results))

        results, pullback = jax.vjp(inexact_results, moving)
        return pullback(jax.lax.optimization_barrier(results))

    try:
        traced = jax.make_jaxpr(pull_back)(*(var.aval for var in eqn.invars))
    except Exception:
        # A rule may refuse to run, which is an error only once the caller differentiates.
        return object()
    return _fingerprint(traced, False)


def _key(x: Any, with_rules: bool) -> Hashable:
    if is_jaxpr(x):
        return fingerprint(x, with_rules=with_rules)
    if isinstance(x, tuple | list):
        return type(x), *(_key(each, with_rules) for each in x)
    if isinstance(x, jax.core.Tracer):
        return object()
    if isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        return _key(jax.random.key_data(x), with_rules)
    if isinstance(x, float | complex | np.generic | np.ndarray | jax.Array):
        return np.asarray(x).dtype, np.asarray(x).tobytes()
    if dataclasses.is_dataclass(x) and type(x).__module__.startswith("jaxroute."):
        return _key(list(vars(x).values()), with_rules)
    return x
