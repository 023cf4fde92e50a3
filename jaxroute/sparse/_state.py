"""What `lazy` keeps beside an optimizer's own state. Checkpoints hold these names."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxroute._core.arrays import PyTree, accumulator_dtype

# Where a step's decay leaves nothing, the product drops by this power of two instead of to zero.
_VANISHED = -200


class Product(NamedTuple):
    """`mantissa * 2**exponent`, which neither underflows nor loses digits in a long run."""

    mantissa: jax.Array
    exponent: jax.Array

    def times_one_plus(self, slope: jax.Array) -> "Product":
        """Rounded as a weight is in dense training."""
        product = self.mantissa + self.mantissa * slope
        mantissa, shift = jnp.frexp(product)
        return Product(
            jnp.where(product == 0, 1, mantissa),
            self.exponent + jnp.where(product == 0, _VANISHED, shift),
        )

    def over(self, other: "Product") -> jax.Array:
        """The ratio of the two, as a float."""
        shift = (self.exponent - other.exponent).astype(self.mantissa.dtype)
        return self.mantissa / other.mantissa * jnp.exp2(shift)


class DecayClock(NamedTuple):
    """The product of a parameter's decay factors so far, and at each row's last touch."""

    now: Product
    at_last_touch: Product

    @classmethod
    def start(cls, parameter: Any) -> "DecayClock":
        """A clock on which no row owes any decay."""
        now = Product(jnp.ones((), real_accumulator_dtype(parameter)), jnp.zeros((), jnp.int32))
        return cls(now, Product(*(one_for_each_row(parameter, x, x.dtype) for x in now)))


class LazyState(NamedTuple):
    """The state of `lazy(tx)` when a parameter decays, or is narrower than float32."""

    inner_state: PyTree
    """The state of `tx`, as if every parameter were float32 or wider."""
    rounding_step: Any
    """A count that seeds stochastic rounding, or None."""
    decay: PyTree
    """Like the parameters, with a DecayClock or None for each; or None."""


def real_accumulator_dtype(x: Any) -> np.dtype:
    """The dtype of a sum of squares of `x`."""
    return np.finfo(accumulator_dtype(jnp.result_type(x))).dtype


def one_for_each_row(table: Any, value: Any, dtype: Any) -> jax.Array:
    """`[rows]`, split over devices as the table's rows are."""
    return jnp.full_like(jnp.sum(table, tuple(range(1, table.ndim))), value, dtype)


def own_parts(state: PyTree) -> LazyState:
    """Any state of `lazy` as a LazyState."""
    return state if isinstance(state, LazyState) else LazyState(state, None, None)
