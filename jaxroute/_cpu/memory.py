"""How kernels address memory: spans of XLA's buffers, and the words of C structs.

Addresses and indices are 64-bit. With `NUMBA_BOUNDSCHECK=1`, an access outside a span aborts.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils, config
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, models, register_model

SETTINGS: Any = config
CHECKS_BOUNDS = bool(SETTINGS.BOUNDSCHECK)
CACHE_LINE = 64

# Calls leave out an intrinsic's first parameter, which type checkers can't know.
intrinsic: Callable[..., Any] = extending.intrinsic

BIT, BYTE, HALF_WORD, INT, WORD = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
FLOAT = ir.FloatType()

# For each dtype: its type in memory, its type in a register, and its size.
DTYPES: dict[str, tuple[Any, Any, int]] = {
    "bool": (BYTE, BIT, 1),
    "bfloat16": (HALF_WORD, FLOAT, 2),
    "float16": (HALF_WORD, FLOAT, 2),
    "float32": (FLOAT, FLOAT, 4),
    "float64": (ir.DoubleType(), ir.DoubleType(), 8),
    **dict.fromkeys(["int32", "uint32"], (INT, INT, 4)),
    **dict.fromkeys(["int64", "uint64"], (WORD, WORD, 8)),
}


def shaped_like(value: Any, element: Any) -> Any:
    """`element`, or a vector of it if `value` is one."""
    is_vector = isinstance(value.type, ir.VectorType)
    return ir.VectorType(element, value.type.count) if is_vector else element


def constant_like(value: Any, number: Any) -> Any:
    """`number` in the type of `value`."""
    is_vector = isinstance(value.type, ir.VectorType)
    return ir.Constant(value.type, [number] * value.type.count if is_vector else number)


def splat(builder: Any, scalar: Any, lanes: int | None) -> Any:
    """A vector of copies, or with None the scalar itself."""
    if lanes is None:
        return scalar
    first = builder.insert_element(ir.VectorType(scalar.type, lanes)(None), scalar, INT(0))
    return builder.shuffle_vector(first, first, ir.VectorType(INT, lanes)(None))


def call_llvm(builder: Any, name: str, result: Any, *operands: Any) -> Any:
    """Calls an LLVM intrinsic. LLVM corrects the suffix, which only has to be unique."""
    kind = ir.FunctionType(result, [x.type for x in operands])
    suffix = "".join(filter(str.isalnum, str(kind)))
    function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.{suffix}")
    return builder.call(function, operands)


def decode(builder: Any, stored: Any, dtype: str) -> Any:
    """From a value's form in memory to its form in a register."""
    if dtype == "bool":
        return builder.trunc(stored, shaped_like(stored, BIT))
    if dtype == "float16":
        half = builder.bitcast(stored, shaped_like(stored, ir.HalfType()))
        return builder.fpext(half, shaped_like(stored, FLOAT))
    if dtype == "bfloat16":
        bits = builder.zext(stored, shaped_like(stored, INT))
        return builder.bitcast(builder.shl(bits, constant_like(bits, 16)), shaped_like(bits, FLOAT))
    return stored


def encode(builder: Any, value: Any, dtype: str) -> Any:
    """The way back, which rounds to the nearest, and in a tie to even."""
    if dtype == "bool":
        return builder.zext(value, shaped_like(value, BYTE))
    if dtype == "float16":
        half = builder.fptrunc(value, shaped_like(value, ir.HalfType()))
        return builder.bitcast(half, shaped_like(value, HALF_WORD))
    if dtype == "bfloat16":
        bits = builder.bitcast(value, shaped_like(value, INT))
        is_odd = builder.and_(builder.lshr(bits, constant_like(bits, 16)), constant_like(bits, 1))
        rounded = builder.add(builder.add(bits, constant_like(bits, 0x7FFF)), is_odd)
        is_nan = builder.fcmp_unordered("uno", value, value)
        bits = builder.select(is_nan, constant_like(bits, 0x7FC00000), rounded)
        return builder.trunc(
            builder.lshr(bits, constant_like(bits, 16)), shaped_like(bits, HALF_WORD)
        )
    return value


