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
from jaxroute._core.jaxprs import Equation, Jaxpr, bind, called_jaxpr, is_jaxpr, open_jaxpr, walk

Rules = frozenset[str] | None
"""None if custom derivatives don't count. Otherwise, those whose own derivative is being read."""

# Most bodies come from jit's cache, so the same ones turn up in trace after trace.
_bodies: weakref.WeakKeyDictionary[Jaxpr, dict[Rules, Hashable]] = weakref.WeakKeyDictionary()


class _UnknowableError(Exception):
    """What the function does depends on a tracer, or on a rule that can't be traced."""


def fingerprint(jaxpr: Jaxpr, *, with_rules: bool) -> Hashable | None:
    """Equal for jaxprs that compute the same. `with_rules`, their derivatives are the same too."""
    try:
        return with_rules, _fingerprint(jaxpr, frozenset() if with_rules else None)
    except _UnknowableError:
        return None


def _fingerprint(jaxpr: Jaxpr, rules: Rules) -> Hashable:
    entries: list[Hashable] = [var.aval for var in jaxpr.invars]

    def add(entry: Hashable) -> int:
        entries.append(entry)
        return len(entries) - 1

    def apply(eqn: Equation, operands: list[int]) -> list[int]:
        if not called_jaxpr(eqn) and (body := called_jaxpr(eqn, drop_rules=True)):
            # The objects that hold the rules differ from trace to trace, whatever the rules do.
            # A rule often calls its own function, so each is read only once.
            name = open_jaxpr(body)[0].debug_info.func_src_info
            is_read = rules is not None and name not in rules
            meaning = (
                _key(body, rules),
                is_read and _derivative(eqn, frozenset({name, *(rules or ())})),
            )
        else:
            meaning = _key(tuple(eqn.params.items()), rules)
        number = add((eqn.primitive, eqn.ctx, meaning, *operands))
        return [add((number, var.aval)) for var in eqn.outvars]

    results = walk(jaxpr, range(len(entries)), apply, lambda x, aval: add((aval, _key(x, rules))))
    return tuple(entries), tuple(results)


def _derivative(eqn: Equation, rules: Rules) -> Hashable:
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
    except Exception as error:
        # A rule may refuse to run, which is an error only once the caller differentiates.
        raise _UnknowableError from error
    return _fingerprint(traced, rules)


def _key(x: Any, rules: Rules) -> Hashable:
    if is_jaxpr(x):
        known = _bodies.setdefault(x, {})
        if rules not in known:
            known[rules] = _fingerprint(x, rules)
        return known[rules]
    if isinstance(x, tuple | list):
        return type(x), *(_key(each, rules) for each in x)
    if isinstance(x, jax.core.Tracer):
        raise _UnknowableError
    if isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        return _key(jax.random.key_data(x), rules)
    if isinstance(x, float | complex | np.generic | np.ndarray | jax.Array):
        return np.asarray(x).dtype, np.asarray(x).tobytes()
    if dataclasses.is_dataclass(x) and type(x).__module__.startswith("jaxroute."):
        return _key(list(vars(x).values()), rules)
    return x
