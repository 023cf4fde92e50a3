import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxroute import multiplex
from tests import loops
from tests.helpers import (
    INT_DTYPES,
    W,
    assert_same,
    grad_of_sum,
    normal,
    recorded,
    spec,
    temporary_bytes,
    value_and_pullback,
)

both_forms = pytest.mark.parametrize("form", [list, np.stack], ids=["sequence", "stacked"])
ONLY_PADDLE_REFUSES = ("ids_int64", "ids_rank1", "candidates_rank1", "candidates_float16")


@recorded("multiplex")
def test_paddle(case, x64):
    ids, candidates = case["inputs"]["ids"], case["inputs"]["candidates"]
    if case["name"] in ONLY_PADDLE_REFUSES:
        assert_same(multiplex(ids, candidates), loops.multiplex(ids.ravel(), candidates))
    elif "error" in case or case["name"].startswith("ids_shorter"):
        errors = {"id_negative": IndexError, "id_too_large": IndexError}
        errors |= {"ids_float": TypeError, "candidate_dtypes_differ": TypeError}
        with pytest.raises(errors.get(case["name"], ValueError), match="multiplex: "):
            multiplex(ids, candidates)
    else:
        assert_same(multiplex(ids, candidates), case["output"])
        assert_same(multiplex(ids, np.stack(candidates)), case["output"])
        if "grads" in case:
            _, grads = value_and_pullback(
                lambda c: multiplex(ids, c), candidates, case["cotangent"]
            )
            for grad, expected in zip(grads, case["grads"]["candidates"], strict=True):
                if expected is not None:
                    assert_same(grad, expected)


@both_forms
@given(
    st.lists(st.integers(0, 3), max_size=3),
    st.integers(0, 3),
    st.integers(2, 5),
    st.sampled_from(INT_DTYPES),
    st.integers(0, 2**32),
)
def test_matches_the_loop(form, shape, ids_rank, count, dtype, seed):
    rng = np.random.default_rng(seed)
    ids = np.asarray(rng.integers(0, count, shape[:ids_rank]), dtype)
    candidates, cotangent = [normal(rng, *shape) for _ in range(count)], normal(rng, *shape)
    expected = loops.multiplex(ids, candidates, 1)
    for k, candidate in enumerate(candidates):
        candidate[(ids != k) | (ids == 1)] = np.nan
    cotangent[ids == 1] = np.inf
    out, grads = value_and_pullback(
        lambda c: multiplex(ids, c, ignore_label=1), form(candidates), cotangent
    )
    assert_same(out, expected)
    for k in range(count):
        assert_same(grads[k], loops.keep_steps((ids == k) & (ids != 1), cotangent))


@both_forms
@pytest.mark.parametrize("ids", [np.array([2, 1, -1]), np.array(2)], ids=["rows", "scalar"])
def test_bad_traced_id(form, ids):
    good = np.broadcast_to((ids == 1)[..., None], W.shape)
    assert_same(jax.jit(multiplex)(ids, form([-W, W])), np.where(good, W, np.nan))
    grads = grad_of_sum(lambda c: jax.jit(multiplex)(ids, c), form([-W, W]))
    assert_same(jnp.asarray(grads), [0 * W, good])


def test_pytrees_and_lists():
    candidates = [{"x": W, "label": [1, 2, 3]}, {"x": -W, "label": [4, 5, 6]}]
    expected = {"x": W * [[1], [-1], [1]], "label": np.array([1, 5, 3])}
    assert_same(multiplex([0, 1, 0], candidates), expected)
    assert_same(multiplex([1, 0], [[1, 2], [3, 4]]), [3, 2])


def test_no_stacked_copy():
    def step(ids, candidates, cotangent):
        return value_and_pullback(lambda c: multiplex(ids, c), candidates, cotangent)

    rows = spec((512, 64))
    assert temporary_bytes(step, spec((512,), jnp.int32), [rows] * 16, rows) <= 512 * 64 * 4


@pytest.mark.parametrize("ids_shape", [(), (3,), (3, 2)])
def test_many_wide_candidates(ids_shape):
    rng = np.random.default_rng(0)
    candidates = [normal(rng, 3, 2, 512) for _ in range(96)]
    ids = rng.choice([-1, 0, 7, 95], (2, *ids_shape)).astype(np.int32)
    expected = [loops.multiplex(one, candidates, -1) for one in ids]

    def choose(ids):
        return multiplex(ids, candidates, ignore_label=-1)

    assert_same(choose(ids[0]), expected[0])
    assert_same(jax.vmap(choose)(ids), expected)
