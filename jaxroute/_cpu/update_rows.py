"""The kernel of `update_rows`, which sums, updates and writes each row in one pass."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxroute._core.ids import NOWHERE
from jaxroute._cpu.bridge import buffers, call_kernel, parts_for
from jaxroute._cpu.compiling import inlined
from jaxroute._cpu.memory import CACHE_LINE, clamp
from jaxroute._cpu.rule import translate
from jaxroute._cpu.rule_code import Program, apply_rule, clear_slot, prefetch_tables
from jaxroute._cpu.sum_runs import run_operands, sum_run
from jaxroute._cpu.tiles import tile_width

# How many slots ahead the tables' rows start loading.
AHEAD = 8


@inlined
def has_nonzero(values: Any, first: int, width: int) -> bool:
    """Nearly always, the first column answers."""
    column = 0
    while column < width and values[first + column] == 0:
        column += 1
    return column < width


@inlined
def has_nonzero_member(
    values: Any, index: Any, weights: Any, start: int, end: int, width: int
) -> bool:
    """Tells a run whose members cancel from a run of zeros."""
    found = False
    for member in range(clamp(start, 0, len(index)), clamp(end, 0, len(index))):
        row, has_weight = index[member], len(weights) == 0 or weights[member] != 0
        if has_weight and 0 <= row < len(values) // width:
            found |= has_nonzero(values, row * width, width)
    return found


def update_rows(
    sums: Any,
    tables: Sequence[jax.Array],
    shared: Sequence[jax.Array],
    skip_all: jax.Array,
    rule: Any,
    writes: Sequence[tuple[int, bool]],
    per_slot: Sequence[Any],
    skip_zeros: bool,
) -> tuple[Sequence[jax.Array], Sequence[jax.Array], jax.Array]:
    """Returns the written tables, the per-slot results and the ids, or raises UntranslatableError.

    The rule's first results go to `writes`: the position of a table, and whether to add to it.
    """
    (ids, runs, values), width = sums, math.prod(sums.values.shape[1:])
    instructions, results, floats = translate(rule, width)
    places = [("table", math.prod(table.shape[1:]) > 1) for table in tables]
    places += [("shared", x.size > 1) for x in shared]
    places += [("floats", False), *(("slot", math.prod(x.shape[1:]) > 1) for x in per_slot)]
    inputs = [*tables, *shared, np.array(floats, np.float32)]
    targets = [*writes, *((len(inputs) + k, False) for k in range(len(per_slot)))]
    stores = [(buffer, k, adds) for (buffer, adds), k in zip(targets, results, strict=True)]
    program = Program(width, instructions, places, stores).to_text()

    # The rule's buffers follow one another, across the end of the operands.
    operands, dtypes = run_operands(runs, values)
    operands += [ids, skip_all, np.array([min(map(len, tables), default=2**31 - 1)], np.int32)]
    dtypes += " int32 bool int32"
    first_of_rule = len(operands)
    operands += inputs
    rule_dtypes = " ".join(str(x.dtype) for x in (*inputs, *per_slot))
    first_of_own = len(operands) + len(per_slot)
    combining, tile = "add" if runs.weights is None else "weigh", tile_width(width)

    def update_each_row(frame: int, part: int, parts: int) -> None:
        values, index, weights, bounds, ids, skip_all, size = buffers(frame, 0, dtypes)
        spans = buffers(frame, first_of_rule, rule_dtypes)
        updated_ids, scratch = buffers(frame, first_of_own, "int32 float32")
        slots, at, limit = len(ids), len(scratch) // parts * part, 0 if skip_all[0] else size[0]
        for slot in range(slots * part // parts, slots * (part + 1) // parts):
            id_ = ids[slot]
            is_live = 0 <= id_ < limit
            if is_live:
                prefetch_tables(spans, ids[clamp(slot + AHEAD, 0, slots - 1)], program)
                start, end = bounds[slot], bounds[slot + 1]
                sum_run(
                    values, index, weights, start, end, scratch, at, width, tile, combining, False
                )
                if skip_zeros and not has_nonzero(scratch, at, width):
                    is_live = has_nonzero_member(values, index, weights, start, end, width)
            if is_live:
                apply_rule(spans, id_, slot, scratch, at, program)
            else:
                clear_slot(spans, slot, program)
            updated_ids[slot] = id_ if is_live else NOWHERE

    parts = parts_for((runs.indices.size + ids.size * len(tables)) * width)
    scratch = jax.ShapeDtypeStruct((parts, width + CACHE_LINE // 2), np.float32)
    own = [*per_slot, jax.ShapeDtypeStruct(ids.shape, np.int32), scratch]
    written = [jax.ShapeDtypeStruct(tables[k].shape, tables[k].dtype) for k, _ in writes]
    in_place = {first_of_rule + k: len(own) + n for n, (k, _) in enumerate(writes)}
    outputs = call_kernel(update_each_row, operands, [*own, *written], parts, in_place)
    return outputs[len(own) :], outputs[: len(per_slot)], outputs[len(per_slot)]
