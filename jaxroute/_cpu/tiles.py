"""A stretch of a row as float32 vectors, which stay in registers.

LLVM takes a vector of odd length apart in a loop. So a tile is whole vectors, of which the last may
overlap the one before it.
"""

import math
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import models, register_model

from jaxroute._cpu.memory import FLOAT, WORD, Span, are_literals, call_llvm, splat, with_literals

LANES = 8
MOST_VECTORS = 16


def tile_width(width: int) -> int:
    """The width of the fewest equal tiles that cover a row."""
    tiles = math.ceil(width / (LANES * MOST_VECTORS))
    return min(math.ceil(width / tiles / LANES) * LANES, width)


class TileType(types.Type):
    """`width` columns."""

    def __init__(self, width: int) -> None:
        self.lanes = min(LANES, 2 ** (width.bit_length() - 1))
        self.columns = [min(c, width - self.lanes) for c in range(0, width, self.lanes)]
        self.vectors = ir.ArrayType(ir.VectorType(FLOAT, self.lanes), len(self.columns))
        super().__init__(f"Tile[{width}]")


register_model(TileType)(lambda manager, kind: models.PrimitiveModel(manager, kind, kind.vectors))


@with_literals
def filled(_: Any, value: Any, width: Any) -> Any:
    """A tile of one value."""
    if not are_literals(width):
        return None
    tile = TileType(width.literal_value)

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return cgutils.pack_array(
            builder, [splat(builder, args[0], tile.lanes)] * len(tile.columns)
        )

    return tile(types.float32, width), emit


_COMBINE = {
    "copy": lambda builder, total, x, weight: x,
    "add": lambda builder, total, x, weight: builder.fadd(total, x),
    "weigh": lambda builder, total, x, weight: call_llvm(
        builder, "fmuladd", x.type, x, weight, total
    ),
    "max": lambda builder, total, x, weight: call_llvm(builder, "maximum", x.type, total, x),
}


@with_literals
def combined(_: Any, tile: Any, span: Any, first: Any, weight: Any, combining: Any) -> Any:
    """The tile, combined with the values of `span` from `first` on."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        source, weights = Span(builder, span, args[1]), splat(builder, args[3], tile.lanes)
        totals = cgutils.unpack_tuple(builder, args[0], len(tile.columns))
        values = [source.load(builder.add(args[2], WORD(c)), tile.lanes) for c in tile.columns]
        combine = _COMBINE[combining.literal_value]
        pairs = zip(totals, values, strict=True)
        return cgutils.pack_array(builder, [combine(builder, *pair, weights) for pair in pairs])

    return (
        (tile(tile, span, types.int64, types.float32, combining), emit)
        if are_literals(combining)
        else None
    )


@with_literals
def store(_: Any, span: Any, first: Any, tile: Any) -> Any:
    """Writes a tile to `span` from `first` on."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        target = Span(builder, span, args[0])
        for k, column in enumerate(tile.columns):
            target.store(builder.add(args[1], WORD(column)), builder.extract_value(args[2], k))

    return types.void(span, types.int64, tile), emit
