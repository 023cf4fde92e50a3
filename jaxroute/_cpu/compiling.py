"""Compiling kernels with Numba, and keeping them on disk."""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite.binding
import numba

from jaxroute._cpu.memory import CHECKS_BOUNDS, SETTINGS


@functools.cache
def has_kernels() -> bool:
    """False if Numba is turned off, or on an x86 from before 2012, which can't convert float16."""
    features = SETTINGS.CPU_FEATURES
    if features is None:
        features = llvmlite.binding.get_host_cpu_features().flatten()
    is_x86 = llvmlite.binding.get_process_triple().startswith("x86")
    return not SETTINGS.DISABLE_JIT and (not is_x86 or "+f16c" in features)


def inlined(function: Callable[..., Any]) -> Any:
    """Part of a kernel. Inlined before types are inferred, it may take static arguments."""
    return numba.njit(inline="always")(function)


@functools.cache
def _source_digest() -> bytes:
    sources = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).digest()


def unique_name(function: Any) -> str:
    """The same in every process for the same code. What a kernel closes over must be plain data."""
    static = [cell.cell_contents for cell in function.__closure__ or ()], CHECKS_BOUNDS
    digest = hashlib.sha256(_source_digest() + repr(static).encode()).hexdigest()
    return f"jaxroute_{function.__name__}_{digest[:20]}"


def c_function(function: Any, signature: str) -> Any:
    """Compiles, or loads what an earlier process compiled."""
    # Numba names cache files and symbols after the function, and watches only its own source file.
    function.__qualname__ = unique_name(function)
    compile_ = functools.partial(numba.cfunc, signature, error_model="numpy")
    try:
        return compile_(cache=True)(function)
    except Exception:
        # No folder is writable, or a file in it is damaged. Any other fault comes up again.
        return compile_()(function)
