"""SciPy's BLAS, called from kernels on one thread each.

Its own threads would fight XLA's. Their number is global, so it is 1 from when the first part of
any kernel starts until the last one ends, and then is what it was.
"""

import ctypes
from typing import Any

import llvmlite.binding
from numba.extending import get_cython_function_address
from scipy.linalg import cython_blas  # pyright: ignore[reportAttributeAccessIssue]

from jaxroute._cpu.compiling import inlined
from jaxroute._cpu.memory import (
    address_of_symbol,
    call_address,
    fetch_add,
    read_word,
    span_at,
    stack_words,
    write_word,
)
from jaxroute._cpu.threads import yield_core

SGEMM, GET_THREADS, SET_THREADS, TICKETS, SERVING, HOLDERS, USERS_THREADS, SIZE = range(0, 64, 8)


def _openblas_function(name: str) -> int:
    library = ctypes.CDLL(cython_blas.__file__)
    found = (getattr(library, prefix + name, None) for prefix in ("scipy_openblas_", "openblas_"))
    return next((ctypes.cast(f, ctypes.c_void_p).value or 0 for f in found if f), 0)


# Kernels find this by name, since an address would go stale in the cache on disk.
_state = (ctypes.c_int64 * (SIZE // 8))(
    get_cython_function_address("scipy.linalg.cython_blas", "sgemm"),
    *map(_openblas_function, ("get_num_threads", "set_num_threads")),
)
llvmlite.binding.add_symbol("jaxroute_blas", ctypes.addressof(_state))

CAN_LIMIT_THREADS = bool(_state[SET_THREADS // 8])
"""Any other BLAS is called from one thread, and uses its own."""


@inlined
def count_holders(change: int) -> None:
    """Call with 1 before `gemm`, and with -1 afterwards."""
    state = address_of_symbol("jaxroute_blas")
    if read_word(state + SET_THREADS):
        ticket = fetch_add(state + TICKETS, 1)
        while fetch_add(state + SERVING, 0) != ticket:
            yield_core()
        holders = fetch_add(state + HOLDERS, change)
        threads = call_address(read_word(state + GET_THREADS), (ticket,)) & 0xFFFFFFFF
        if holders == 0:
            write_word(state + USERS_THREADS, threads)
            call_address(read_word(state + SET_THREADS), (holders + 1,))
        elif holders + change == 0 and threads == 1:
            call_address(read_word(state + SET_THREADS), (read_word(state + USERS_THREADS),))
        fetch_add(state + SERVING, 1)


@inlined
def gemm(a: Any, b: Any, c: Any, m: int, n: int, k: int, adds: bool) -> None:
    """`c[m, n] = a[m, k] @ b[k, n]`. Each is (address, floats between lines, is transposed)."""
    p = stack_words(5)
    whole, real = span_at(p, 8, "int32"), span_at(p + 32, 2, "float32")
    # BLAS stores by columns, so it computes the transpose: b first, then a.
    whole[0], whole[1] = (ord("T") if b[2] else ord("N")), (ord("T") if a[2] else ord("N"))
    whole[2], whole[3], whole[4], whole[5], whole[6], whole[7] = n, m, k, b[1], a[1], c[1]
    real[0], real[1] = 1.0, 1.0 if adds else 0.0
    call_address(
        read_word(address_of_symbol("jaxroute_blas") + SGEMM),
        (p, p + 4, p + 8, p + 12, p + 16, p + 32, b[0], p + 20, a[0], p + 24, p + 36, c[0], p + 28),
    )
