"""The form for work that is cheaper than a sort: every family runs on every row."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxroute._core.arrays import is_static, select_rows
from jaxroute._core.costs import Kind
from jaxroute._core.derivatives import stop_gradient_unless
from jaxroute._core.ids import NOWHERE
from jaxroute._core.jaxprs import must_not_run_idle
from jaxroute._mesh.local import needs_its_caller
from jaxroute._mesh.sharding import replicate, vary_together
from jaxroute._primitives.forms import counts_as_large
from jaxroute._primitives.regroup import filler_from, gather_entries
from jaxroute._routing.families import Family, group_ranges

# In multiply-adds: sorting at all, sorting one row, and moving one value of a row or a parameter.
SORT_COST, SORTED_ROW_COST, MOVE_COST = 4_000_000, 1_000, 40


def suits_unsorted(families: Sequence[Family], items: Any, is_split: bool) -> bool:
    """Whether this form is the cheaper one for that many choices, or the only one."""
    if any(needs_its_caller(family.jaxpr) for family in families):
        return True
    is_careful = any(must_not_run_idle(family.jaxpr) for family in families)
    if is_careful or is_split or not is_static(items):
        return False
    costs = [family.costs for family in families]
    each = sum(c.multiply_adds + MOVE_COST * (c.own_parameters + c.moved // 2) for c in costs)
    sorting = SORT_COST + items * (SORTED_ROW_COST + MOVE_COST * costs[0].moved)
    return not counts_as_large(items * each > sorting)


def run_unsorted(
    families: Sequence[Family], group: jax.Array, rows: list[jax.Array]
) -> list[jax.Array]:
    """`group` is `[rows, k]`, and so are the leading axes of the results."""
    items, merged = [jnp.repeat(x, group.shape[1], axis=0) for x in rows], None
    for family, own in zip(families, group_ranges(families), strict=True):
        entry = group.ravel() - own.start
        live = (entry >= 0) & (entry < len(own))
        results = _run_family(family, jnp.where(live, entry, NOWHERE), live, items)
        merged = results if merged is None else select_rows(live, results, merged)
    return [y.reshape(*group.shape, *y.shape[1:]) for y in merged or ()]


def _run_family(family: Family, entry: jax.Array, live: jax.Array, items: Any) -> list[jax.Array]:
    # Other rows become copies of a live one, on which the function is as well behaved as can be.
    real = jnp.argmax(live)
    filled_entry, items = select_rows(live, (entry, items), filler_from((entry, items), real))
    parameters = [
        gather_entries(vary_together((replicate(x), live))[0], filled_entry, live)
        if kind is Kind.GROUPS
        else stop_gradient_unless(live.any(), x)
        for kind, x in zip(family.kinds, family.parameters, strict=True)
    ]
    axes = [None if kind is Kind.SHARED else 0 for kind in family.input_kinds]
    return jax.vmap(lambda _, inputs: family.trace(*inputs), (0, axes))(live, [*parameters, *items])
