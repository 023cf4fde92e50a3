"""The kernels of `sum_runs` and `spread_runs`."""

import math
from typing import Any

import jax
import numpy as np

from jaxroute._core.ids import NOWHERE
from jaxroute._cpu.bridge import ask_for_huge_pages, buffers, call_kernel, parts_for
from jaxroute._cpu.compiling import inlined
from jaxroute._cpu.memory import clamp, prefetch_row
from jaxroute._cpu.tiles import combined, filled, store, tile_width

# How many members ahead a row starts loading.
AHEAD = 32


@inlined
def sum_run(
    rows: Any,
    index: Any,
    weights: Any,
    start: int,
    end: int,
    out: Any,
    at: int,
    width: int,
    tile: int,
    combining: str,
    mark_bad: bool,
) -> None:
    """Writes the result of one run to `out[at:at + width]`. From `width` on, all is static."""
    size, members = len(rows) // width, len(index)
    for step in range((width + tile - 1) // tile):
        column = clamp(step * tile, 0, width - tile)
        # Minus zero is the one value that changes nothing that it is added to.
        total, is_empty, is_bad = filled(-np.inf if combining == "max" else -0.0, tile), True, False
        for member in range(clamp(start, 0, members), clamp(end, 0, members)):
            if step == 0:
                prefetch_row(
                    rows, index[member + AHEAD if member + AHEAD < members else member], width
                )
            row = index[member]
            if 0 <= row < size:
                weight = weights[member] if combining == "weigh" else 1.0
                total, is_empty = (
                    combined(total, rows, row * width + column, weight, combining),
                    False,
                )
            elif mark_bad and row != NOWHERE:
                is_bad = True
        if is_bad or is_empty:
            total = filled(np.nan if is_bad else 0.0, tile)
        store(out, at + column, total)


def run_operands(runs: Any, rows: jax.Array) -> tuple[list[Any], str]:
    """The rows, index, weights and bounds, and their dtypes. What is missing is empty."""
    weights = np.zeros(0, np.float32) if runs.weights is None else runs.weights
    bounds = np.zeros(0, np.int32) if runs.bounds is None else runs.bounds
    return [rows, runs.indices, weights, bounds], f"{rows.dtype} int32 {weights.dtype} int32"


def sum_runs(runs: Any, rows: jax.Array, result: Any, reduction: str, mark_bad: bool) -> jax.Array:
    """See the primitive."""
    width, (operands, dtypes) = math.prod(rows.shape[1:]), run_operands(runs, rows)
    combining = "copy" if runs.each_alone else reduction
    combining, tile = combining if runs.weights is None else "weigh", tile_width(width)
    dtypes += f" bool {result.dtype}"
    operands.append(runs.broken if mark_bad and runs.broken is not None else np.zeros(0, bool))

    def sum_each_run(frame: int, part: int, parts: int) -> None:
        rows, index, weights, bounds, broken, out = buffers(frame, 0, dtypes)
        count = len(out) // width
        length = len(index) // count
        if part == 0:
            ask_for_huge_pages(out)
        for run in range(count * part // parts, count * (part + 1) // parts):
            start, end = run * length, (run + 1) * length
            if len(bounds):
                start, end = bounds[run], bounds[run + 1]
            sum_run(
                rows, index, weights, start, end, out, run * width, width, tile, combining, mark_bad
            )
            if len(broken) and broken[run]:
                for column in range(width):
                    out[run * width + column] = np.nan

    parts = parts_for(runs.indices.size * width + result.size)
    # Flat, as its gradient will be, so that XLA can compute that in the same buffer.
    flat = jax.ShapeDtypeStruct((math.prod(runs.shape), *rows.shape[1:]), result.dtype)
    return call_kernel(sum_each_run, operands, [flat], parts)[0].reshape(result.shape)


def sum_into_table(ids: jax.Array, runs: Any, rows: jax.Array, result: Any) -> jax.Array:
    """Zeros, with the sum of run `s` in row `ids[s]`. The ids ascend, and then are NOWHERE."""
    width, (operands, dtypes) = math.prod(result.shape[1:]), run_operands(runs, rows)
    combining, tile = "add" if runs.weights is None else "weigh", tile_width(width)
    dtypes += f" int32 {result.dtype}"

    def sum_each_row(frame: int, part: int, parts: int) -> None:
        rows, index, weights, bounds, ids, out = buffers(frame, 0, dtypes)
        count = len(out) // width
        first = count * part // parts
        if part == 0:
            ask_for_huge_pages(out)
        slot, past = 0, len(ids)
        while slot < past:
            middle = (slot + past) // 2
            if 0 <= ids[middle] < first:
                slot = middle + 1
            else:
                past = middle
        for row in range(first, count * (part + 1) // parts):
            start, end = 0, 0
            if slot < len(ids) and ids[slot] == row:
                start, end = bounds[slot], bounds[slot + 1]
                slot += 1
            sum_run(
                rows, index, weights, start, end, out, row * width, width, tile, combining, False
            )

    parts = parts_for(runs.indices.size * width + result.size)
    return call_kernel(sum_each_row, [*operands, ids], [result], parts)[0]
