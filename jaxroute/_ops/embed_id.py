"""Embedding lookup with an ignore label."""

from functools import partial

import jax
import numpy as np
from jax.typing import DTypeLike

from jaxroute._core.arrays import ArrayInput, as_array
from jaxroute._core.derivatives import with_rule
from jaxroute._core.ids import Ids, check_ids
from jaxroute._core.jaxprs import is_computed
from jaxroute._core.options import row_dtype
from jaxroute._mesh.sharding import without_reduced
from jaxroute._mesh.tables import spread_runs, sum_runs
from jaxroute._primitives.runs import Runs


def embed_id(
    ids: ArrayInput,
    table: ArrayInput,
    *,
    ignore_label: int | None = None,
    dtype: DTypeLike | None = None,
) -> jax.Array:
    """Looks up rows of a table: `out[...] = table[ids[...]]`.

    The gradient adds the cotangents of duplicate ids, in float32 or wider. Negative ids never
    wrap. A bad id raises `IndexError` if it is concrete; traced, it gives a row of NaN and trains
    nothing.

    Args:
      ids: Integers of any shape and dtype.
      table: `[rows, ...]`, of rank 1 or more.
      ignore_label: Any integer. Its output is zero and it trains nothing.
      dtype: What the looked-up rows are cast to. The table is never cast.

    Returns:
      An array of shape `ids.shape + table.shape[1:]`.

    Example:
      >>> table = jnp.array([[1., 2.], [3., 4.], [5., 6.]])
      >>> embed_id([2, -1], table, ignore_label=-1).tolist()
      [[5.0, 6.0], [0.0, 0.0]]
    """
    table = check_table("embed_id", table)
    checked = check_ids("embed_id", ids, table.shape[0], ignore_label, of="table rows")
    return _embed_id(checked, table, row_dtype("embed_id", dtype, table), is_computed(table))


def check_table(op: str, table: ArrayInput) -> jax.Array:
    """Converts a table that is about to be looked up."""
    table = as_array(op, "table", table)
    if table.ndim == 0:
        raise ValueError(f"{op}: table is a scalar, but needs the shape [rows, ...].")
    return without_reduced(table)


@partial(jax.jit, static_argnames=("dtype", "computed"))
@jax.named_scope("embed_id")
def _embed_id(ids: Ids, table: jax.Array, dtype: np.dtype, computed: bool) -> jax.Array:
    each_alone = Runs(ids.row_index(table.shape[0])[..., None])
    forward = partial(sum_runs, dtype=dtype, mark_bad=True, rows_are_computed=computed)
    return with_rule(forward, _backward, each_alone, table)


def _backward(runs: Runs, table: jax.Array, cotangent: jax.Array) -> jax.Array:
    return spread_runs(runs, cotangent, like=table)
