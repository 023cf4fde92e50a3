"""The kernels of `grouped_matmul`: each group's result is cut into blocks, and BLAS does each."""

from typing import Any

import jax

from jaxroute._cpu.blas import CAN_LIMIT_THREADS, count_holders, gemm
from jaxroute._cpu.bridge import ask_for_huge_pages, buffers, call_kernel, parts_for
from jaxroute._cpu.compiling import inlined
from jaxroute._cpu.memory import bytes_of, clamp, rounded, span_at
from jaxroute._cpu.threads import free, malloc

# BLAS repacks both factors for each block, which costs little only if the block is large.
BLOCK = 640
LEAST_BLOCK = 64
MULTIPLY_ADDS_PER_VALUE = 16


@inlined
def as_floats(
    span: Any, first: int, stride: int, lines: int, width: int, scratch: int, rounding: str
) -> tuple[int, int]:
    """The address and stride of a block as float32: where it is, or else copied to `scratch`."""
    if rounding == "":
        return bytes_of(span)[0] + 4 * first, stride
    copy = span_at(scratch, lines * width, "float32")
    for line in range(lines):
        for column in range(width):
            copy[line * width + column] = rounded(span[first + line * stride + column], rounding)
    return scratch, width


def _kernel(arrays: list[Any], is_outer: bool, transposed: bool, rounding: Any) -> Any:
    """For `c = a @ b`. An outer product's `a` is transposed, and its groups lie along `k`."""
    dtypes = " ".join(["int32", "int32", *(str(x.dtype) for x in arrays)])
    a_as, b_as, c_as = ("" if x.dtype == "float32" else "float32" for x in arrays)
    b_as = (
        b_as if rounding is None or str(rounding) not in ("bfloat16", "float16") else str(rounding)
    )
    copies = bool(a_as or b_as or c_as)

    def multiply_each_group(frame: int, part: int, parts: int) -> None:
        widths, bounds, a, b, c = buffers(frame, 0, dtypes)
        a_width, n, groups, task = widths[0], widths[1], len(bounds) - 1, 0
        count = len(a) // a_width
        if part == 0:
            ask_for_huge_pages(c)
        room = 4 * BLOCK * BLOCK
        scratch = malloc(3 * room) if copies else 0
        count_holders(1)
        # A product has one more group, of the rows that become zero.
        for group in range(groups if is_outer else groups + 1):
            start = clamp(bounds[group], 0, count)
            rows = clamp(bounds[group + 1] if group < groups else count, start, count) - start
            m, k = (a_width, rows) if is_outer else (rows, a_width if group < groups else 0)
            # A group with many rows gets narrower blocks, so that threads can share it.
            most = clamp(BLOCK * BLOCK * 2 // (k + 1), LEAST_BLOCK, BLOCK) if is_outer else BLOCK
            down, across = (m + most - 1) // most, (n + BLOCK - 1) // BLOCK
            for block in range((part - task % parts + parts) % parts, down * across, parts):
                top, left = m * (block // across) // down, n * (block % across) // across
                height = m * (block // across + 1) // down - top
                width = n * (block % across + 1) // across - left
                c_first = ((group * m if is_outer else start) + top) * n + left
                c_at = (scratch, width) if c_as != "" else (bytes_of(c)[0] + 4 * c_first, n)
                depth = BLOCK if copies else k + 1
                for near in range(0, k, depth):
                    deep = clamp(k - near, 0, depth)
                    if is_outer:
                        a_block = (start + near) * m + top, m, deep, height
                        b_block = (start + near) * n + left, n, deep, width
                    else:
                        a_block = (start + top) * k + near, k, height, deep
                        b_block = (group * k + near) * n + left, n, deep, width
                        if transposed:
                            b_block = (group * n + left) * k + near, k, width, deep
                    first, stride, lines, columns = a_block
                    a_at = as_floats(a, first, stride, lines, columns, scratch + room, a_as)
                    first, stride, lines, columns = b_block
                    b_at = as_floats(b, first, stride, lines, columns, scratch + 2 * room, b_as)
                    gemm(
                        (*a_at, is_outer), (*b_at, transposed), c_at, height, width, deep, near > 0
                    )
                if k == 0 or c_as != "":
                    done = span_at(scratch, height * width, "float32")
                    for line in range(height):
                        for column in range(width):
                            value = done[line * width + column] if k else 0.0
                            c[c_first + line * n + column] = value
            task += down * across
        count_holders(-1)
        free(scratch)

    return multiply_each_group


def _call(kernel: Any, bounds: jax.Array, a: jax.Array, b: jax.Array, result: Any) -> jax.Array:
    widths = jax.numpy.array([a.shape[1], result.shape[-1]], "int32")
    parts = parts_for(a.size * result.shape[-1] // MULTIPLY_ADDS_PER_VALUE)
    return call_kernel(kernel, [widths, bounds, a, b], [result], parts if CAN_LIMIT_THREADS else 1)[
        0
    ]


def product(
    bounds: jax.Array, rows: Any, matrices: Any, result: Any, transposed: bool, rounding: Any
) -> jax.Array:
    """See `Product`."""
    kernel = _kernel([rows, matrices, result], False, transposed, rounding)
    return _call(kernel, bounds, rows, matrices, result)


def outer_products(bounds: jax.Array, a: jax.Array, b: jax.Array, result: Any) -> jax.Array:
    """See `OuterProducts`."""
    return _call(_kernel([a, b, result], True, False, None), bounds, a, b, result)
