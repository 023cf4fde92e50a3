"""Random numbers that depend on a row's own key alone.

Under vmap, JAX draws for all `rbg` keys from the first one. A row's noise would then repeat
whenever the first row is padding. Threefry has no such shortcut, so it does the drawing instead.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import primitives
from jax.extend.random import threefry_2x32

from jaxroute._core.jaxprs import Equation, Jaxpr, bind, replace_equations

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


def with_own_keys(jaxpr: Jaxpr) -> Jaxpr:
    """The same function of one row, in a form whose vmap keeps the rows' keys apart."""
    return replace_equations(jaxpr, _reads_first_key, _draw_with_threefry)


def _draw_with_threefry(eqn: Equation, operands: list[Any]) -> list[Any]:
    key, *others = operands
    halve = jnp.vectorize(lambda words: threefry_2x32(words[:2], words[2:]), signature="(4)->(2)")
    threefry = jax.random.wrap_key_data(halve(jax.random.key_data(key)), impl="threefry2x32")
    (result,) = bind(eqn, [threefry, *others])
    if eqn.primitive is primitives.random_bits_p:
        return [result]
    words = jnp.concatenate([jax.random.key_data(result)] * 2, axis=-1)
    return [jax.random.wrap_key_data(words, impl=jax.random.key_impl(key))]
