"""Emits a translated rule for one row.

Each reduction is one loop over the columns, and one more loop computes and writes all results, so
neither the code nor the registers that it needs grow with the width.
"""

import ast
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from jaxroute._cpu.memory import (
    DTYPES,
    WORD,
    Span,
    are_literals,
    decode,
    splat,
    with_literals,
)
from jaxroute._cpu.operations import REDUCTIONS, emit
from jaxroute._cpu.rule import Instruction
from jaxroute._cpu.tiles import LANES


class Program(NamedTuple):
    """A rule and its buffers, one for each of `places`.

    A place is "table" (indexed by id), "slot", "shared" or "floats", with whether its entries are
    rows. The rule's arguments are the id, the sum, and then the first of the buffers.
    """

    width: int
    instructions: Sequence[Instruction]
    places: Sequence[tuple[str, bool]]
    writes: Sequence[tuple[int, int, bool]]
    """Each is a buffer, the instruction to write to it, and whether to add instead."""

    def to_text(self) -> str:
        """A form that a kernel can close over."""
        return repr((self.width, list(map(tuple, self.instructions)), self.places, self.writes))

    @classmethod
    def from_text(cls, text: str) -> "Program":
        """Undoes `to_text`."""
        width, instructions, places, writes = ast.literal_eval(text)
        return cls(width, [Instruction(*each) for each in instructions], places, writes)


