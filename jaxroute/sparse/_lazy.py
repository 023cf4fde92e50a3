"""Running an optax transformation on the touched rows alone."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
import optax.contrib

from jaxroute._core.arrays import PyTree
from jaxroute.sparse._row_grad import RowGrad, is_row_grad
from jaxroute.sparse._row_wise import NotRowWiseError, check_row_wise
from jaxroute.sparse._update_rows import update_rows

# These hold gradients back for a later step, which would touch other rows.
DEFERRING_STATES = (optax.MultiStepsState, optax.ApplyEvery, optax.contrib.SAMState)


def lazy(transformation: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Runs an optax transformation on the touched rows of tables, and on other leaves as usual.

    It goes outermost. Untouched rows and their state stay bit-identical, so moments and weight
    decay advance only on touched rows, while step counts are global. The state is the
    transformation's own, so checkpoints move between dense and sparse training.

    Refused: gradients with no `RowGrad`; a transformation whose update of one row depends on
    untouched rows (lamb, adafactor); and one that keeps gradients for later (`MultiSteps`).

    Example:
      >>> params, tx = {"embedding": jnp.ones(3)}, lazy(optax.sgd(0.5))
      >>> grads = grad(lambda p: p["embedding"][jnp.array([1])].sum())(params)
      >>> updates, state = tx.update(grads, tx.init(params), params)
      >>> optax.apply_updates(params, updates)["embedding"].tolist()
      [1.0, 0.5, 1.0]
    """
    tx = optax.with_extra_args_support(transformation)

    def update(updates: PyTree, state: PyTree, params: PyTree = None, **extra_args: Any) -> Any:
        if not holds_row_grads(updates):
            raise TypeError(
                "sparse.lazy: the gradients hold no RowGrad. Compute them with "
                "jaxroute.sparse.value_and_grad or jaxroute.nnx.sparse_value_and_grad, and put "
                "lazy outermost. To accumulate micro-batches, use jaxroute.sparse.add."
            )
        _refuse_deferring(state)
        try:
            return _update_touched_rows(tx, updates, state, params, extra_args)
        except NotRowWiseError as error:
            raise ValueError(
                f"sparse.lazy: this optimizer does not work row by row: {error}. Give the tables "
                "one that does, such as adam or adagrad, with lazy(optax.multi_transform(...)) and "
                "labels chosen by name. Put global-norm clipping first in a chain."
            ) from None

    return optax.GradientTransformationExtraArgs(tx.init, update)


def holds_row_grads(grads: PyTree) -> bool:
    """Whether any leaf is a RowGrad."""
    return any(map(is_row_grad, jax.tree.leaves(grads, is_leaf=is_row_grad)))


def _refuse_deferring(state: PyTree) -> None:
    for node in jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, DEFERRING_STATES)):
        if isinstance(node, DEFERRING_STATES):
            raise ValueError(
                f"sparse.lazy: an optimizer with a {type(node).__name__} keeps gradients for a "
                "later step, which touches other rows. To accumulate micro-batches, sum their "
                "gradients with jaxroute.sparse.add and update once."
            )


def _resized(x: Any, rows: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((rows, *x.shape[1:]), x.dtype)


def _owners_of_state(
    init: Callable[..., Any], grads: PyTree, state: PyTree
) -> list[RowGrad | None]:
    """For each leaf of the state, the gradient of the table whose rows it follows.

    Each table is given a number of rows that nothing else has, to see where that number turns up.
    """
    leaves, structure = jax.tree.flatten(grads, is_leaf=is_row_grad)
    stored = [jnp.shape(leaf) for leaf in jax.tree.leaves(state)]
    sizes = [size for shape in (*stored, *map(jnp.shape, leaves)) for size in shape]
    taken, by_rows, probe = set(sizes), {}, []
    for leaf in leaves:
        if is_row_grad(leaf):
            rows = next(n for n in range(leaf.shape[0], 2**31) if n not in taken)
            taken.add(rows)
            by_rows[rows], leaf = leaf, _resized(leaf, rows)
        probe.append(leaf)
    probed = [
        leaf.shape for leaf in jax.tree.leaves(jax.eval_shape(init, structure.unflatten(probe)))
    ]
    owners = [by_rows.get(shape[0]) if shape else None for shape in probed]
    expected = [(o.shape[0], *s[1:]) if o else s for o, s in zip(owners, probed, strict=True)]
    if expected != stored:
        raise NotRowWiseError("its state is not laid out by row, or was made for other parameters")
    return owners


def _update_touched_rows(
    tx: optax.GradientTransformationExtraArgs,
    grads: PyTree,
    state: PyTree,
    params: PyTree,
    extra_args: dict[str, Any],
) -> tuple[PyTree, PyTree]:
    grad_leaves, grads_tree = jax.tree.flatten(grads, is_leaf=is_row_grad)
    state_leaves, state_tree = jax.tree.flatten(state)
    param_leaves = [] if params is None else grads_tree.flatten_up_to(params)
    tables = [leaf if is_row_grad(leaf) else None for leaf in grad_leaves]
    owners = [*tables, *_owners_of_state(tx.init, grads, state), *tables[: len(param_leaves)]]
    leaves = [*(g.rows if is_row_grad(g) else g for g in grad_leaves), *state_leaves, *param_leaves]
    result_trees = []

    @jax.jit
    def update(leaves: list[Any]) -> list[Any]:
        rest = iter(leaves)
        trees = [grads_tree, state_tree] + ([] if params is None else [grads_tree])
        arguments = [tree.unflatten(itertools.islice(rest, tree.num_leaves)) for tree in trees]
        results, tree = jax.tree.flatten(tx.update(*arguments, **extra_args))
        result_trees.append(tree)
        return results

    def traced(rows_of: Callable[[RowGrad], int]) -> Any:
        pairs = zip(leaves, owners, strict=True)
        return jax.make_jaxpr(update)([_resized(x, rows_of(o)) if o else x for x, o in pairs])

    # The check tells row axes by their length, so the two traces must differ in it. No batch or
    # chunk has fewer than two rows, so a rule by size that agrees on both agrees on any.
    whole = traced(lambda table: max(table.shape[0], 3))
    try:
        touched = traced(lambda table: 2)
    except (TypeError, ValueError) as error:
        raise NotRowWiseError(f"it runs on whole tables, but not on some rows ({error})") from None
    fills = [0.0 if k < len(tables) and owner else None for k, owner in enumerate(owners)]
    rows_meet = check_row_wise(whole, touched, fills)

    ids = [owner and owner.ids for owner in owners]
    results = update_rows(update, leaves, ids, len(tables), len(state_leaves), rows_meet)
    for k, table in enumerate(tables):
        if table:
            results[k] = dataclasses.replace(table, rows=results[k])
    return result_trees[0].unflatten(results)
