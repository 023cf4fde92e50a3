"""What a model's first step costs: `python -m benchmarks.first_step`."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from typing import Any

import jax
import numpy as np
import optax

import jaxroute
from benchmarks.suites.sparse_bags import recommender
from jaxroute import sparse

TABLES, REPEATS = (1, 26, 100), 3


def seconds_to_compile(tables: int) -> float:
    """Traces and compiles a step of bags with row-wise Adagrad."""
    tx = sparse.rowwise_adagrad(0.1)

    def loss(params: Any, ids: jax.Array) -> Any:
        bags = (
            jaxroute.embed_bag(ids[k], p["embedding"], mode="sum") for k, p in enumerate(params)
        )
        return sum((each**2).sum() for each in bags)

    def step(params: Any, state: Any, ids: jax.Array) -> Any:
        value, grads = sparse.value_and_grad(loss)(params, ids)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    sizes = recommender(tables)
    params = [{"embedding": jax.ShapeDtypeStruct((rows, 32), np.float32)} for rows in sizes]
    args = params, jax.eval_shape(tx.init, params), np.zeros((tables, 2048, 4), np.int32)
    jax.devices()
    start = time.perf_counter()
    jax.jit(step, donate_argnums=(0, 1)).lower(*args).compile()
    return time.perf_counter() - start


def in_fresh_processes(tables: int) -> list[float]:
    """With no kernel on disk, then with all, then with kernels turned off."""
    command = [sys.executable, "-m", "benchmarks.first_step", str(tables)]
    with tempfile.TemporaryDirectory() as cache:
        settings = [{"NUMBA_CACHE_DIR": cache}] * 2 + [{"NUMBA_DISABLE_JIT": "1"}]
        return [float(subprocess.check_output(command, env=os.environ | s)) for s in settings]


if __name__ == "__main__":
    if sys.argv[1:]:
        print(seconds_to_compile(int(sys.argv[1])))
    else:
        print("| Tables | First time, s | Kernels on disk, s | Kernels off, s |\n|--:|--:|--:|--:|")
        for tables in TABLES:
            columns = zip(*(in_fresh_processes(tables) for _ in range(REPEATS)), strict=True)
            print(f"| {tables} |", *(f"{statistics.median(each):.1f} |" for each in columns))
