"""The weighted sum of the rows that each run names, and its transpose."""

import functools
import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters import ad, batching

from jaxroute._core.arrays import accumulator_dtype, is_static, per_row
from jaxroute._core.ids import NOWHERE, blank_rows
from jaxroute._mesh.sharding import axes_of, partitioned, vary_together
from jaxroute._primitives.forms import (
    KERNEL_FLOATS,
    Call,
    Move,
    batch_by_running,
    counts_as_large,
    may_use_kernel,
)
from jaxroute._primitives.group import transpose_runs
from jaxroute._primitives.rows import sum_rows_into, take_rows
from jaxroute._primitives.runs import Runs

Reduction = Literal["add", "max"]

# Below this many looked-up values, XLA's own code is as fast and needs no Numba.
LEAST_KERNEL_VALUES = 2**15
# XLA gathers and scatters narrower rows faster than a kernel does. It also scatters faster into a
# table that stays in the cache, unless the rows are wide.
LEAST_MOVED_WIDTH, LEAST_CACHED_WIDTH, MOST_CACHED_VALUES = 8, 48, 2**18
# This many gathers fuse into one pass over the result. More only lengthen compilation.
GATHERS_PER_PASS = 8
# With fewer members than one for this many rows, clearing the result is nearly all the work. XLA
# can often skip that, by adding its scatter straight into a running total.
MOST_ROWS_PER_MEMBER = 8


def sum_runs(
    runs: Runs,
    rows: jax.Array,
    dtype: np.dtype,
    *,
    reduction: Reduction = "add",
    mark_bad: bool = False,
    rows_are_computed: bool = False,
) -> jax.Array:
    """`out[run] = sum(weight * rows[index] for its members)`, added in float32 or wider.

    An index out of range doesn't count, and a run without members is zero. With `mark_bad`, a run
    is NaN if it is broken or has such an index other than NOWHERE. With "max", NaN wins.
    `rows_are_computed` is a hint; see `is_computed`.
    """
    result = jax.ShapeDtypeStruct((*runs.shape, *rows.shape[1:]), dtype)
    options = {"result_types": result, "reduction": reduction, "mark_bad": mark_bad}
    sizes = runs.indices.size, rows.shape[0]
    if rows_are_computed and is_static(*sizes) and sizes[0] < sizes[1]:
        # Into one plain gather, XLA fuses what computes the rows, and does it for these alone.
        return sum_in_xla(runs, rows, in_one_gather=True, **options)
    if not _may_use_kernel(runs, rows, rows.shape[1:], dtype):
        return sum_in_xla(runs, rows, **options)
    if mark_bad:
        show_indices_to_checkify(runs, rows)
    return SUM_RUNS(runs, rows, **options)


def show_indices_to_checkify(runs: Runs, rows: jax.Array) -> None:
    """Never computed, but checkify, which can't see into a primitive, finds bad indices here."""
    take_rows(lax.stop_gradient(rows), jnp.where(runs.indices == NOWHERE, 0, runs.indices))


def reduce_members(runs: Runs, values: jax.Array, reduction: Reduction = "add") -> jax.Array:
    """The sum or maximum of each run, given a value for every member, whatever its index."""
    if runs.bounds is None:
        return _reduce_axis(values, runs.indices.ndim - 1, reduction)
    members = Runs(jnp.arange(runs.indices.size, dtype=jnp.int32), bounds=runs.bounds)
    return sum_runs(members, values, values.dtype, reduction=reduction)


def any_member(runs: Runs, flags: jax.Array) -> jax.Array:
    """Whether each run has a member whose flag is set."""
    if runs.bounds is None:
        return flags.any(-1)
    return reduce_members(runs, flags.astype(jnp.float32)) > 0


def spread_runs(runs: Runs, per_run: jax.Array, like: Any) -> jax.Array:
    """The transpose of `sum_runs`: zeros `like` the rows, plus `weight * per_run` at each index."""
    if not is_static(*like.shape) or not _may_use_kernel(runs, per_run, like.shape[1:], like.dtype):
        return scatter_runs(runs, per_run, like)
    if like.shape[0] == 0 or any(axes_of(like)):
        return scatter_runs(runs, per_run, like)
    return SPREAD_RUNS(runs, per_run, result_types=jax.ShapeDtypeStruct(like.shape, like.dtype))


def _may_use_kernel(runs: Runs, values: jax.Array, row_shape: Any, dtype: np.dtype) -> bool:
    def is_worthwhile() -> bool:
        width = math.prod(row_shape)
        is_wide_or_summed = width >= LEAST_MOVED_WIDTH or not runs.each_alone
        return is_wide_or_summed and runs.indices.size * width >= LEAST_KERNEL_VALUES

    dtypes = {np.dtype(dtype), *(x.dtype for x in (values, runs.weights) if x is not None)}
    has_runs = 0 not in runs.shape
    return dtypes <= KERNEL_FLOATS and has_runs and may_use_kernel((runs, values), is_worthwhile)


