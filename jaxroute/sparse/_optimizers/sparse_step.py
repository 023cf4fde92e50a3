"""Runs an optimizer's graph, with a rule for one row in place of each table."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxroute._core.arrays import accumulator_dtype, per_row
from jaxroute._core.derivatives import widened
from jaxroute._core.ids import NOWHERE
from jaxroute._core.jaxprs import bind
from jaxroute._mesh.sharding import vary_together
from jaxroute._mesh.updates import Unsummed
from jaxroute._primitives.update_rows import RowSums, Updated, Write
from jaxroute.sparse._lookups import Lookups
from jaxroute.sparse._optimizers.decay import Decay
from jaxroute.sparse._optimizers.graph import Step, Value, reachable
from jaxroute.sparse._optimizers.row_program import RowProgram, Slice
from jaxroute.sparse._optimizers.row_steps import REDUCTIONS, without
from jaxroute.sparse._optimizers.row_wise import NEUTRAL
from jaxroute.sparse._optimizers.split import Split
from jaxroute.sparse._optimizers.update_trace import UpdateTrace
from jaxroute.sparse._row_grad import RowGrad, row_grad, update_touched, updated_row, write_for
from jaxroute.sparse._state import DecayClock, Product


class Table(NamedTuple):
    """What a step has for one table, besides the optimizer's own state."""

    grad: RowGrad
    sums: RowSums | Unsummed
    weights: jax.Array | None
    clock: DecayClock | None
    seed: jax.Array | None


class TableResult(NamedTuple):
    """What a step makes of one table. `weights` have the update added already."""

    update: RowGrad
    weights: jax.Array | None
    clock: DecayClock | None
    state: list[jax.Array]


class Row(NamedTuple):
    """What a rule knows of one row once the optimizer has run on it."""

    id: jax.Array
    results: list[jax.Array]
    weights: jax.Array | None
    catch_up: jax.Array | None
    """What the decay of its idle steps adds to its weights."""


