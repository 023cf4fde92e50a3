import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxroute import stack, unstack
from tests import loops
from tests.helpers import (
    W,
    assert_same,
    grad_of_sum,
    normal,
    recorded,
    spec,
    temporary_bytes,
    value_and_pullback,
)


@recorded("unstack")
def test_deeplearning4j(case, x64):
    x, size, index = case["inputs"]["x"], case["args"]["stack_size"], case["args"]["from"]
    if size == 0 or len(x) % size:
        with pytest.raises(ValueError, match="stack_size"):
            unstack(x, size, index=index)
    elif "error" in case:
        assert_same(unstack(x, size, index=index), np.split(x, size)[index])
    else:
        out, grad = value_and_pullback(
            lambda x: unstack(x, size, index=index), x, case["cotangent"]
        )
        assert_same(out, case["output"])
        assert_same(grad, case["grads"]["x"])
        if "output_mask" in case:
            assert_same(unstack(case["inputs"], size)[index]["mask"], case["output_mask"])


@given(
    st.lists(st.integers(0, 3), min_size=2, max_size=3),
    st.integers(1, 4),
    st.integers(-2, 1),
    st.integers(0, 2**32),
)
def test_unstack_and_stack_are_inverse_and_each_other_s_gradient(shape, size, axis, seed):
    rng = np.random.default_rng(seed)
    parts = tuple(normal(rng, *shape) for _ in range(size))
    x = np.concatenate(parts, axis)
    assert_same(value_and_pullback(lambda x: unstack(x, size, axis=axis), x, parts), (parts, x))
    assert_same(value_and_pullback(lambda p: stack(p, axis=axis), parts, x), (x, parts))


@given(st.lists(st.integers(0, 4), min_size=1, max_size=3), st.integers(0, 2**32))
def test_stack_pads_like_the_loop(lengths, seed):
    rng = np.random.default_rng(seed)
    parts = [normal(rng, 2, length) for length in lengths]
    expected = loops.stack(parts, 0, np.nan)
    out, grads = value_and_pullback(lambda p: stack(p, pad_value=np.nan), parts, expected)
    assert_same(out, expected)
    assert_same(grads, parts)


def test_only_padded_leaves_must_hold_the_pad_value():
    parts = [{"x": [[1.0]], "label": [7]}, {"x": [[2.0, 3.0]], "label": [8]}]
    expected = {"x": np.array([[1, np.nan], [2, 3]]), "label": np.array([7, 8])}
    assert_same(stack(parts, pad_value=np.nan), expected)


@pytest.mark.parametrize("index", [3, -4, 2**31 - 1])
def test_bad_index(index):
    with pytest.raises(IndexError, match=rf"unstack: index is {index}, outside the range \[-3, 3"):
        unstack(W, 3, index=index)
    traced = jax.jit(lambda x, index: unstack(x, 3, index=index))
    assert_same(traced(W, index), [[np.nan, np.nan]])
    assert_same(grad_of_sum(lambda x: traced(x, index), W), np.zeros_like(W))


def test_backward_of_many_parts_is_one_pass():
    def pull_back(x, cotangents):
        return value_and_pullback(lambda x: unstack(x, 256), x, cotangents)[1]

    args = spec((512, 64)), (spec((2, 64)),) * 256
    text = jax.jit(pull_back).lower(*args).as_text()
    assert "stablehlo.concatenate" in text
    assert "stablehlo.pad" not in text
    assert temporary_bytes(pull_back, *args) <= 512 * 64 * 4


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: unstack({"a": np.ones(10)}, 3),
            ValueError,
            r"x\['a'\] has size 10.*multiple of 3",
        ),
        (lambda: unstack(W, 1.5), TypeError, "stack_size must be an integer"),
        (lambda: unstack(W, 1, axis=2), ValueError, "axis 2 does not exist"),
        (lambda: stack([W, W[:1]], pad_value=0), ValueError, "same size along axis 0"),
        (lambda: stack([W, W[:, :1]]), ValueError, "Pass pad_value"),
        (lambda: stack([W, W.astype(np.int32)]), TypeError, "one dtype"),
        (lambda: stack([[[1]], [[1, 2]]], pad_value=0.5), ValueError, "cannot be held"),
        (lambda: stack([]), ValueError, "empty"),
        (lambda: stack(jnp.asarray(W)), TypeError, "list or tuple"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=f"stack: .*{message}"):
        call()


def test_traced_pad_value():
    parts = [np.int8([[1, 2]]), np.int8([[3]])]
    padded = jax.jit(lambda value: stack(parts, pad_value=value)[1, 1])
    assert [padded(value) for value in (-1, 257, np.nan)] == [-1, -128, -128]
    assert jax.grad(lambda value: stack([W, W[:, :1]], pad_value=value).sum())(0.0) == 3


def test_vmapped_index_adds_up_in_float32():
    def parts(x):
        return jax.vmap(lambda index: unstack(x, 3, index=index))(jnp.zeros(4096, int))

    assert_same(grad_of_sum(parts, jnp.asarray(W, jnp.bfloat16))[0], [4096, 4096])
