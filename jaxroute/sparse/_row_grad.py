"""The gradient of a table as ids and rows, and arithmetic on trees that hold it."""

import dataclasses
import operator
from collections.abc import Sequence
from functools import partial
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.random import define_prng_impl

from jaxroute._core.arrays import PyTree, accumulator_dtype, keep_rows
from jaxroute._core.ids import NOWHERE
from jaxroute._core.rows import add_rows
from jaxroute._core.sharding import replicate
from jaxroute.sparse._chunks import whole_chunks
from jaxroute.sparse._distinct import sum_duplicates


def _not_random(*_: Any) -> NoReturn:
    raise TypeError("RowGrad: its ids are not random keys.")


# Ids travel in a key dtype: it crosses jit, but has no arithmetic, so generic tree code can't take
# ids for numbers. JAX's error then shows this tag.
_ID_DTYPE = define_prng_impl(
    key_shape=(1,),
    seed=_not_random,
    split=_not_random,
    random_bits=_not_random,
    fold_in=_not_random,
    name="jaxroute_row_ids",
    tag="RowGrad ids: use jaxroute.sparse.add or global_norm, and put optax steps inside lazy",
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class RowGrad:
    """The touched rows of a table's gradient, or of its update.

    It can be added to another RowGrad or to an array of the table's shape, and scaled by a scalar.
    Any other arithmetic, and `jax.tree.map` of arithmetic, raises.

    Attributes:
      rows: One summed row for each of `ids`, and zeros in the spare slots.
      shape: The table's shape.
    """

    _sealed_ids: jax.Array
    rows: jax.Array
    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    _slots: int = dataclasses.field(metadata={"static": True})

    # Makes NumPy leave `array + row_grad` to `__radd__`.
    __array_ufunc__ = None

    @property
    def ids(self) -> jax.Array:
        """The distinct touched ids, in no set order, then -1 in the spare slots."""
        if self._sealed_ids.shape != (self._slots,):
            raise ValueError(
                "RowGrad: this one was stacked or concatenated from several, by vmap, scan or "
                "shard_map. Differentiate the combined loss, or use jaxroute.sparse.add."
            )
        # Stored plus one, so that `zeros_like` of a RowGrad touches no row.
        return jax.random.key_data(self._sealed_ids)[:, 0].astype(jnp.int32) - 1

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the rows."""
        return self.rows.dtype

    def todense(self) -> jax.Array:
        """The array that this stands for, as large as the table."""
        return self + jnp.zeros(self.shape, self.dtype)

    def __add__(self, other: Any) -> Any:
        if isinstance(other, int) and other == 0:
            return self
        if getattr(other, "shape", None) != self.shape:
            raise ValueError(
                f"RowGrad: can't add one of shape {self.shape} and a value of shape "
                f"{np.shape(other)}. Add a RowGrad or an array of the same shape."
            )
        if isinstance(other, RowGrad):
            lookups = [(self.ids, self.rows), (other.ids, other.rows)]
            return from_lookups(lookups, self.shape, jnp.result_type(self.dtype, other.dtype))
        table = jnp.asarray(other)
        return add_rows(table, self.ids, self.rows.astype(table.dtype))

    __radd__ = __add__

    def __mul__(self, factor: Any) -> "RowGrad":
        return self._scaled(operator.mul, factor)

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> "RowGrad":
        return self._scaled(operator.truediv, divisor)

    def __neg__(self) -> "RowGrad":
        return self * -1

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def _scaled(self, scale: Any, scalar: Any) -> "RowGrad":
        if np.shape(scalar) != ():
            raise TypeError(
                f"RowGrad: only a scalar can scale it, got shape {np.shape(scalar)}. "
                "Use .todense() for anything else."
            )
        return dataclasses.replace(
            self, rows=keep_rows(self.ids != NOWHERE, scale(self.rows, scalar))
        )

    def __repr__(self) -> str:
        return f"RowGrad(shape={self.shape}, slots={self._slots})"


def is_row_grad(x: Any) -> bool:
    """For `is_leaf`."""
    return isinstance(x, RowGrad)


def _seal(ids: jax.Array) -> jax.Array:
    return jax.random.wrap_key_data((ids + 1).astype(jnp.uint32)[:, None], impl=_ID_DTYPE)


def with_ids(grad: RowGrad, ids: jax.Array) -> RowGrad:
    """The same rows with other ids."""
    return dataclasses.replace(grad, _sealed_ids=_seal(ids))


@partial(jax.jit, static_argnames=("shape", "dtype"))
def from_lookups(
    lookups: Sequence[tuple[jax.Array, jax.Array]], shape: tuple[int, ...], dtype: np.dtype
) -> RowGrad:
    """Sums `(ids, rows)` pairs by id. Every id but NOWHERE counts as touched."""
    wide = accumulator_dtype(np.dtype(dtype), *(rows.dtype for _, rows in lookups))
    # Lookups of nothing pad the count. XLA:CPU would copy a table to scatter a single row into it.
    count = sum(len(ids) for ids, _ in lookups)
    spare = whole_chunks(max(count, 2)) - count
    padding = jnp.full(spare, NOWHERE, jnp.int32), jnp.zeros((spare, *shape[1:]), wide)
    all_ids, all_rows = zip(*replicate([*lookups, padding]), strict=True)
    ids, rows = sum_duplicates(
        jnp.concatenate(all_ids),
        jnp.concatenate([rows.astype(wide) for rows in all_rows]),
        slots=min(count + spare, whole_chunks(max(shape[0], 2))),
    )
    return RowGrad(_seal(ids), rows.astype(dtype), shape, len(ids))


def add(grads: PyTree, more_grads: PyTree) -> PyTree:
    """Adds two trees of gradients, which may hold RowGrads.

    A sum has the slots of both terms, so it can't be the carry of a `lax.scan`.

    Example:
      >>> grad_of = grad(lambda params, ids: params["embedding"][ids].sum())
      >>> params = {"embedding": jnp.ones(3)}
      >>> total = add(grad_of(params, jnp.array([0])), grad_of(params, jnp.array([0, 2])))
      >>> total["embedding"].todense().tolist()
      [2.0, 0.0, 1.0]
    """
    return jax.tree.map(operator.add, grads, more_grads, is_leaf=is_row_grad)


def global_norm(grads: PyTree) -> jax.Array:
    """The L2 norm of a whole tree of gradients, which may hold RowGrads, in float32 or wider.

    Example:
      >>> params = {"embedding": jnp.ones(3)}
      >>> grads = grad(lambda p: p["embedding"][jnp.array([1, 1])].sum())(params)
      >>> global_norm(grads).item()
      2.0
    """
    leaves = [
        keep_rows(leaf.ids != NOWHERE, leaf.rows) if is_row_grad(leaf) else jnp.asarray(leaf)
        for leaf in jax.tree.leaves(grads, is_leaf=is_row_grad)
    ]
    wide = np.finfo(accumulator_dtype(*(leaf.dtype for leaf in leaves))).dtype
    squares = (jnp.square(abs(leaf).astype(wide)).sum() for leaf in leaves)
    return jnp.sqrt(sum(squares, jnp.zeros((), wide)))