class SpanType(types.Type):
    """A flat buffer. Unlike a NumPy array it has no negative indices, and compiles quickly."""

    def __init__(self, element: str) -> None:
        self.element = element
        super().__init__(f"Span[{element}]")

    @property
    def item(self) -> Any:
        """What indexing gives."""
        return types.float32 if "float" in self.element else getattr(types, self.element)


_ADDRESS_AND_SIZE = ir.ArrayType(WORD, 2)
register_model(SpanType)(
    lambda manager, kind: models.PrimitiveModel(manager, kind, _ADDRESS_AND_SIZE)
)


class Span:
    """Emits the code that reads and writes a span."""

    def __init__(self, builder: Any, kind: SpanType, value: Any) -> None:
        self._builder, self.dtype = builder, kind.element
        self.address, self.size = (builder.extract_value(value, k) for k in range(2))

    def _pointer(self, index: Any, lanes: int | None) -> Any:
        builder, stored = self._builder, DTYPES[self.dtype][0]
        if CHECKS_BOUNDS:
            past = builder.icmp_signed(">", builder.add(index, WORD(lanes or 1)), self.size)
            with builder.if_then(builder.or_(past, builder.icmp_signed("<", index, WORD(0)))):
                abort = ir.FunctionType(ir.VoidType(), [])
                builder.call(cgutils.get_or_insert_function(builder.module, abort, "abort"), [])
        first = builder.gep(builder.inttoptr(self.address, stored.as_pointer()), [index])
        return builder.bitcast(
            first, (ir.VectorType(stored, lanes) if lanes else stored).as_pointer()
        )

    def load(self, index: Any, lanes: int | None = None, *, is_constant: bool = False) -> Any:
        """One value, or a vector of that many."""
        stored = self._builder.load(self._pointer(index, lanes), align=DTYPES[self.dtype][2])
        if is_constant:
            stored.set_metadata("invariant.load", self._builder.module.add_metadata([]))
        return decode(self._builder, stored, self.dtype)

    def store(self, index: Any, value: Any) -> None:
        """Writes one value, or a vector."""
        pointer = self._pointer(index, getattr(value.type, "count", None))
        self._builder.store(
            encode(self._builder, value, self.dtype), pointer, align=DTYPES[self.dtype][2]
        )

    def prefetch_row(self, row: Any, width: int, most_lines: int = 16) -> None:
        """Starts loading a row, or the head of a long one. No address can make this fault."""
        builder, size = self._builder, width * DTYPES[self.dtype][2]
        first = builder.add(self.address, builder.mul(row, WORD(size)))
        offsets = list(range(0, size, CACHE_LINE))
        if CACHE_LINE % size and size % CACHE_LINE:
            offsets.append(size - 1)
        for offset in offsets[:most_lines]:
            line = builder.inttoptr(builder.add(first, WORD(offset)), BYTE.as_pointer())
            call_llvm(builder, "prefetch", ir.VoidType(), line, INT(0), INT(3), INT(1))


def _typed(function: Any, signature_of: Any) -> None:
    def generic(_: Any, args: Any, kwargs: Any) -> Any:
        return signature_of(args[0]) if isinstance(args[0], SpanType) else None

    register: Any = infer_global(function)
    register(type("SpanTemplate", (AbstractTemplate,), {"generic": generic}))


_typed(len, lambda span: types.int64(span))
_typed(operator.getitem, lambda span: span.item(span, types.int64))
_typed(operator.setitem, lambda span: types.none(span, types.int64, span.item))


