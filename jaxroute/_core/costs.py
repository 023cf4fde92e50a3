"""What a function of one row costs, from which forms and tile sizes are chosen."""

import enum
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from jax.extend.core import jaxprs_in_params

from jaxroute._core.arrays import is_static
from jaxroute._core.jaxprs import Equation, Jaxpr, walk, with_constants_as_inputs

# An element-wise operation takes about as long as this many multiply-adds of a matrix product.
ELEMENT_COST = 8
ASSUMED_SYMBOLIC_SIZE = 1024


class Kind(enum.IntEnum):
    """What an array has one entry for. A result has the highest kind of its operands."""

    SHARED = 0
    """Nothing: the whole array serves all rows."""
    GROUPS = 1
    ROWS = 2


def assumed(size: Any) -> int:
    """A size, or a guess at one that is symbolic."""
    return size if is_static(size) else ASSUMED_SYMBOLIC_SIZE


def size_of(x: Any) -> int:
    """The number of values in an array, a type or a jaxpr's variable."""
    return math.prod(map(assumed, getattr(getattr(x, "aval", x), "shape", ())))


def largest(arrays: Iterable[Any]) -> int:
    """The greatest `size_of`, and at least 1."""
    return max([1, *map(size_of, arrays)])


class Step(NamedTuple):
    """An equation that holds no others."""

    eqn: Equation
    kind: Kind
    repeats: int

    @property
    def multiply_adds(self) -> int:
        """Roughly."""
        eqn, each = self.eqn, ELEMENT_COST
        if eqn.primitive.name == "dot_general":
            (contracted, _), _ = eqn.params["dimension_numbers"]
            each = math.prod(assumed(eqn.invars[0].aval.shape[axis]) for axis in contracted)
        elif eqn.primitive.name == "conv_general_dilated":
            outputs = eqn.invars[1].aval.shape[eqn.params["dimension_numbers"].rhs_spec[0]]
            each = size_of(eqn.invars[1]) // max(assumed(outputs), 1)
        return self.repeats * each * sum(map(size_of, eqn.outvars))


def steps_of(eqn: Equation, kinds: Sequence[Kind]) -> list[Step]:
    """The equation itself, or the steps of its bodies."""
    steps, repeats = [], assumed(eqn.params.get("length") or 1)
    for body in jaxprs_in_params(eqn.params):
        # A branch or a loop's body takes the last of the operands.
        count = len(body.invars)
        own = [*[Kind.SHARED] * count, *kinds][len(kinds) :]
        steps += [step._replace(repeats=step.repeats * repeats) for step in all_steps(body, own)]
    return steps or [Step(eqn, max(kinds, default=Kind.SHARED), 1)]


def all_steps(jaxpr: Jaxpr, kinds: Sequence[Kind]) -> list[Step]:
    """For inputs of these kinds."""
    jaxpr, steps = with_constants_as_inputs(jaxpr), []

    def record(eqn: Equation, kinds: list[Kind]) -> list[Kind]:
        steps.extend(steps_of(eqn, kinds))
        return [max(kinds, default=Kind.SHARED)] * len(eqn.outvars)

    constants = [Kind.SHARED] * (len(jaxpr.invars) - len(kinds))
    walk(jaxpr, [*constants, *kinds], record, lambda *_: Kind.SHARED)
    return steps


class RowCosts(NamedTuple):
    """For one row, whose function has inputs of the given kinds."""

    multiply_adds: int
    widest: int
    """The size of the largest value that is computed from the row."""
    moved: int
    """The size of the row and its result."""
    own_parameters: int
    shared_parameters: int

    @classmethod
    def of(cls, jaxpr: Jaxpr, kinds: Sequence[Kind]) -> "RowCosts":
        """Work on parameters alone doesn't count."""
        steps = [step for step in all_steps(jaxpr, kinds) if step.kind is Kind.ROWS]
        shared, own, row = (
            sum(size_of(var) for var, k in zip(jaxpr.invars, kinds, strict=True) if k is kind)
            for kind in Kind
        )
        widest = largest(var for step in steps for var in step.eqn.outvars)
        moved = row + sum(map(size_of, jaxpr.outvars))
        return cls(max(sum(step.multiply_adds for step in steps), 1), widest, moved, own, shared)
