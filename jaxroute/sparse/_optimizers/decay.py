"""Finds an optimizer's weight decay, so that idle rows can catch up on it.

Decay is a term `factor * weights` that goes straight into the update: through sums, casts, clips
and factors that don't come from the gradients, weights or moments, but through no state. Dense
training multiplies an idle row by `1 + slope` in each step, where `slope` is that term's factor.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxroute.sparse._optimizers.graph import (
    Step,
    Value,
    array_descendants,
    known_zeros,
    reachable,
)
from jaxroute.sparse._optimizers.row_program import RowProgram, Slice
from jaxroute.sparse._optimizers.row_steps import COPIES, row_shape
from jaxroute.sparse._optimizers.update_trace import UpdateTrace

_LINEAR = {
    *COPIES,
    *["add", "add_any", "sub", "neg", "convert_element_type", "reduce_precision", "select_n"],
    *["reshape", "squeeze", "transpose", "broadcast_in_dim", "real", "imag", "complex"],
}
_CLIPS = {"max", "min", "clamp"}
# Small enough to pass any clip, and positive so as to pass `keep_params_nonnegative`.
_PROBE_WEIGHT = 2.0**-12


class Decay(NamedTuple):
    """The decay of one parameter."""

    path: set[Value]
    """The values on the way from the weights to the update."""
    is_uneven: bool
    """Whether it depends on a constant that differs from place to place, such as a mask."""


def find_decay(trace: UpdateTrace) -> dict[int, Decay]:
    """The decay of each parameter that has any, by its position among the leaves."""
    changing = [
        old for old, new in zip(trace.state, trace.new_state, strict=True) if old is not new
    ]
    data = {x for x in (*trace.grads, *trace.params, *changing) if x.shape}
    placed = {x for step in trace.steps for x in step.operands if x.shape and not x.step} - data
    placed |= {step.results[0] for step in trace.steps if step.name == "iota"}
    data, placed = (array_descendants(trace.steps, start) for start in (data, placed))
    zeros, stored = known_zeros(trace.steps), trace.feeding_state()

    owner = {x: k for k, x in enumerate(trace.params) if x.shape}
    scaled: set[Value] = set()
    uneven: set[Value] = set()
    for step in trace.steps:
        carried = [x for x in step.operands if x in owner]
        if len({owner[x] for x in carried}) != 1:
            continue
        result, is_scaled = (
            step.results[0] if step.results else None,
            not scaled.isdisjoint(carried),
        )
        if step.name in ("mul", "div"):
            factor = step.operands[step.name == "div" or step.operands[0] in owner]
            if factor in data or factor in zeros:
                continue
            is_scaled = True
        elif step.name not in _LINEAR and not (is_scaled and step.name in _CLIPS):
            continue
        if result is None or (is_scaled and result in stored):
            continue
        owner[result] = owner[carried[0]]
        if is_scaled:
            scaled.add(result)
        if not uneven.isdisjoint(carried) or not placed.isdisjoint(_modifiers(step)):
            uneven.add(result)
    return {
        k: Decay(set(reachable([u], lambda x: filter(owner.__contains__, x.operands))), u in uneven)
        for k, u in enumerate(trace.updates)
        if u in scaled and owner[u] == k
    }


def _modifiers(step: Step) -> list[Value]:
    """The operands that decide how much of a term gets through."""
    if step.name == "select_n":
        return step.operands[:1]
    return step.operands if step.name in ("mul", "div", *_CLIPS) else []


def probe_slope(
    decay: Decay, program: RowProgram, weights: Value, shared: list[jax.Array]
) -> jax.Array:
    """This step's slope, read from a row with no gradient. `program` gives the update first."""
    rows = {
        part: jnp.zeros(row_shape(part.value.shape, part.axis or 0), part.value.aval.dtype)
        for part in program.reads
    }

    def on_path_only(value: Value, row: jax.Array) -> jax.Array:
        return row if value in decay.path else lax.stop_gradient(row)

    def update(row: jax.Array) -> jax.Array:
        return program.run(jnp.int32(0), rows | {Slice(weights): row}, shared, on_path_only)[0]

    ones = jnp.ones_like(rows[Slice(weights)])
    return jax.jvp(update, (ones * _PROBE_WEIGHT,), (ones,))[1].real.max(initial=-jnp.inf)