@lower_builtin(len, SpanType)
def _length(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return Span(builder, signature.args[0], args[0]).size


@lower_builtin(operator.getitem, SpanType, types.int64)
def _get(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return Span(builder, signature.args[0], args[0]).load(args[1])


@lower_builtin(operator.setitem, SpanType, types.int64, types.Any)
def _set(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    Span(builder, signature.args[0], args[0]).store(args[1], args[2])
    return context.get_dummy_value()


def with_literals(typer: Any) -> Any:
    """An intrinsic whose static arguments arrive as Numba literals."""
    return intrinsic(prefer_literal=True)(typer)


def are_literals(*kinds: Any) -> bool:
    """Numba also tries an intrinsic on the plain types of its literals."""
    return all(isinstance(kind, types.Literal) for kind in kinds)


@with_literals
def span_at(_: Any, address: Any, size: Any, dtype: Any) -> Any:
    """`size` values of the named dtype."""
    if are_literals(dtype):
        signature = SpanType(dtype.literal_value)(types.int64, types.int64, dtype)
        return signature, lambda context, builder, _, args: cgutils.pack_array(builder, args[:2])


@with_literals
def stack_words(_: Any, count: Any) -> Any:
    """The address of that many int64 zeros, which last until the kernel returns."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        address = cgutils.alloca_once(builder, WORD, count.literal_value)
        cgutils.memset(builder, address, WORD(8 * count.literal_value), 0)
        return builder.ptrtoint(address, WORD)

    return (types.int64(count), emit) if are_literals(count) else None


@with_literals
def prefetch_row(_: Any, span: Any, row: Any, width: Any) -> Any:
    """See `Span.prefetch_row`."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        Span(builder, span, args[0]).prefetch_row(args[1], width.literal_value)

    return (types.void(span, types.int64, width), emit) if are_literals(width) else None


def word_pointer(builder: Any, address: Any, offset: int = 0) -> Any:
    """Points at the 64-bit field that many bytes into a struct."""
    return builder.inttoptr(builder.add(address, WORD(offset)), WORD.as_pointer())


@intrinsic
def clamp(_: Any, x: Any, low: Any, high: Any) -> Any:
    """For integers. Numba's own `min` and `max` each take a tenth of a second to compile."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return call_llvm(
            builder, "smin", WORD, call_llvm(builder, "smax", WORD, *args[:2]), args[2]
        )

    return types.int64(types.int64, types.int64, types.int64), emit


@intrinsic
def read_word(_: Any, address: Any) -> Any:
    """The int64 at an address."""
    return types.int64(types.int64), lambda c, b, _, args: b.load(word_pointer(b, args[0]))


@intrinsic
def write_word(_: Any, address: Any, value: Any) -> Any:
    """Sets the int64 at an address."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        builder.store(args[1], word_pointer(builder, args[0]))

    return types.void(types.int64, types.int64), emit


@intrinsic
def fetch_add(_: Any, address: Any, amount: Any) -> Any:
    """Adds to the int64 at an address atomically, and returns what it was."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.atomic_rmw("add", word_pointer(builder, args[0]), args[1], "acq_rel")

    return types.int64(types.int64, types.int64), emit


@intrinsic
def call_address(_: Any, function: Any, arguments: Any) -> Any:
    """Calls a C function of a tuple of int64 arguments, which returns one or nothing."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        kind = ir.FunctionType(WORD, [WORD] * len(arguments))
        values = cgutils.unpack_tuple(builder, args[1])
        return builder.call(builder.inttoptr(args[0], kind.as_pointer()), values)

    return types.int64(types.int64, types.UniTuple(types.int64, len(arguments))), emit


@intrinsic
def bytes_of(_: Any, span: Any) -> Any:
    """A span's address, and its length in bytes."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address, size = cgutils.unpack_tuple(builder, args[0], 2)
        pair = [address, builder.mul(size, WORD(DTYPES[span.element][2]))]
        return context.make_tuple(builder, signature.return_type, pair)

    return types.UniTuple(types.int64, 2)(span), emit


@with_literals
def address_of_symbol(_: Any, name: Any) -> Any:
    """Of data that `llvmlite.binding.add_symbol` has named."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        symbol = builder.module.globals.get(name.literal_value)
        return builder.ptrtoint(
            symbol or ir.GlobalVariable(builder.module, WORD, name.literal_value), WORD
        )

    return (types.int64(name), emit) if are_literals(name) else None


@with_literals
def rounded(_: Any, value: Any, dtype: Any) -> Any:
    """The nearest float32 that the named dtype can hold."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return decode(builder, encode(builder, args[0], dtype.literal_value), dtype.literal_value)

    return (types.float32(types.float32, dtype), emit) if are_literals(dtype) else None
