"""Adagrad with one accumulator for each row of a table."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxroute._core.arrays import PyTree, accumulator_dtype, per_row
from jaxroute.sparse._lazy import holds_row_grads, lazy
from jaxroute.sparse._row_grad import is_row_grad
from jaxroute.sparse._tables import Tables, check_tables, find_tables, is_box, name_of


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
            # Derived from the table, so that it is sharded as the rows are.
            like = jnp.sum(leaf, tuple(range(1, leaf.ndim))) if is_table else leaf
            dtype = np.finfo(accumulator_dtype(jnp.result_type(leaf))).dtype
            return jnp.full_like(like, initial_accumulator_value, dtype)

        leaves, structure = jax.tree.flatten(params)
        sums = structure.unflatten(map(accumulator, leaves, find_tables(op, tables, params)))
        # A Flax box describes the table's axes, so it must not go around a sum that has fewer.
        return RowwiseAdagradState(jax.tree.map(unbox_if_reduced, sums, params, is_leaf=is_box))

    def unbox_if_reduced(total: Any, param: Any) -> Any:
        pairs = zip(jax.tree.leaves(total), jax.tree.leaves(param), strict=True)
        return next((inside for inside, like in pairs if inside.ndim < jnp.ndim(like)), total)

    def accumulate(total: jax.Array, grad: jax.Array) -> jax.Array:
        squares = jnp.square(abs(grad).astype(total.dtype))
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

    def update(updates: PyTree, state: PyTree, params: PyTree = None, **extra_args: Any) -> Any:
        sums = jax.tree.leaves(state[0])
        for (path, leaf), total in zip(
            jax.tree.leaves_with_path(updates, is_leaf=is_row_grad), sums, strict=True
        ):
            if is_row_grad(leaf) and total.ndim > 1:
                raise ValueError(
                    f"{op}: {name_of(path)} has a RowGrad, but is not among this optimizer's "
                    "tables. Pass it the same tables as the gradient function."
                )
        tx = lazy(dense) if holds_row_grads(updates) else dense
        return tx.update(updates, state, params, **extra_args)

    return optax.GradientTransformationExtraArgs(dense.init, update)
