"""Finds an optimizer's weight decay, so that idle rows can catch up on it.

Decay is a term `factor * weights` that goes straight into the update: through sums, casts and
factors that all rows share, but through no state. Dense training multiplies an idle row by
`1 + slope` in each step, where `slope` is that term's factor in the end.

A limit on the update or on the new weights, such as a clip, may let decay through. Whether it does
depends on the row, so a weight catches up only if it would have. Any other dependence on the
weights is unproved, and leaves a parameter with no catching up at all.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxroute._core.jaxprs import COPIES
from jaxroute.sparse._optimizers.graph import (
    Step,
    Value,
    array_ancestors,
    array_descendants,
    known_zeros,
    reachable,
)
from jaxroute.sparse._optimizers.update_trace import UpdateTrace

_RECASTS = {*COPIES, "convert_element_type", "reduce_precision", "real", "imag", "complex"}
_RECASTS |= {"reshape", "squeeze", "transpose", "broadcast_in_dim"}
_SIGNS = {"add": (1, 1), "add_any": (1, 1), "sub": (1, -1), "neg": (-1,)}
_CLIPS = {"max", "min", "clamp"}


class Term(NamedTuple):
    """Says that on an idle row, a value is a multiple of one parameter's weights."""

    parameter: int
    bare: int
    """How many times the weights are in it with no factor: 1 in new weights, 0 in an update."""
    is_scaled: bool
    copy_of: Value | None = None
    """The operand that has the same slope, if the step only passes it on."""
    is_uneven: bool = False
    """Whether a factor differs from place to place, as a mask does."""
    is_limited: bool = False


class Decay(NamedTuple):
    """The decay of one parameter: the terms from its weights to its update, which is the last."""

    terms: dict[Value, Term]
    is_uneven: bool

    @property
    def limits(self) -> list[tuple[Value, Value]]:
        """Pairs of values that are equal wherever a limit lets decay through."""
        return [
            (value, term.copy_of)
            for value, term in self.terms.items()
            if term.copy_of and value.step and value.step.name not in _RECASTS
        ]

    def slope(self, compute: Callable[[Value], Any], dtype: Any) -> jax.Array:
        """This step's slope. `compute` gives the value of a scalar."""
        slopes: dict[Value, Any] = {}
        for value, term in self.terms.items():
            step = value.step
            if step is None or term.copy_of:
                slopes[value] = slopes[term.copy_of] if term.copy_of else jnp.ones((), dtype)
                continue
            own = [slopes.get(x, jnp.zeros((), dtype)) for x in step.operands]
            if step.name in _SIGNS:
                slopes[value] = sum(s * x for s, x in zip(_SIGNS[step.name], own, strict=True))
            elif step.name == "select_n":
                which = compute(_scalar_in(step.operands[0]) or value)
                slopes[value] = lax.select_n(jnp.asarray(which).astype(jnp.int32), *own[1:])
            else:
                scaled, factor = _sorted_factors(step, self.terms)
                number = jnp.real(compute(_scalar_in(factor) or value)).astype(dtype)
                slopes[value] = slopes[scaled] * (number if step.name == "mul" else 1 / number)
        return slopes[next(reversed(slopes))]


def _scalar_in(value: Value) -> Value | None:
    """The scalar that fills `value`, if one does."""
    while value.shape and value.step and value.step.name in _RECASTS - {"imag", "complex"}:
        value = value.operands[0]
    return None if value.shape else value


def _sorted_factors(step: Step, terms: dict[Value, Term]) -> list[Value]:
    return step.operands if step.name == "div" or step.operands[0] in terms else step.operands[::-1]