def _identity(reduction: Reduction, dtype: np.dtype) -> np.ndarray:
    if reduction == "add":
        return np.zeros((), dtype)
    return np.asarray(jnp.iinfo(dtype).min if dtype.kind in "iu" else -np.inf, dtype)


def _reduce_axis(values: jax.Array, axis: int, reduction: Reduction) -> jax.Array:
    reduce = jnp.sum if reduction == "add" else jnp.max
    return reduce(values, axis, initial=_identity(reduction, values.dtype)).astype(values.dtype)


def _reduce_runs(runs: Runs, values: jax.Array, reduction: Reduction) -> jax.Array:
    if runs.bounds is None:
        return _reduce_axis(values, runs.indices.ndim - 1, reduction)
    # The spare run keeps every index in range, so that checkify has nothing to report.
    totals = jnp.full((runs.shape[0] + 1, *values.shape[1:]), _identity(reduction, values.dtype))
    combine = getattr(totals.at[runs.run_of_member()], reduction)
    return combine(values, indices_are_sorted=True)[:-1]


def sum_in_xla(
    runs: Runs,
    rows: jax.Array,
    *,
    result_types: Any,
    reduction: Reduction,
    mark_bad: bool,
    in_one_gather: bool = False,
) -> jax.Array:
    """The portable form of `sum_runs`. On a mesh, the compiler partitions it."""
    dtype = result_types.dtype

    def counts(index: jax.Array) -> jax.Array:
        return (index >= 0) & (index < rows.shape[0])

    def pick(rows: jax.Array, index: jax.Array) -> jax.Array:
        # Only bad indices stay out of range, so checkify reports them and not the ignored ones.
        return take_rows(rows, jnp.where(index == NOWHERE, 0, index))

    if runs.each_alone and runs.weights is None:
        index = runs.indices.squeeze(-1)
        picked = pick(rows, index).astype(dtype)
        return blank_rows(picked, counts(index), index == NOWHERE if mark_bad else np.True_)

    weight_dtypes = [] if runs.weights is None else [runs.weights.dtype]
    is_integer = jnp.issubdtype(dtype, jnp.integer)
    wide = dtype if is_integer else accumulator_dtype(rows.dtype, dtype, *weight_dtypes)

    def reduce(runs: Runs, rows: jax.Array) -> jax.Array:
        def members(part: Runs, rows: jax.Array = rows) -> jax.Array:
            picked = pick(rows, part.indices).astype(wide)
            if part.weights is not None:
                picked *= per_row(part.weights, picked).astype(wide)
            counted = per_row(counts(part.indices), picked)
            return jnp.where(counted, picked, _identity(reduction, wide))

        # A scatter takes its gather in, but before a reduction XLA stores all the rows. Passes
        # avoid that, but can't be transposed, as a sum that marks nothing may have to be.
        values = runs.indices.size * math.prod(rows.shape[1:])
        may_loop = mark_bad and not in_one_gather and runs.bounds is None
        may_loop = may_loop and is_static(values) and values > 0
        if may_loop and counts_as_large(values >= LEAST_KERNEL_VALUES):
            totals = _reduce_in_passes(runs, rows, members, reduction)
        else:
            totals = _reduce_runs(runs, members(runs), reduction)
        good = np.True_
        if mark_bad:
            good = ~any_member(runs, ~counts(runs.indices) & (runs.indices != NOWHERE))
            good = good if runs.broken is None else good & ~runs.broken
        filled = any_member(runs, counts(runs.indices)) if reduction == "max" else np.True_
        return blank_rows(totals.astype(dtype), jnp.asarray(good & filled), good)

    run_axes = axes_of(runs.indices)[:-1] if runs.bounds is None else ((),)
    return partitioned(reduce, run_axes + axes_of(rows)[1:], runs, rows)


def _reduce_in_passes(runs: Runs, rows: jax.Array, members: Any, reduction: Reduction) -> jax.Array:
    combine = jnp.add if reduction == "add" else jnp.maximum
    columns = jax.tree.map(lambda x: jnp.moveaxis(x, -1, 0), runs)
    passes, extra = divmod(len(columns.indices) - 1, GATHERS_PER_PASS)

    def rows_of(part: Runs) -> list[jax.Array]:
        each = [jax.tree.map(lambda x, j=j: x[j], part) for j in range(len(part.indices))]
        # XLA:CPU gathers from a narrow table by converting it, and would share the whole result.
        return [members(*lax.optimization_barrier((column, rows))) for column in each]

    def one_pass(total: jax.Array, part: Runs) -> tuple[jax.Array, None]:
        return functools.reduce(combine, rows_of(part), total), None

    total = functools.reduce(combine, rows_of(jax.tree.map(lambda x: x[: extra + 1], columns)))
    rest = jax.tree.map(
        lambda x: x[extra + 1 :].reshape(passes, GATHERS_PER_PASS, *x.shape[1:]), columns
    )
    return lax.scan(one_pass, total, rest)[0] if passes else total


