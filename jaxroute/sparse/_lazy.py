"""Running an optax transformation on the touched rows alone."""

from functools import partial
from typing import Any

import jax
import optax

from jaxroute._core.arrays import PyTree
from jaxroute._core.compiled import call_compiled, holds_tracers
from jaxroute.sparse._optimizers.start import start
from jaxroute.sparse._optimizers.update import update_touched_rows
from jaxroute.sparse._row_grad import is_row_grad, remember_sum
from jaxroute.sparse._tables import check_leaves
from jaxroute.sparse._trees import row_grads_in


def lazy(transformation: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Runs an optax transformation on the touched rows of tables, and on other leaves as usual.

    It goes outermost. Untouched rows and their state stay bit-identical: moments advance only on
    touched rows, while step counts are global. A touched row also gets the weight decay of the
    steps that it sat out. 16-bit tables get float32 state and are rounded stochastically. A step
    whose loss was NaN changes nothing.

    With float32 parameters and no weight decay, the state is the transformation's own. Otherwise
    that is its `inner_state`, and `carry_over` converts between the two.

    Refused: gradients with no `RowGrad`; a transformation whose update of one row depends on
    untouched rows (lamb, adafactor); one that keeps gradients for later (`MultiSteps`); and one
    that averages the weights.

    Example:
      >>> params, tx = {"embedding": jnp.ones(3)}, lazy(optax.sgd(0.5))
      >>> grads = grad(lambda p: p["embedding"][jnp.array([1])].sum())(params)
      >>> updates, state = tx.update(grads, tx.init(params), params)
      >>> optax.apply_updates(params, updates)["embedding"].tolist()
      [1.0, 0.5, 1.0]
    """
    tx = optax.with_extra_args_support(transformation)

    def init(params: PyTree) -> PyTree:
        check_leaves("sparse.lazy", params)
        return start(tx, params)

    def update(updates: PyTree, state: PyTree, params: PyTree = None, **extra_args: Any) -> Any:
        if not row_grads_in(updates):
            raise TypeError(
                "sparse.lazy: the gradients hold no RowGrad. Compute them with "
                "jaxroute.sparse.value_and_grad or jaxroute.nnx.sparse_value_and_grad, and put "
                "lazy outermost. To accumulate micro-batches, use jaxroute.sparse.add."
            )
        on_rows = partial(update_touched_rows, tx, extra_args=extra_args)
        if not holds_tracers(params):
            # Computed eagerly, the updated tables would be copies that nobody has asked for yet.
            return call_compiled(lambda *args: on_rows(*args)[:2], updates, state, params)
        updates, state, updated = on_rows(updates, state, params)
        leaves, structure = jax.tree.flatten(updates, is_leaf=is_row_grad)
        tables = structure.flatten_up_to(params)
        for k, result in updated.items():
            remember_sum(leaves[k], tables[k], result)
        return updates, state

    return optax.GradientTransformationExtraArgs(init, update)
