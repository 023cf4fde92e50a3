"""Work that runs a tile at a time, and its derivatives, which are such work again.

Derivatives start from each tile's inputs. So they hold one tile's activations and one group's
parameters at a time, at the price of computing the forward pass twice.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.interpreters import ad

from jaxroute._core.arrays import is_inexact
from jaxroute._core.costs import Kind, RowCosts, assumed
from jaxroute._mesh.local import run_locally
from jaxroute._mesh.sharding import stacked_type, varying_axes, zeros_like
from jaxroute._primitives.forms import tile_rows
from jaxroute._primitives.over_groups import Program
from jaxroute._primitives.tile_loop import Stage, loop_over_tiles


class Limits(NamedTuple):
    """A turn costs multiply-adds, and more for each parameter that it reads and adds up."""

    turn_cost: int
    parameter_cost: int
    most_values: int


CPU, ACCELERATOR = Limits(500_000, 12, 2**24), Limits(10**9, 200, 2**27)


class Part(NamedTuple):
    """An operand or result. `aval` is that of one row or group."""

    kind: Kind
    aval: Any


@dataclasses.dataclass(frozen=True)
class Tiled:
    """A `Work`."""

    stages: tuple[Stage, ...]
    costs: tuple[RowCosts | None, ...]
    """For each stage. One that has None takes a single row in each turn."""
    inputs: tuple[Part, ...]
    outputs: tuple[Part, ...]
    flag_type: Any
    lockstep_axes: frozenset[Any]
    derivative_of: "Derivative | None" = None

    @property
    def operand_kinds(self) -> tuple[Kind, ...]:
        """See `Work`."""
        return tuple(part.kind for part in self.inputs)

    @property
    def result_kinds(self) -> tuple[Kind, ...]:
        """See `Work`."""
        return tuple(part.kind for part in self.outputs)

    def program(self, platform: str, rows: Any, groups: int) -> Program:
        """Traces the stages at once, since a device's own types don't suit derivative rules."""
        limits = CPU if platform in ("cpu", "static") else ACCELERATOR
        sizes = [_tile_size(c, limits, assumed(rows), groups) if c else 1 for c in self.costs]
        traced = list(map(self._traced, self.stages, sizes))

        def run(bounds: jax.Array, operands: Any, types: Any) -> list[jax.Array]:
            axes = varying_axes(bounds) - self.lockstep_axes
            stages = [
                (stage._replace(body=run_locally(jaxpr, axes)), size)
                for stage, jaxpr, size in zip(self.stages, traced, sizes, strict=True)
            ]
            zeros = list(zip(self.result_kinds, map(zeros_like, types), strict=True))
            operands = list(zip(self.operand_kinds, operands, strict=True))
            return loop_over_tiles(stages, bounds[:-1], bounds[1:], operands, zeros, platform)

        return run

    def _traced(self, stage: Stage, size: int) -> Any:
        parts = [Part(Kind.ROWS, self.flag_type), *(self.inputs[k] for k in stage.reads)]
        types = [stacked_type(aval, size) if kind is Kind.ROWS else aval for kind, aval in parts]
        return jax.make_jaxpr(stage.body)(*types)

    def push_forward(self, run: Any, operands: Any, tangents: Any, types: Any) -> list[Any]:
        """See `Work`."""
        moving = tuple(k for k, tangent in enumerate(tangents) if tangent is not None)
        inexact = tuple(k for k, y in enumerate(types) if is_inexact(y))
        derivative = Derivative(self, moving, inexact, is_forward=True)
        return derivative.apply(run, operands, tangents, types)

    def pull_back(self, run: Any, operands: Any, cotangents: Any) -> list[Any]:
        """See `Work`. Only a derivative is linear, and its transpose is the other mode's."""
        assert self.derivative_of is not None
        work, takes, gives, is_forward = self.derivative_of
        primals, linear = operands[: len(work.inputs)], operands[len(work.inputs) :]
        given = {k: c for k, c in zip(gives, cotangents, strict=True) if c is not None}
        wanted = {
            k: x.aval for k, x in zip(takes, linear, strict=True) if ad.is_undefined_primal(x)
        }
        transpose = Derivative(work, tuple(given), tuple(wanted), not is_forward)
        results = transpose.apply(run, primals, given, wanted)
        return [*[None] * len(primals), *(results[k] for k in takes)]


class Derivative(NamedTuple):
    """Forward, from tangents of the inputs in `takes` to those of the outputs in `gives`.

    Backward, from cotangents of the outputs in `takes` to those of the inputs in `gives`.
    """

    work: Tiled
    takes: tuple[int, ...]
    gives: tuple[int, ...]
    is_forward: bool

    def apply(self, run: Any, primals: Sequence[Any], seeds: Any, types: Any) -> list[Any]:
        """`seeds` is indexed as `takes` is. `types` and the result are indexed as `gives` is."""
        work = self.work
        sources, targets = (work.inputs, work.outputs)[:: 1 if self.is_forward else -1]
        each = zip(map(self._stage, work.stages), work.costs, strict=True)
        kept = [(stage, costs) for stage, costs in each if stage]
        if not kept:
            return [None] * len(targets)
        derived = dataclasses.replace(
            work,
            stages=tuple(stage for stage, _ in kept),
            costs=tuple(costs for _, costs in kept),
            inputs=(*work.inputs, *(sources[k] for k in self.takes)),
            outputs=tuple(targets[k] for k in self.gives),
            derivative_of=self,
        )
        operands = [*primals, *(seeds[k] for k in self.takes)]
        results = run(derived, operands, [types[k] for k in self.gives])
        return list(map(dict(zip(self.gives, results, strict=True)).get, range(len(targets))))

    def _stage(self, stage: Stage) -> Stage | None:
        order = 1 if self.is_forward else -1
        sources, targets = (stage.reads, stage.writes)[::order]
        takes = [k for k in sources if k in self.takes]
        gives = [k for k in targets if k in self.gives]
        if not takes or not gives:
            return None
        moving, moved = (takes, gives)[::order]

        def body(live: jax.Array, *parts: jax.Array) -> Sequence[jax.Array]:
            primals, seeds = dict(zip(stage.reads, parts, strict=False)), parts[len(stage.reads) :]

            def of_moving(*values: jax.Array) -> tuple[jax.Array, ...]:
                inputs = primals | dict(zip(moving, values, strict=True))
                results = stage.body(live, *inputs.values())
                return tuple(results[stage.writes.index(k)] for k in moved)

            point = tuple(primals[k] for k in moving)
            if self.is_forward:
                return jax.jvp(of_moving, point, seeds)[1]
            return jax.vjp(of_moving, *point)[1](seeds)

        reads = (*stage.reads, *(len(self.work.inputs) + self.takes.index(k) for k in takes))
        return Stage(body, stage.groups, reads, tuple(map(self.gives.index, gives)))


def _tile_size(costs: RowCosts, limits: Limits, rows: int, groups: int) -> int:
    """Larger tiles take fewer turns, but each group's last one is half filler."""
    mean, parameters = rows / groups, costs.own_parameters + costs.shared_parameters
    turn_cost = limits.turn_cost + limits.parameter_cost * parameters
    balanced = math.sqrt(2 * mean * turn_cost / costs.multiply_adds)
    size = math.ceil(min(balanced, mean + 2 * math.sqrt(mean), limits.most_values / costs.widest))
    return tile_rows(min(size if size < 16 else 16 * math.ceil(size / 16), rows))
