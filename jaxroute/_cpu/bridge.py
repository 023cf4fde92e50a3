"""Numba functions as XLA custom calls: no C++, no callback and no GIL."""

import functools
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numba
import numpy as np
from numba import types
from numba.core import cgutils

from jaxroute._cpu import abi, threads
from jaxroute._cpu.compiling import c_function, inlined, unique_name
from jaxroute._cpu.memory import (
    WORD,
    SpanType,
    are_literals,
    bytes_of,
    call_address,
    with_literals,
    word_pointer,
)

Body = Callable[[int, int, int], None]
"""`body(frame, part, parts)`. Parts run in any order, on any threads."""

# Below this many values, the work is done in the time that it takes to wake a thread.
LEAST_SHARED_VALUES = 2**18
VALUES_PER_PART, MOST_PARTS = 2**16, 64

_registered: dict[str, Any] = {}
_registering = threading.Lock()


def parts_for(values: int) -> int:
    """Into how many parts to cut work on that many values, whatever the number of threads."""
    return min(values // VALUES_PER_PART, MOST_PARTS) if values >= LEAST_SHARED_VALUES else 1


def call_kernel(
    body: Body,
    operands: Sequence[Any],
    result_types: Sequence[Any],
    parts: int,
    in_place: dict[int, int] | None = None,
) -> Sequence[jax.Array]:
    """Runs a kernel. `in_place` maps operands to the results that overwrite them."""
    name = unique_name(body)
    with _registering:
        if name not in _registered:
            _registered[name] = _register(name, body)
    call = jax.ffi.ffi_call(name, list(result_types), input_output_aliases=in_place)
    return call(*operands, parts=np.int64(parts))


@functools.cache
def _runner() -> tuple[Any, Any]:
    handle = c_function(threads.handle, "int64(int64, int64, int64)")
    return handle, c_function(threads.help_with, "void(int64)")


def _register(name: str, body: Body) -> Any:
    kernel = c_function(body, "void(int64, int64, int64)")
    handle, task, address = (function.address for function in (*_runner(), kernel))

    # Addresses stay out of the program and of what is on disk, so that both caches work.
    @numba.cfunc("int64(int64)")
    def handler(frame: int) -> int:
        return call_address(handle, (frame, address, task))

    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler.address), platform="cpu")
    return kernel, handler


def emit_buffer(builder: Any, frame: Any, position: Any) -> Any:
    """The span of an operand or, counting on past them, of a result."""

    def field(address: Any, offset: int) -> Any:
        return builder.load(word_pointer(builder, address, offset))

    def entry(array: Any, index: Any) -> Any:
        return field(builder.add(array, builder.mul(index, WORD(8))), 0)

    count = field(frame, abi.FRAME_OPERAND_COUNT)
    is_operand = builder.icmp_signed("<", position, count)
    array = builder.select(
        is_operand, field(frame, abi.FRAME_OPERANDS), field(frame, abi.FRAME_RESULTS)
    )
    buffer = entry(array, builder.select(is_operand, position, builder.sub(position, count)))
    size = cgutils.alloca_once_value(builder, WORD(1))
    with cgutils.for_range(builder, field(buffer, abi.BUFFER_RANK)) as axis:
        length = entry(field(buffer, abi.BUFFER_DIMENSIONS), axis.index)
        builder.store(builder.mul(builder.load(size), length), size)
    return cgutils.pack_array(builder, [field(buffer, abi.BUFFER_DATA), builder.load(size)])


@with_literals
def buffers(_: Any, frame: Any, first: Any, dtypes: Any) -> Any:
    """A tuple of spans from position `first` on, one for each of the space-separated dtypes."""
    if not are_literals(dtypes):
        return None
    spans = types.Tuple([SpanType(name) for name in dtypes.literal_value.split()])

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        each = [
            emit_buffer(builder, args[0], builder.add(args[1], WORD(k))) for k in range(len(spans))
        ]
        return context.make_tuple(builder, spans, each)

    return spans(types.int64, types.int64, dtypes), emit


HAS_HUGE_PAGES = sys.platform == "linux"
HUGE_PAGE, MADV_HUGEPAGE = 2**21, 14
madvise: Any = types.ExternalFunction("madvise", types.int32(types.int64, types.int64, types.int32))


@inlined
def ask_for_huge_pages(result: Any) -> None:
    """As NumPy does for its arrays. A fresh result then takes one page fault for each 2 MB."""
    if HAS_HUGE_PAGES:
        address, size = bytes_of(result)
        if size >= 2 * HUGE_PAGE:
            first = (address + HUGE_PAGE - 1) & -HUGE_PAGE
            madvise(first, (address + size - first) & -HUGE_PAGE, MADV_HUGEPAGE)