class SparseStep:
    """One run of the graph. Each value is computed once, and only if something needs it."""

    def __init__(self, trace: UpdateTrace, split: Split, tables: dict[int, Table]) -> None:
        self._trace, self._split, self._tables = trace, split, tables
        self._computed: dict[Value, Any] = {}

    def run_effects(self) -> None:
        """Runs the steps that print or call back, although nothing uses their results."""
        for step in self._trace.steps:
            if step.eqn.effects and step.branches and not step.results:
                is_taken = jnp.stack([self.compute(index) == k for index, k in step.branches]).all()
                lax.cond(
                    is_taken, partial(bind, step.eqn, list(map(self.compute, step.operands))), list
                )
            elif step.eqn.effects and not any(map(self._split.rows.get, step.results)):
                self._run(step)

    def compute(self, value: Value) -> Any:
        """A value that doesn't have a table's rows."""

        def missing(value: Value) -> list[Value]:
            operands = [] if value in self._computed else value.operands
            return [x for x in operands if x not in self._split.rows]

        for each in sorted(reachable([value], missing), key=lambda x: x.number):
            if each.step and each not in self._computed:
                self._run(each.step)
        return self._computed.get(value, value.given)

    def _run(self, step: Step) -> None:
        if step.results and step.results[0] in self._computed:
            return
        if any(map(self._split.rows.get, step.operands)):
            results = [self._reduce_over_rows(step)]
        else:
            operands = [
                self._computed[x] if x in self._computed else self.compute(x) for x in step.operands
            ]
            results = bind(step.eqn, operands)
        self._computed.update(zip(step.results, results, strict=True))

    def _reduce_over_rows(self, step: Step) -> jax.Array:
        (operand,), reduce = step.operands, REDUCTIONS[step.name]
        k, axis = self._split.rows[operand]
        within_row = without(axis, step.eqn.params["axes"])
        done = self._for_each_row(
            k, [Slice(operand, axis)], lambda row, _: [reduce(row.results[0], within_row)]
        )
        (per_row_result,) = done.per_slot
        neutral = jnp.asarray(NEUTRAL[step.name], per_row_result.dtype)
        is_touched = per_row(done.ids != NOWHERE, per_row_result)
        return reduce(jnp.where(is_touched, per_row_result, neutral), [0])

    def update_table(self, k: int, decay: Decay | None) -> TableResult:
        """Runs the optimizer on table k's touched rows."""
        trace, (grad, _, weights, clock, seed) = self._trace, self._tables[k]
        positions = self._split.state_of[k]
        outputs = [Slice(trace.updates[k]), *(Slice(trace.new_state[p]) for p in positions)]
        written: list[tuple[Any, Write]] = [(trace.state[p].given, "set") for p in positions]
        now = clock and clock.now
        if now and decay:
            now = now.times_one_plus(decay.slope(self.compute, now.mantissa.dtype))
        if clock:
            written.extend((stamp, "set") for stamp in clock.at_last_touch)
        if weights is not None:
            written.append((weights, write_for(weights)))

        def finish(row: Row, extras: Any) -> list[Any]:
            (update, *state), (now, seed) = row.results, extras
            update = update.astype(accumulator_dtype(grad.dtype, update.dtype))
            if row.catch_up is not None:
                update += row.catch_up.astype(update.dtype)
            new = [] if row.weights is None else [updated_row(row.id, row.weights, update, seed)]
            return [*state, *(now or ()), *new, update]

        done = self._for_each_row(
            k, outputs, finish, written, (now, seed), decay.limits if decay else ()
        )
        state, rest = done.tables[: len(positions)], done.tables[len(positions) :]
        lookups = vary_together(Lookups(done.ids, done.per_slot[0]))
        return TableResult(
            row_grad(lookups, grad, "distinct", jnp.array(False), seed),
            None if weights is None else rest[-1],
            now and DecayClock(now, Product(*rest[:2])),
            state,
        )

    def _for_each_row(
        self,
        k: int,
        outputs: list[Slice],
        finish: Callable[[Row, Any], list[Any]],
        written: Sequence[tuple[Any, Write]] = (),
        extras: Any = None,
        limits: Sequence[tuple[Value, Value]] = (),
    ) -> Updated:
        """Computes `outputs` on rows that have caught up. `finish` gives what to write and keep."""
        program = RowProgram([*outputs, *(Slice(value) for pair in limits for value in pair)])
        trace, (grad, sums, weights, clock, _) = self._trace, self._tables[k]
        own = [Slice(trace.grads[k]), *([] if weights is None else [Slice(trace.params[k])])]
        reads = {part: self._rows_first(part) for part in program.reads if part not in own}
        moving = [own[0], *(part for part in reads if part.value in self._split.rows)]
        stamps = clock.at_last_touch if clock else ()
        # An array that is both read and written must be one operand, or XLA would copy it.
        arrays = [array for array, _ in written]
        for array in (*reads.values(), *stamps, *([] if weights is None else [weights])):
            if not any(array is other for other in arrays):
                arrays.append(array)
        shared = list(map(self.compute, program.shared)), clock and clock.now, extras
        shared, structure = jax.tree.flatten(shared)

        def rule(id_: jax.Array, total: jax.Array, rows: list[Any], shared: list[Any]) -> list[Any]:
            row_of = {id(array): row for array, row in zip(arrays, rows, strict=True)}
            shared, now, extras = structure.unflatten(shared)
            inputs = {part: row_of[id(array)] for part, array in reads.items()}
            inputs[own[0]] = total.astype(own[0].value.aval.dtype)
            stored = catch_up = None
            if weights is not None:
                stored = row_of[id(weights)]
                inputs[own[1]] = wide = widened(stored)
                if now:
                    owed = now.over(Product(*(row_of[id(stamp)] for stamp in stamps)))
                    caught_up = wide * owed.astype(wide.dtype)
                    if limits:
                        idle = inputs | {part: jnp.zeros_like(inputs[part]) for part in moving}
                        pairs = program.run(id_, idle, shared)[len(outputs) :]
                        for limited, free in zip(pairs[::2], pairs[1::2], strict=True):
                            caught_up = jnp.where(limited == free, caught_up, wide)
                    inputs[own[1]], catch_up = caught_up, caught_up - wide
            results = program.run(id_, inputs, shared)[: len(outputs)]
            return finish(Row(id_, results, stored, catch_up), extras)

        writes = [how for _, how in written]
        return update_touched(rule, grad, sums, arrays, writes, list(map(jnp.asarray, shared)))

    def _rows_first(self, part: Slice) -> jax.Array:
        whole = self.compute(part.value)
        return jnp.moveaxis(whole, part.axis, 0) if part.axis else whole
