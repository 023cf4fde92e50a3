"""The part of a graph that computes one row of some values."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax

from jaxroute.sparse._optimizers.graph import Value, reachable
from jaxroute.sparse._optimizers.row_steps import on_one_row, operand_axes


class Slice(NamedTuple):
    """A value's entry for one row, along `axis`; or with None, the whole value."""

    value: Value
    axis: int | None = 0


def _operands(part: Slice) -> list[Slice] | None:
    """None if the slice must be handed in."""
    step = part.value.step
    if step is None or part.axis is None or len(step.results) != 1:
        return None
    axes = operand_axes(step, part.axis)
    return None if axes is None else list(map(Slice, step.operands, axes))


class RowProgram:
    """Computes slices of values from those of others, and so never makes a whole table.

    Attributes:
      reads: The slices that it needs: of inputs, and of values that can only be computed whole.
      shared: The values that it needs whole.
    """

    def __init__(self, outputs: Sequence[Slice]) -> None:
        self._outputs = outputs
        parts = reachable(outputs, lambda part: _operands(part) or ())
        handed_in = [part for part in parts if _operands(part) is None]
        self._computed = sorted(
            (part for part in parts if _operands(part) is not None), key=lambda p: p.value.number
        )
        self.reads = [part for part in handed_in if part.axis is not None]
        whole = [part.value for part in handed_in if part.axis is None]
        self._literals = [value for value in whole if value.literal is not None]
        self.shared = [value for value in whole if value.literal is None]

    def run(
        self,
        id_: jax.Array,
        rows: Mapping[Slice, jax.Array],
        shared: Sequence[jax.Array],
    ) -> list[jax.Array]:
        """Returns the outputs for row `id_`."""
        known: dict[Slice, Any] = {Slice(value, None): value.literal for value in self._literals}
        known |= {Slice(value, None): x for value, x in zip(self.shared, shared, strict=True)}
        known |= rows
        for part in self._computed:
            operands = [known[operand] for operand in _operands(part) or ()]
            assert part.value.step is not None and part.axis is not None
            known[part] = on_one_row(part.value.step, part.axis, id_, operands)
        return [known[part] for part in self._outputs]