class _Row:
    """The code for one row."""

    def __init__(
        self, builder: Any, program: Program, spans: list[Span], id_: Any, slot: Any
    ) -> None:
        self.builder, self.program, self.spans = builder, program, spans
        self._rows = {"table": id_, "slot": slot, "shared": WORD(0)}
        self._scalars: dict[int, Any] = {}
        self.sums: Any = None

    def index(self, buffer: int, column: Any) -> Any:
        place, is_row = self.program.places[buffer]
        if not is_row:
            return self._rows[place]
        return self.builder.add(
            self.builder.mul(self._rows[place], WORD(self.program.width)), column
        )

    def for_columns(self, visit: Callable[[Any, int], None], skip: int = 0) -> None:
        """Visits whole vectors in a loop, but for the first `skip`, and then the rest."""
        whole, rest = divmod(self.program.width, LANES)
        if whole > skip:
            with cgutils.for_range(self.builder, WORD(whole), WORD(skip)) as loop:
                visit(self.builder.mul(loop.index, WORD(LANES)), LANES)
        if rest:
            visit(WORD(whole * LANES), rest)

    def compute_scalars(self) -> None:
        for k, instruction in enumerate(self.program.instructions):
            if instruction.name in REDUCTIONS:
                self._scalars[k] = self._reduce(instruction)
            elif not instruction.is_row:
                self._scalars[k] = self._compute(
                    instruction, self._scalars.__getitem__, WORD(0), None
                )

    def values_at(self, column: Any, lanes: int | None) -> Callable[[int], Any]:
        """Gives any instruction's value for those columns."""

        @functools.cache
        def value(k: int) -> Any:
            if k in self._scalars:
                return splat(self.builder, self._scalars[k], lanes)
            return self._compute(self.program.instructions[k], value, column, lanes)

        return value

    def _compute(self, instruction: Instruction, value: Any, column: Any, lanes: int | None) -> Any:
        builder, (name, dtype, _, operands, option) = self.builder, instruction
        stored, held, size = DTYPES[dtype]
        if name == "argument":
            return self._argument(option, column, lanes)
        if name == "float":
            return self.spans[self.program.places.index(("floats", False))].load(
                WORD(option), is_constant=True
            )
        if name == "constant":
            return decode(builder, builder.bitcast(ir.IntType(8 * size)(option), stored), dtype)
        if name == "column":
            steps = ir.VectorType(held, lanes)(list(range(lanes or 0)))
            return builder.add(splat(builder, builder.trunc(column, held), lanes), steps)
        if name == "spread":
            return value(operands[0])
        if name == "div" and lanes and operands[1] in self._scalars:
            # As XLA does: one division, and not one for each column.
            divisor = self._scalars[operands[1]]
            inverse = splat(builder, builder.fdiv(divisor.type(1), divisor), lanes)
            return emit(builder, "mul", [value(operands[0]), inverse], dtype, dtype)
        source = self.program.instructions[operands[0]].dtype
        return emit(builder, name, list(map(value, operands)), source, dtype, option)

    def _argument(self, position: int, column: Any, lanes: int | None) -> Any:
        if position == 0:
            return self.builder.trunc(self._rows["table"], DTYPES["int32"][1])
        if position == 1:
            span, first = self.sums
            return span.load(self.builder.add(first, column), lanes)
        buffer = position - 2
        is_shared = self.program.places[buffer][0] == "shared"
        return self.spans[buffer].load(self.index(buffer, column), lanes, is_constant=is_shared)

    def _reduce(self, instruction: Instruction) -> Any:
        builder, (operand,), dtype = self.builder, instruction.operands, instruction.dtype
        wide = "float32" if dtype.endswith("float16") else dtype

        def combine(*pair: Any) -> Any:
            return emit(builder, REDUCTIONS[instruction.name], pair, wide, wide)

        def lanes_of(vector: Any) -> list[Any]:
            return [builder.extract_element(vector, WORD(k)) for k in range(vector.type.count)]

        def fold(values: list[Any]) -> Any:
            half = len(values) // 2
            return combine(fold(values[:half]), fold(values[half:])) if half else values[0]

        scalars: list[Any] = []
        total = None
        if self.program.width >= LANES:
            total = cgutils.alloca_once_value(builder, self.values_at(WORD(0), LANES)(operand))

        def visit(column: Any, lanes: int) -> None:
            values = self.values_at(column, lanes)(operand)
            if lanes == LANES:
                builder.store(combine(builder.load(total), values), total)
            else:
                scalars.extend(lanes_of(values))

        self.for_columns(visit, skip=1)
        if total is not None:
            vector = builder.load(total)
            while (half := vector.type.count // 2) > 0:
                masks = (
                    ir.VectorType(DTYPES["int32"][0], half)(list(range(k, k + half)))
                    for k in (0, half)
                )
                vector = combine(*(builder.shuffle_vector(vector, vector, mask) for mask in masks))
            scalars.extend(lanes_of(vector))
        return emit(builder, "convert_element_type", [fold(scalars)], wide, dtype)

    def write(self, column: Any, lanes: int | None) -> None:
        """Writes the results that are rows, or with None those that are scalars."""
        value, places = self.values_at(column, lanes), self.program.places
        writes = [w for w in self.program.writes if places[w[0]][1] == bool(lanes)]
        # Every read of these columns comes before any write.
        results = [value(k) for _, k, _ in writes]
        for (buffer, _, adds), result in zip(writes, results, strict=True):
            span, index = self.spans[buffer], self.index(buffer, column)
            if adds:
                result = emit(
                    self.builder, "add", [span.load(index, lanes), result], span.dtype, span.dtype
                )
            span.store(index, result)


def _spans(builder: Any, kinds: Any, values: Any) -> list[Span]:
    pairs = zip(kinds, cgutils.unpack_tuple(builder, values), strict=True)
    return [Span(builder, kind, value) for kind, value in pairs]


@with_literals
def apply_rule(_: Any, spans: Any, id_: Any, slot: Any, sums: Any, first: Any, text: Any) -> Any:
    """Runs the program on row `id_`, whose summed gradient is in `sums` from `first` on."""

    def emit_row(context: Any, builder: Any, _: Any, args: Any) -> None:
        program = Program.from_text(text.literal_value)
        row = _Row(builder, program, _spans(builder, spans, args[0]), args[1], args[2])
        row.sums = Span(builder, sums, args[3]), args[4]
        row.compute_scalars()
        if program.width > 1:
            row.for_columns(row.write)
        row.write(WORD(0), None)

    signature = types.void(spans, types.int64, types.int64, sums, types.int64, text)
    return (signature, emit_row) if are_literals(text) else None


@with_literals
def clear_slot(_: Any, spans: Any, slot: Any, text: Any) -> Any:
    """Writes zeros to that slot of each per-slot result."""

    def emit_zeros(context: Any, builder: Any, _: Any, args: Any) -> None:
        program = Program.from_text(text.literal_value)
        for span, (place, is_row) in zip(
            _spans(builder, spans, args[0]), program.places, strict=True
        ):
            if place == "slot":
                width = WORD(program.width if is_row else 1)
                with cgutils.for_range(builder, width) as loop:
                    index = builder.add(builder.mul(args[1], width), loop.index)
                    span.store(index, DTYPES[span.dtype][1](0))

    return (types.void(spans, types.int64, text), emit_zeros) if are_literals(text) else None


@with_literals
def prefetch_tables(_: Any, spans: Any, id_: Any, text: Any) -> Any:
    """Starts loading row `id_` of each table."""

    def emit_prefetches(context: Any, builder: Any, _: Any, args: Any) -> None:
        program = Program.from_text(text.literal_value)
        for span, (place, is_row) in zip(
            _spans(builder, spans, args[0]), program.places, strict=True
        ):
            if place == "table":
                span.prefetch_row(args[1], program.width if is_row else 1)

    return (types.void(spans, types.int64, text), emit_prefetches) if are_literals(text) else None
