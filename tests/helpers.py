import json
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxroute import sparse

W = np.array([[1, 2], [3, 4], [5, 6]], np.float32)
INT_DTYPES = [np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.int64, np.uint64]
SUM_TOLERANCE = {"float16": 5e-3, "float32": 1e-5, "float64": 1e-12}


def _decode(node):
    if isinstance(node, dict) and node.keys() == {"dtype", "shape", "data"}:
        return np.array(_decode(node["data"]), node["dtype"]).reshape(node["shape"])
    if isinstance(node, dict):
        return {key: _decode(value) for key, value in node.items()}
    if isinstance(node, list):
        return [_decode(value) for value in node]
    return float(node) if node in ("nan", "inf", "-inf") else node


def recorded(name):
    """Runs a test on every case recorded from another library; see data/FORMAT.md."""
    cases = _decode(json.loads((Path(__file__).parent / "data" / f"{name}.json").read_text()))
    return pytest.mark.parametrize("case", cases, ids=[case["name"] for case in cases])


def _pairs(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        a, e = np.asarray(a), np.asarray(e)
        assert a.shape == e.shape
        yield tuple(x.astype(np.float32) if x.dtype == jnp.bfloat16 else x for x in (a, e))


def assert_same(actual, expected):
    if isinstance(actual, jax.Array | np.ndarray):
        expected = np.asarray(expected)
    for a, e in _pairs(actual, expected):
        np.testing.assert_array_equal(a, e)


def assert_close(actual, expected, tolerance=1e-5):
    if isinstance(actual, jax.Array | np.ndarray):
        expected = np.asarray(expected)
    for a, e in _pairs(actual, expected):
        np.testing.assert_allclose(a, e, rtol=tolerance, atol=tolerance)


def normal(rng, *shape, dtype=np.float32):
    return np.asarray(rng.normal(size=shape), dtype)


def whole_numbers(rng, *shape):
    return np.asarray(rng.integers(-4, 5, shape), np.float32)


def kernels_in(lowered):
    return sorted(re.findall(r"custom_call @jaxroute_([a-z_]+)_", lowered.as_text()))


def value_and_pullback(fn, data, cotangent):
    out, pullback = jax.vjp(fn, data)
    return out, pullback(cotangent)[0]


def grad_of_sum(fn, data):
    return jax.grad(lambda d: sum(leaf.sum() for leaf in jax.tree.leaves(fn(d))))(data)


def spec(shape, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def compiled(jitted, *args):
    """With the code generator that users get, which decides what is fused; see conftest.py."""
    options = {"xla_cpu_use_fusion_emitters": True} if jax.__version_info__ < (0, 11) else None
    return jitted.lower(*args).compile(options)


def temporary_bytes(fn, *args, **jit_options):
    return compiled(jax.jit(fn, **jit_options), *args).memory_analysis().temp_size_in_bytes


def densified(grads):
    def is_row_grad(x):
        return isinstance(x, sparse.RowGrad)

    return jax.tree.map(lambda g: g.todense() if is_row_grad(g) else g, grads, is_leaf=is_row_grad)