def scatter_runs(runs: Runs, per_run: jax.Array, like: Any) -> jax.Array:
    """The portable form of `spread_runs`."""
    index = runs.indices_within_bounds()
    if runs.each_alone and runs.weights is None:
        return sum_rows_into(like, index.squeeze(-1), per_run)
    per_member = runs.for_members(per_run).astype(accumulator_dtype(per_run.dtype))
    if runs.weights is not None:
        per_member *= per_row(runs.weights, per_member).astype(per_member.dtype)
    return sum_rows_into(like, index, per_member)


def _spread_in_xla(runs: Runs, per_run: jax.Array, *, result_types: Any) -> jax.Array:
    return scatter_runs(runs, per_run, vary_together((jnp.zeros_like(result_types), per_run))[0])


def _sum_on_cpu(runs: Runs, rows: jax.Array, *, result_types: Any, **options: Any) -> jax.Array:
    from jaxroute._cpu import sum_runs as kernels

    return kernels.sum_runs(runs, rows, result_types, **options)


def _spread_on_cpu(runs: Runs, per_run: jax.Array, *, result_types: Any) -> jax.Array:
    size, width = result_types.shape[0], math.prod(result_types.shape[1:])
    least = LEAST_CACHED_WIDTH if size * width <= MOST_CACHED_VALUES else LEAST_MOVED_WIDTH
    if not counts_as_large(width >= least and runs.indices.size * MOST_ROWS_PER_MEMBER >= size):
        return _spread_in_xla(runs, per_run, result_types=result_types)
    from jaxroute._cpu import sum_runs as kernels

    ((ids, transposed),) = transpose_runs([runs.members()], [size])
    return kernels.sum_into_table(ids, transposed, per_run, result_types)


SUM_RUNS = Move("sum_runs", sum_in_xla, _sum_on_cpu)
SPREAD_RUNS = Move("spread_runs", _spread_in_xla, _spread_on_cpu)


def make_linear(move: Move, apply: Any, transpose: Any) -> None:
    """Keeps a move whole under derivatives in its last operand, so that they use kernels too."""
    differentiate_in_xla = ad.primitive_jvps[move.primitive]

    def differentiate(leaves: Any, tangents: Any, *, call: Call) -> Any:
        weights_move = not all(isinstance(tangent, ad.Zero) for tangent in tangents[:-1])
        if weights_move or ("reduction", "max") in call.options:
            return differentiate_in_xla(leaves, tangents, call=call)
        tangent = apply(call.operands.unflatten(leaves)[0], tangents[-1], call.result_types[0])
        return move.primitive.bind(*leaves, call=call), [tangent]

    def pull_back(cotangents: Any, *leaves: Any, call: Call) -> Any:
        runs, linear = call.operands.unflatten(leaves)
        if isinstance(cotangents[0], ad.Zero):
            return [None] * len(leaves)
        return [*[None] * (len(leaves) - 1), transpose(runs, cotangents[0], linear.aval)]

    ad.primitive_jvps[move.primitive] = differentiate
    ad.primitive_transposes[move.primitive] = pull_back


def _sum_like(runs: Runs, rows: jax.Array, like: Any) -> jax.Array:
    result = jax.ShapeDtypeStruct(like.shape, like.dtype)
    return SUM_RUNS(runs, rows, result_types=result, reduction="add", mark_bad=False)


def _spread_like(runs: Runs, per_run: jax.Array, like: Any) -> jax.Array:
    return SPREAD_RUNS(runs, per_run, result_types=jax.ShapeDtypeStruct(like.shape, like.dtype))


def keep_whole_under_vmap(move: Move, apply: Any) -> None:
    """For a move that `apply` makes, as `sum_runs` does, where only padded runs are batched."""

    def batch(leaves: Any, axes: Any, *, call: Any) -> Any:
        runs, rows = call.operands.unflatten(leaves)
        if axes[-1] is not None or runs.bounds is not None:
            return batch_by_running(lambda *xs: call.run(sum_in_xla, xs), leaves, axes)
        runs = jax.vmap(lambda runs: runs, (call.operands.unflatten(axes)[0],))(runs)
        return [apply(runs, rows, call.result_types[0].dtype, **dict(call.options))], [0]

    batching.primitive_batchers[move.primitive] = batch


make_linear(SUM_RUNS, _sum_like, _spread_like)
make_linear(SPREAD_RUNS, _spread_like, _sum_like)
keep_whole_under_vmap(SUM_RUNS, sum_runs)
