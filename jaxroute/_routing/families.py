"""A family is one function of a row, with its own parameters for each of its groups."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxroute._core.compiled import Trace
from jaxroute._core.costs import Kind, RowCosts, assumed, size_of
from jaxroute._core.jaxprs import Jaxpr, all_equations
from jaxroute._core.row_functions import RowFunction

# Stacking the parameters of like branches copies them. That pays for few of them, or if each
# branch has enough rows. Very large ones are efficient as they are.
FREELY_STACKED, MOST_STACKED, LEAST_ROWS_TO_STACK = 2**16, 2**26, 16
LOOKUPS = {"gather", "dynamic_slice", "slice", "sum_runs", "over_groups"}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Family:
    """`trace(*parameters, *row)` serves the ids in `members`, in that order."""

    parameters: list[Any]
    """One of kind GROUPS is stacked, or is a list that is yet to be."""
    kinds: tuple[Kind, ...] = dataclasses.field(metadata={"static": True})
    trace: Trace = dataclasses.field(metadata={"static": True})
    members: Sequence[int] = dataclasses.field(metadata={"static": True})

    @property
    def jaxpr(self) -> Jaxpr:
        """Of one row."""
        return self.trace.jaxpr

    @property
    def input_kinds(self) -> tuple[Kind, ...]:
        """Those of the parameters, then of the row's leaves."""
        return *self.kinds, *[Kind.ROWS] * (len(self.jaxpr.invars) - len(self.kinds))

    @property
    def costs(self) -> RowCosts:
        """For one row."""
        return RowCosts.of(self.jaxpr, self.input_kinds)

    @property
    def own_arrays(self) -> list[jax.Array]:
        """The parameters of kind GROUPS that came stacked."""
        pairs = zip(self.kinds, self.parameters, strict=True)
        return [x for kind, x in pairs if kind is Kind.GROUPS and not isinstance(x, list)]

    def with_own_arrays(self, arrays: list[jax.Array]) -> "Family":
        """For some of the experts."""
        parameters = [*self.parameters[: -len(arrays)], *arrays]
        return dataclasses.replace(self, parameters=parameters, members=range(len(arrays[0])))

    def stacked(self) -> "Family":
        """With an array for each parameter."""
        arrays = [jnp.stack(x) if isinstance(x, list) else x for x in self.parameters]
        return dataclasses.replace(self, parameters=arrays)


def group_ranges(families: Sequence[Family]) -> list[range]:
    """Groups are numbered through the families in turn."""
    firsts = itertools.accumulate((len(family.members) for family in families), initial=0)
    return list(itertools.starmap(range, itertools.pairwise(firsts)))


def of_experts(expert: RowFunction, params: list[jax.Array]) -> Family:
    """`expert` takes one entry of each of `params`, and a row."""
    kinds = (*[Kind.SHARED] * len(expert.closed_over), *[Kind.GROUPS] * len(params))
    return Family([*expert.closed_over, *params], kinds, expert.trace, range(len(params[0])))


def of_branches(branches: Sequence[RowFunction], rows: Any) -> list[Family]:
    """Branches that differ only in the arrays that they close over become one family."""
    alike: dict[Trace, list[int]] = {}
    for number, branch in enumerate(branches):
        alike.setdefault(branch.trace, []).append(number)

    def family(members: list[int]) -> Family:
        columns = zip(*(branches[k].closed_over for k in members), strict=True)
        parameters = [xs[0] if all(x is xs[0] for x in xs) else list(xs) for xs in columns]
        kinds = tuple(Kind.GROUPS if isinstance(x, list) else Kind.SHARED for x in parameters)
        return Family(parameters, kinds, branches[members[0]].trace, tuple(members))

    def pays(merged: Family) -> bool:
        copied = sum(size_of(x) for xs in merged.parameters if isinstance(xs, list) for x in xs)
        # A table that has been stacked with others could not be trained sparsely.
        if copied and any(eqn.primitive.name in LOOKUPS for eqn in all_equations(merged.jaxpr)):
            return False
        has_rows = assumed(rows) >= LEAST_ROWS_TO_STACK * len(branches)
        return copied <= (MOST_STACKED if has_rows else FREELY_STACKED)

    families = []
    for members in alike.values():
        merged = family(members)
        families += [merged] if pays(merged) else [family([k]) for k in members]
    return families
