"""The gradient of a table, or its update, as ids and rows."""

import dataclasses
import itertools
import operator
from typing import Any, Literal, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state
from jax.extend.random import define_prng_impl

from jaxroute._core.arrays import accumulator_dtype, is_static
from jaxroute._core.derivatives import needs_widening
from jaxroute._core.ids import NOWHERE
from jaxroute._mesh.sharding import AxisNames, replicate, shard_like
from jaxroute._mesh.tables import read_rows, row_axes
from jaxroute._mesh.updates import Unsummed, update_on_owners
from jaxroute._primitives.group import slot_count
from jaxroute._primitives.sum_runs import sum_runs
from jaxroute._primitives.update_rows import RowSums, Write, update_rows
from jaxroute.sparse._lookups import Lookups, concatenate, sums_by_id
from jaxroute.sparse._rounding import combine_seeds, round_stochastically

Stage = Literal["raw", "touched", "distinct"]
"""What is known of the ids: nothing; that all are touched; or also that none repeats."""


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
    tag="RowGrad ids: use jaxroute.sparse.add, pmean or global_norm, and put optax inside lazy",
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class RowGrad:
    """The touched rows of a table's gradient, or of its update.

    It can be added to another RowGrad or to an array of the table's shape, and scaled by a scalar.
    Any other arithmetic, and `jax.tree.map` of arithmetic, raises.

    Attributes:
      shape: The table's shape.
      dtype: The table's dtype. Sums are kept in float32 or wider until `rows` or `todense`.
    """

    # Equal ids are summed only on demand, so that an optimizer can sum and update in one pass.
    _sealed: Lookups
    _failed: jax.Array
    """`[1]`: whether the loss was NaN, which leaves every row untouched. Writes wait for it."""
    _seed: jax.Array | None
    """For rounding an update of a 16-bit table."""
    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    dtype: np.dtype = dataclasses.field(metadata={"static": True})
    _count: int = dataclasses.field(metadata={"static": True})
    _stage: Stage = dataclasses.field(metadata={"static": True})

    # Makes NumPy leave `array + row_grad` to `__radd__`.
    __array_ufunc__ = None

    @property
    def ids(self) -> jax.Array:
        """The distinct touched ids, in no set order, then -1 in the spare slots."""
        return _listed(self).ids

    @property
    def rows(self) -> jax.Array:
        """One summed row for each of `ids`, and zeros in the spare slots."""
        return _listed(self).values.astype(self.dtype)

    def todense(self) -> jax.Array:
        """The array that this stands for, as large as the table."""
        return _add_to(jnp.zeros(self.shape, self.dtype), dataclasses.replace(self, _seed=None))

    def __add__(self, other: Any) -> Any:
        if isinstance(other, int) and other == 0:
            return self
        if getattr(other, "shape", None) != self.shape:
            raise ValueError(
                f"RowGrad: can't add one of shape {self.shape} and a value of shape "
                f"{np.shape(other)}. Add a RowGrad or an array of the same shape."
            )
        if isinstance(other, RowGrad):
            return _add(self, other)
        table, trace, result = vars(self).get("_known_sum", (None, None, None))
        if other is table and trace == get_opaque_trace_state():
            return result
        return _add_to(jnp.asarray(other), self)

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
        dtype = jax.eval_shape(scale, jax.ShapeDtypeStruct((), self.dtype), scalar).dtype
        lookups = touched_lookups(self).widened(dtype)
        values = scale(lookups.values, jnp.asarray(scalar, lookups.values.dtype))
        return row_grad(
            lookups._replace(values=values),
            jax.ShapeDtypeStruct(self.shape, dtype),
            "distinct" if self._stage == "distinct" else "touched",
            self._failed,
            self._seed,
        )

    def __repr__(self) -> str:
        return f"RowGrad(shape={self.shape}, slots={slot_count(self._count, self.shape[0])})"


def is_row_grad(x: Any) -> bool:
    """For `is_leaf`."""
    return isinstance(x, RowGrad)


def row_grad(
    lookups: Lookups, like: Any, stage: Stage, failed: jax.Array, seed: jax.Array | None = None
) -> RowGrad:
    """The gradient that `lookups` make for the table `like`."""
    # Stored inverted, so that `zeros_like` of a RowGrad touches no row.
    bits = jax.lax.bitcast_convert_type(~lookups.ids, jnp.uint32)
    sealed = lookups._replace(ids=jax.random.wrap_key_data(bits[:, None], impl=_ID_DTYPE))
    return RowGrad(
        sealed, failed.reshape(1), seed, like.shape, np.dtype(like.dtype), bits.size, stage
    )


def has_failed(grad: RowGrad) -> jax.Array:
    """Whether the loss was NaN."""
    return grad._failed.any()


def remember_sum(update: RowGrad, table: jax.Array, result: jax.Array) -> None:
    """Makes `table + update` return `result`, for this very table and RowGrad object.

    That lets one kernel serve `tx.update` and `apply_updates`. A copy of either finds the same sum
    the long way, and whichever way goes unused is dead code. So does a sum inside a cond or a loop,
    which may need the old table too.
    """
    object.__setattr__(update, "_known_sum", (table, get_opaque_trace_state(), result))


