"""Random numbers that depend on a row's own key alone.

Under vmap, JAX draws for all `rbg` keys from the first one. A row's noise would then repeat
whenever the first row is padding. Threefry has no such shortcut, so it does the drawing instead.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import primitives
from jax.extend.random import threefry_2x32

from jaxroute._core.jaxprs import Equation, all_equations, bind, is_jaxpr, open_jaxpr, walk

_DRAWS_BY_GENERATOR = {
    "rbg": {primitives.random_bits_p},
    "unsafe_rbg": {
        primitives.random_bits_p,
        primitives.random_split_p,
        primitives.random_fold_in_p,
    },
}
_ALL_DRAWS = set().union(*_DRAWS_BY_GENERATOR.values())


def _reads_first_key(eqn: Equation) -> bool:
    return eqn.primitive in _ALL_DRAWS and any(
        eqn.primitive in draws and eqn.invars[0].aval.dtype == jax.random.key_dtype(generator)
        for generator, draws in _DRAWS_BY_GENERATOR.items()
    )


def draws_from_first_key(jaxpr: Any) -> bool:
    """Whether a vmap of this jaxpr would mix the keys of its rows."""
    return any(map(_reads_first_key, all_equations(jaxpr)))


def bind_with_own_keys(eqn: Equation, operands: list[Any]) -> list[Any]:
    """Runs one equation, in a form whose vmap keeps the rows' keys apart."""
    if not _reads_first_key(eqn):
        rewritten = {name: _rewritten(param) for name, param in eqn.params.items()}
        return bind(eqn, operands, **rewritten)
    key, *others = operands
    halve = jnp.vectorize(lambda words: threefry_2x32(words[:2], words[2:]), signature="(4)->(2)")
    threefry = jax.random.wrap_key_data(halve(jax.random.key_data(key)), impl="threefry2x32")
    (result,) = bind(eqn, [threefry, *others])
    if eqn.primitive is primitives.random_bits_p:
        return [result]
    words = jnp.concatenate([jax.random.key_data(result)] * 2, axis=-1)
    return [jax.random.wrap_key_data(words, impl=jax.random.key_impl(key))]


def _rewritten(param: Any) -> Any:
    if type(param) is tuple:
        return tuple(map(_rewritten, param))
    if not is_jaxpr(param) or not draws_from_first_key(param):
        return param
    types = [var.aval for var in open_jaxpr(param)[0].invars]
    closed = jax.make_jaxpr(lambda *args: walk(param, args, bind_with_own_keys))(*types)
    return closed if hasattr(param, "consts") else closed.jaxpr
