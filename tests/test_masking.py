import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxroute import compute_mask, masking
from tests import loops
from tests.helpers import assert_same, grad_of_sum, normal, recorded, value_and_pullback


@recorded("masking")
def test_bigdl_and_keras(case, x64):
    x, value = case["inputs"]["x"], case["args"]["mask_value"]
    if "error" in case:
        with pytest.raises(ValueError, match="ambiguous"):
            masking(x, value)
        return
    axis = -1 if case["name"].startswith("keras") else () if x.ndim == 2 else None
    out, grad = value_and_pullback(lambda x: masking(x, value, axis=axis), x, case["cotangent"])
    mask = compute_mask(x, value, axis=axis)
    if "upstream_bug" in case or np.isnan(value):
        # The originals match no step here: not NaN with NaN, nor 0.1 in two precisions.
        axes = tuple(range(2, x.ndim)) if axis is None else axis
        kept = ~(np.isnan(x) if np.isnan(value) else x == x.dtype.type(value)).all(axes)

        assert_same(mask, kept)
        assert_same(out, loops.keep_steps(kept, x))
        assert_same(grad, loops.keep_steps(kept, case["cotangent"]))
        return
    if "mask" in case:
        assert_same(mask, case["mask"])
    expected, expected_grad = case["output"], case["grads"]["x"]
    if case["name"] in ("keras_rank3_inf", "keras_rank3_nan_cotangent_at_masked"):
        # Keras multiplies by the mask, which may leave NaN at masked steps.
        expected = loops.keep_steps(case["mask"], expected)
        expected_grad = loops.keep_steps(case["mask"], expected_grad)
    assert_same(out, expected)
    assert_same(grad, expected_grad)


@given(
    st.lists(st.integers(0, 4), min_size=2, max_size=3),
    st.sampled_from([1, 3, 64, 72, 130]),
    st.sampled_from([0.0, -1.0, 0.1, np.inf, np.nan]),
    st.integers(0, 2**32),
)
def test_matches_the_loop(shape, features, value, seed):
    rng = np.random.default_rng(seed)
    x, cotangent = normal(rng, *shape, features), normal(rng, *shape, features)
    x[rng.random(shape[:2]) < 0.7] = value
    x[rng.random(x.shape) < 0.5 / features] = 2.0
    mask = loops.compute_mask(x, np.float32(value))
    out, grad = value_and_pullback(lambda x: masking(x, value), x, cotangent)
    assert_same(compute_mask(x, value), mask)
    assert_same(out, loops.keep_steps(mask, x))
    assert_same(grad, loops.keep_steps(mask, cotangent))


@pytest.mark.parametrize("value", [np.nan, np.inf, 0.1])
@pytest.mark.parametrize("fn", [masking, jax.jit(masking)], ids=["concrete", "traced"])
def test_awkward_mask_values(fn, value):
    x = np.float32([[[1, 2], [value, value]]])
    assert_same(fn(x, value), [[[1, 2], [0, 0]]])
    assert_same(grad_of_sum(lambda x: fn(x, value), x), [[[1, 1], [0, 0]]])


@pytest.mark.parametrize("value", [-1, 0.5, 256])
def test_value_that_the_dtype_cannot_hold(value):
    x = np.uint8([[[255], [0]]])
    with pytest.raises(ValueError, match="cannot be held by data of dtype uint8"):
        masking(x, value)
    assert_same(jax.jit(compute_mask)(x, value), [[True, True]])


def test_bool_and_list_input():
    assert_same(compute_mask([[[True, False], [False, False]]], False), [[True, False]])
    assert_same(compute_mask([[7, 0]], axis=()), [[True, False]])


def test_axes_anywhere():
    x = np.float32([[[9, 9], [9, 1]], [[9, 9], [2, 9]]])
    assert_same(compute_mask(x, 9, axis=(0, -1)), [False, True])
    assert_same(masking(x, 9, axis=(0, -1)), [[[0, 0], [9, 1]], [[0, 0], [2, 9]]])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, ValueError, r"axis=-1 if x is \[time, features\], or axis=\(\)"),
        ({"axis": 2}, ValueError, "axis 2 does not exist"),
        ({"axis": (1, -1)}, ValueError, "twice"),
        ({"axis": 1, "mask_value": [0, 1]}, TypeError, "single number"),
        ({"axis": 1, "mask_value": None}, TypeError, "single number"),
        ({"axis": 1, "mask_value": 1j}, ValueError, "cannot be held"),
        ({"axis": 1, "mask_value": -1e9}, ValueError, "cannot be held"),
    ],
)
def test_refusals(options, error, message):
    with pytest.raises(error, match=f"masking: .*{message}"):
        masking(jnp.ones((2, 3), jnp.float16), **options)