def lookups_of(grad: RowGrad) -> Lookups:
    """The lookups as they are stored, whatever the stage, and even if the loss was NaN."""
    if grad._sealed.ids.shape != (grad._count,):
        raise ValueError(
            "RowGrad: this one was stacked or concatenated from several, by vmap, scan or "
            "shard_map. Differentiate the combined loss, or use jaxroute.sparse.add or psum."
        )
    bits = jax.random.key_data(grad._sealed.ids)[:, 0]
    return grad._sealed._replace(ids=~jax.lax.bitcast_convert_type(bits, jnp.int32))


def touched_lookups(grad: RowGrad) -> Lookups:
    """The lookups, with NOWHERE for all that touch no row."""
    lookups = lookups_of(grad).without_zeros() if grad._stage == "raw" else lookups_of(grad)
    return lookups._replace(ids=jnp.where(has_failed(grad), NOWHERE, lookups.ids))


def row_sums(grads: list[RowGrad], tables: list[Any]) -> list[RowSums | Unsummed]:
    """Groups the lookups of all tables at once, but for tables whose rows are split."""
    pairs = list(zip(grads, map(row_axes, tables), strict=True))
    pending = [grad for grad, axes in pairs if not axes and grad._stage != "distinct"]
    lookups, sizes = [replicate(lookups_of(g)) for g in pending], [g.shape[0] for g in pending]
    grouped = iter(sums_by_id(lookups, sizes) if pending else ())

    def sums(grad: RowGrad, axes: AxisNames) -> RowSums | Unsummed:
        if axes:
            lookups = touched_lookups(grad)
            return Unsummed(lookups.members, lookups.values, grad.shape[0], axes)
        if grad._stage != "distinct":
            return next(grouped)
        ids, values, *_ = replicate(lookups_of(grad))
        return RowSums(ids, None, values)

    return list(itertools.starmap(sums, pairs))


def update_touched(rule: Any, grad: RowGrad, sums: RowSums | Unsummed, *operands: Any) -> Any:
    """`update_rows` on the rows that `grad` touches. `sums` are its `row_sums`."""
    if isinstance(sums, Unsummed):
        return update_on_owners(rule, sums, *operands, skip_all=has_failed(grad))
    return update_rows(
        rule, sums, *operands, skip_all=has_failed(grad), skip_zeros=grad._stage == "raw"
    )


def write_for(table: Any) -> Write:
    """How `updated_row` is to be written."""
    return "set" if needs_widening(table) else "add"


def updated_row(id_: jax.Array, row: jax.Array, update: jax.Array, seed: Any) -> jax.Array:
    """What to write, as `write_for` says, to add `update` to a table's row."""
    if not needs_widening(row):
        return update.astype(row.dtype)
    total = row.astype(jnp.float32) + update.astype(jnp.float32)
    if seed is None:
        return total.astype(row.dtype)
    return round_stochastically(total, row.dtype, combine_seeds(seed, id_))


@jax.jit
def _add_to(table: jax.Array, grad: RowGrad) -> jax.Array:
    def rule(id_: jax.Array, total: jax.Array, rows: list[Any], seeds: list[Any]) -> list[Any]:
        return [updated_row(id_, rows[0], total, seeds[0] if seeds else None)]

    (sums,), seeds = row_sums([grad], [table]), jax.tree.leaves(grad._seed)
    return update_touched(rule, grad, sums, [table], [write_for(table)], seeds).tables[0]


def _summed(lookups: Lookups, size: int) -> Lookups:
    if axes := row_axes(lookups.ids):
        unsummed, never = Unsummed(lookups.members, lookups.values, size, axes), jnp.array(False)
        done = update_on_owners(lambda _, total, *__: [total], unsummed, [], [], skip_all=never)
        return Lookups(done.ids, done.per_slot[0])
    ((ids, runs, values),) = sums_by_id([lookups], [size])
    assert runs is not None
    return Lookups(ids, sum_runs(runs, values, accumulator_dtype(values.dtype)))


@jax.jit
def _merged(grad: RowGrad) -> Lookups:
    return _summed(touched_lookups(grad), grad.shape[0])


@jax.jit
def _listed(grad: RowGrad) -> Lookups:
    merged = _merged(grad)
    if not row_axes(merged.ids):
        return merged
    # Each device has its own spare slots, which belong at the end.
    order = shard_like(jnp.argsort(replicate(merged.ids) == NOWHERE), merged.ids)
    return jax.tree.map(lambda x: read_rows(x, order.astype(jnp.int32)), merged)


def summed_rows(grad: RowGrad) -> jax.Array:
    """`grad.rows` in any order, before they are rounded to the table's dtype."""
    return _merged(grad).values


@jax.jit
def _add(first: RowGrad, second: RowGrad) -> RowGrad:
    like = jax.ShapeDtypeStruct(first.shape, jnp.result_type(first.dtype, second.dtype))
    lookups = concatenate([touched_lookups(first), touched_lookups(second)], like)
    failed, seed = (
        first._failed | second._failed,
        second._seed if first._seed is None else first._seed,
    )
    # However many gradients are added up, the sum never outgrows the table.
    if is_static(lookups.ids.size, like.shape[0]) and lookups.ids.size > like.shape[0]:
        return row_grad(_summed(lookups, like.shape[0]), like, "distinct", failed, seed)
    return row_grad(lookups, like, "touched", failed, seed)
