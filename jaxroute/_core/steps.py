"""One step of a scan, cut into the products that don't need the carry and the rest."""

from typing import Any, NamedTuple

import jax

from jaxroute._core.derivatives import narrowed, needs_widening, widened
from jaxroute._core.jaxprs import Equation, Jaxpr, equations_within, variables, walk

PRODUCTS = {"dot_general", "conv_general_dilated"}


class StepFunction(NamedTuple):
    """`finish(carry, prepare(x))` is the step. `prepare` can take many steps as one product."""

    early: Jaxpr
    late: Jaxpr
    closed_over: list[jax.Array]
    wide: list[jax.Array | None]
    """In these, a loop adds up the gradients of 16-bit parameters."""

    @classmethod
    def of(cls, jaxpr: Jaxpr, closed_over: list[jax.Array], carries: int) -> "StepFunction":
        """`jaxpr` takes what it closes over, the carry and `x`. Call this outside any loop."""
        first_x = len(closed_over) + carries
        shared, carry = jaxpr.invars[: len(closed_over)], jaxpr.invars[len(closed_over) : first_x]
        xs = jaxpr.invars[first_x:]
        early = _early_equations(jaxpr, carry, xs)
        late = [eqn for eqn in jaxpr.eqns if id(eqn) not in early]
        read = {*variables(jaxpr.outvars), *(v for eqn in late for v in variables(eqn.invars))}
        made = [var for eqn in jaxpr.eqns if id(eqn) in early for var in eqn.outvars]
        handed = [var for var in (*xs, *made) if var in read]
        needed = _ancestors(jaxpr, [eqn for eqn in jaxpr.eqns if id(eqn) in early])
        return cls(
            jaxpr.replace(invars=[*shared, *xs], outvars=handed, eqns=needed),
            jaxpr.replace(invars=[*shared, *carry, *handed], eqns=late),
            closed_over,
            [widened(x) if needs_widening(x) else None for x in closed_over],
        )

    def prepare(self, x: list[jax.Array]) -> list[jax.Array]:
        """For one step of one row."""
        return walk(self.early, [*self._parameters(), *x])

    def finish(self, carry: list[jax.Array], prepared: list[jax.Array]) -> tuple[Any, Any]:
        """The leaves of the new carry and of the output."""
        results = walk(self.late, [*self._parameters(), *carry, *prepared])
        return results[: len(carry)], results[len(carry) :]

    def _parameters(self) -> list[jax.Array]:
        pairs = zip(self.wide, self.closed_over, strict=True)
        return [x if wide is None else narrowed(wide, x) for wide, x in pairs]


def _descendants(jaxpr: Jaxpr, sources: Any, always: Any = lambda eqn: False) -> set[int]:
    reached, found = set(sources), set()
    for eqn in jaxpr.eqns:
        if always(eqn) or reached.intersection(variables(eqn.invars)):
            reached.update(eqn.outvars)
            found.add(id(eqn))
    return found


def _ancestors(jaxpr: Jaxpr, equations: list[Equation]) -> list[Equation]:
    """These equations and all that they need, in order."""
    wanted, found = {var for eqn in equations for var in eqn.outvars}, []
    for eqn in reversed(jaxpr.eqns):
        if wanted.intersection(eqn.outvars):
            wanted.update(variables(eqn.invars))
            found.append(eqn)
    return found[::-1]


def _early_equations(jaxpr: Jaxpr, carry: Any, xs: Any) -> set[int]:
    """The ids of the products of `x` alone, and of the equations that lead from `x` to them."""
    of_x_alone = _descendants(jaxpr, xs) - _descendants(jaxpr, carry, lambda eqn: eqn.effects)
    products = [
        eqn
        for eqn in jaxpr.eqns
        if id(eqn) in of_x_alone and PRODUCTS & {e.primitive.name for e in equations_within(eqn)}
    ]
    return of_x_alone.intersection(map(id, _ancestors(jaxpr, products)))