class _Finder:
    """Follows the weights through a trace."""

    def __init__(self, trace: UpdateTrace) -> None:
        steps, pairs = trace.steps, zip(trace.state, trace.new_state, strict=True)
        moving = [
            x for x in (*trace.grads, *(old for old, new in pairs if old is not new)) if x.shape
        ]
        self.terms = {x: Term(k, 1, False) for k, x in enumerate(trace.params) if x.shape}
        self._shapes = [x.shape for x in trace.params]
        self._from_gradients = array_descendants(steps, moving)
        self._data = self._from_gradients | array_descendants(steps, self.terms)
        self._noise = array_descendants(
            steps, (s.results[0] for s in steps if s.name == "random_bits")
        )
        self._zeros, self._stored = known_zeros(steps), trace.feeding_state()
        # What depends on the weights in some other way, and what has a constant added to it.
        self._unproved: set[Value] = set()
        self._shifted: set[Value] = set()
        for step in steps:
            self._visit(step)

    def _is_shifted(self, x: Value) -> bool:
        is_constant = x not in self._data and x not in self._zeros and x not in self._noise
        return is_constant or x in self._shifted

    def _visit(self, step: Step) -> None:
        arrays, operands = [x for x in step.results if x.shape], step.operands
        is_sum, shifted = (
            step.name in _SIGNS or step.name in _RECASTS,
            list(map(self._is_shifted, operands)),
        )
        if (is_sum and any(shifted)) or (step.name in ("mul", "div") and all(shifted)):
            self._shifted.update(arrays)
        owners = {self.terms[x].parameter for x in operands if x in self.terms}
        if step.name == "mul" and not self._zeros.isdisjoint(operands):
            return
        term = self._term_of(step) if len(owners) == len(arrays) == 1 else None
        if term and not (term.is_scaled and arrays[0] in self._stored):
            self.terms[arrays[0]] = term
        elif owners or not self._unproved.isdisjoint(operands):
            # What the state takes in acts only on touched rows, like the state itself.
            self._unproved.update(x for x in arrays if x not in self._stored)

    def _term_of(self, step: Step) -> Term | None:
        own = {x: self.terms[x] for x in step.operands if x in self.terms}
        first, term = next(iter(own.items()))
        merged = Term(
            term.parameter,
            bare=0,
            is_scaled=any(each.is_scaled for each in own.values()),
            is_uneven=any(each.is_uneven for each in own.values()),
            is_limited=any(each.is_limited for each in own.values()),
        )
        if step.name in _RECASTS:
            return term._replace(copy_of=first)
        if step.name in ("mul", "div"):
            return self._product(step, merged)
        others = [x for x in step.operands[step.name == "select_n" :] if x not in own]
        if not self._unproved.isdisjoint(others):
            return None
        if step.name in _CLIPS:
            return self._limited(step, [x for x in own if x in self._from_gradients])
        if any(map(self._is_shifted, others)):
            return None
        if step.name in _SIGNS:
            if merged.is_limited and len(self._from_gradients & own.keys()) > 1:
                # A clip is then part of some other function, as in `x - clip(x)`.
                return None
            pairs = zip(_SIGNS[step.name], step.operands, strict=True)
            return merged._replace(bare=sum(sign * own[x].bare for sign, x in pairs if x in own))
        if step.name != "select_n":
            return None
        if step.operands[0] not in self._data:
            return merged._replace(is_uneven=merged.is_uneven or not _scalar_in(step.operands[0]))
        # A choice between the update and one that sets the weights to zero is a limit too.
        kept = [
            x for x in step.operands[1:] if x not in own or own[x].bare != -1 or own[x].is_scaled
        ]
        return self._limited(step, kept)

    def _limited(self, step: Step, candidates: list[Value]) -> Term | None:
        """The term of a step that passes its one candidate on, up to a limit."""
        if len(candidates) != 1 or (term := self.terms.get(candidates[0])) is None:
            return None
        if {step.results[0].shape, candidates[0].shape} != {self._shapes[term.parameter]}:
            return None
        return term._replace(copy_of=candidates[0], is_limited=True)

    def _product(self, step: Step, merged: Term) -> Term | None:
        scaled, factor = _sorted_factors(step, self.terms)
        if factor not in self._data:
            return merged._replace(
                is_scaled=True, is_uneven=merged.is_uneven or not _scalar_in(factor)
            )
        # New weights times a clipped factor of their own, as under a maximum norm.
        if scaled in self.terms and self.terms[scaled].bare == 1 and scaled in self._from_gradients:
            steps = (x.step for x in array_ancestors([factor]) - array_ancestors([scaled]))
            if any(each and each.name in (*_CLIPS, "select_n") for each in steps):
                return self._limited(step, [scaled])
        return None


def find_decay(trace: UpdateTrace) -> dict[int, Decay]:
    """The decay of each parameter that has any, by its position among the leaves."""
    terms, found = _Finder(trace).terms, {}

    def sources(value: Value) -> list[Value]:
        copied = terms[value].copy_of
        return [copied] if copied else [x for x in value.operands if x in terms]

    for k, update in enumerate(trace.updates):
        if (term := terms.get(update)) and term.is_scaled and term.parameter == k:
            path = sorted(reachable([update], sources), key=lambda value: value.number)
            found[k] = Decay({value: terms[value] for value in path}, term.is_uneven)
    return found
