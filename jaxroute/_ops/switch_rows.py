"""Running each row through its own branch."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxroute._core.arrays import ArrayInput, PyTree, as_tree, check_alike
from jaxroute._core.ids import check_ids
from jaxroute._core.row_functions import check_leading_axes, one_row, trace_branches
from jaxroute._routing.engine import run_one_each
from jaxroute._routing.families import of_branches

Branch = Callable[..., Any]


@jax.named_scope("switch_rows")
def switch_rows(
    ids: ArrayInput, branches: Sequence[Branch], x: PyTree, *, ignore_label: int | None = None
) -> PyTree:
    """Runs each row through its own branch only: `out[i] = branches[ids[i]](x[i])`.

    A branch never sees another's rows, so it can't turn them into NaN gradients. Parameters that
    branches close over get their gradients. A bad id raises `IndexError` if it is concrete; traced,
    its row is NaN.

    Args:
      ids: Integers, shaped like the leading axes of `x`.
      branches: Functions of one row, whose results share structure, shapes and dtypes.
      x: A pytree of rows.
      ignore_label: Any integer. Such a row is zero, and nothing is computed from it.

    Example:
      >>> total = lambda x: switch_rows([0, 1], [lambda v: 2 * v, jnp.log], x).sum()
      >>> jax.grad(total)(jnp.array([0., 1.])).tolist()
      [2.0, 1.0]
    """
    if not isinstance(branches, Sequence) or not branches or not all(map(callable, branches)):
        raise TypeError("switch_rows: branches must be a list of one or more functions of one row.")
    x = as_tree("switch_rows", "x", x)
    checked = check_ids("switch_rows", ids, len(branches), ignore_label, of="branches")
    shape = checked.values.shape
    check_leading_axes("switch_rows", "x", x, shape, "the shape of ids")
    row = one_row(x, len(shape), (checked, x))
    traced = trace_branches(branches, row, given=x)
    check_alike("switch_rows", "the result of branches", [each.result_types for each in traced])
    families = of_branches(traced, checked.values.size)
    return traced[0].results.unflatten(run_one_each(families, checked, jax.tree.leaves(x)))
