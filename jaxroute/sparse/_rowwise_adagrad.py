"""Adagrad with one accumulator for each row of a table."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxroute._core.arrays import PyTree, accumulator_dtype, per_row
from jaxroute._core.derivatives import needs_widening, widened
from jaxroute.sparse._lazy import lazy
from jaxroute.sparse._rounding import combine_seeds
from jaxroute.sparse._row_grad import is_row_grad, updated_row
from jaxroute.sparse._state import LazyState, one_for_each_row, own_parts, real_accumulator_dtype
from jaxroute.sparse._tables import Tables, check_tables, find_tables, is_box, name_of
from jaxroute.sparse._trees import row_grads_in


class RowwiseAdagradState(NamedTuple):
    """`[rows]` for a table, and the parameter's own shape for other leaves."""

    sum_of_squares: PyTree


def rowwise_adagrad(
    learning_rate: optax.ScalarOrSchedule,
    initial_accumulator_value: float = 0.0,
    eps: float = 1e-8,
    *,
    tables: Tables = "embedding",
) -> optax.GradientTransformationExtraArgs:
    """Adagrad whose state for a table is one number a row. It needs no `lazy`.

    For each row, `sum += mean(grad**2)` and `row -= learning_rate * grad / (sqrt(sum) + eps)`.
    Other leaves get the same rule element by element. Gradients may be RowGrads or dense.

    Args:
      learning_rate: A number or an optax schedule.
      initial_accumulator_value: Where each sum starts.
      eps: Added to the root.
      tables: As in `value_and_grad`.

    Example:
      >>> rowwise_adagrad(0.1).init({"embedding": jnp.ones((5, 8))})[0].sum_of_squares
      {'embedding': Array([0., 0., 0., 0., 0.], dtype=float32)}
    """
    op = "sparse.rowwise_adagrad"
    tables = check_tables(op, tables)

    def init(params: PyTree) -> RowwiseAdagradState:
        def accumulator(leaf: jax.Array, is_table: bool) -> jax.Array:
            full = one_for_each_row if is_table else jnp.full_like
            return full(leaf, initial_accumulator_value, real_accumulator_dtype(leaf))

        leaves, structure = jax.tree.flatten(params)
        sums = structure.unflatten(map(accumulator, leaves, find_tables(op, tables, params)))
        # A Flax box describes the table's axes, so it must not go around a sum that has fewer.
        return RowwiseAdagradState(jax.tree.map(unbox_if_reduced, sums, params, is_leaf=is_box))

    def unbox_if_reduced(total: Any, param: Any) -> Any:
        pairs = zip(jax.tree.leaves(total), jax.tree.leaves(param), strict=True)
        return next((inside for inside, like in pairs if inside.ndim < jnp.ndim(like)), total)

    def accumulate(total: jax.Array, grad: jax.Array) -> jax.Array:
        squares = jnp.square((abs(grad) if jnp.iscomplexobj(grad) else grad).astype(total.dtype))
        return total + squares.mean(tuple(range(total.ndim, squares.ndim)))

    def normalize(total: jax.Array, grad: jax.Array) -> jax.Array:
        scale = jnp.where(total == 0, 0, 1 / (jnp.sqrt(total) + eps))
        wide = accumulator_dtype(grad.dtype)
        return (grad.astype(wide) * per_row(scale, grad).astype(wide)).astype(grad.dtype)

    def scale(updates: PyTree, state: Any, params: PyTree = None) -> tuple[PyTree, Any]:
        (leaves, structure), (sums, state_structure) = map(jax.tree.flatten, (updates, state))
        sums = [accumulate(*pair) for pair in zip(sums, leaves, strict=True)]
        return structure.unflatten(map(normalize, sums, leaves)), state_structure.unflatten(sums)

    dense = optax.chain(
        optax.GradientTransformation(init, scale), optax.scale_by_learning_rate(learning_rate)
    )

    on_rows = lazy(dense)

    def update(updates: PyTree, state: PyTree, params: PyTree = None, **extra_args: Any) -> Any:
        sums = jax.tree.leaves(own_parts(state).inner_state)
        for (path, leaf), total in zip(
            jax.tree.leaves_with_path(updates, is_leaf=is_row_grad), sums, strict=True
        ):
            if is_row_grad(leaf) and total.ndim > 1:
                raise ValueError(
                    f"{op}: {name_of(path)} has a RowGrad, but is not among this optimizer's "
                    "tables. Pass it the same tables as the gradient function."
                )
        if row_grads_in(updates):
            return on_rows.update(updates, state, params, **extra_args)
        if not isinstance(state, LazyState):
            return dense.update(updates, state, params, **extra_args)
        updates, inner_state = dense.update(jax.tree.map(widened, updates), state.inner_state)
        updates = _rounded(updates, params, find_tables(op, tables, updates), state.rounding_step)
        return updates, LazyState(inner_state, state.rounding_step + 1, None)

    return optax.GradientTransformationExtraArgs(on_rows.init, update)


def _rounded(updates: PyTree, params: PyTree, is_table: list[bool], step: jax.Array) -> PyTree:
    """Dense updates that take 16-bit tables to the values that a sparse step would write."""
    if params is None:
        return updates
    leaves, structure = jax.tree.flatten(updates)
    for k, table in enumerate(structure.flatten_up_to(params)):
        if is_table[k] and needs_widening(table):
            ids, seed = jnp.arange(len(table)), combine_seeds(step, k)
            new = jax.vmap(updated_row, (0, 0, 0, None))(ids, table, leaves[k], seed)
            leaves[k] = widened(new) - widened(table)
    return structure.unflatten(leaves)
