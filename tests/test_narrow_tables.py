"""16-bit tables learn."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxroute import embed_id, sparse
from jaxroute.sparse._rounding import combine_seeds, round_stochastically
from tests.helpers import assert_close, assert_same

pytestmark = pytest.mark.usefixtures("standard_promotion")
both_dtypes = pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])


def train(tx, start, steps, *, grad=sparse.grad, ids=None, give_params=True):
    def loss(params):
        rows = np.arange(len(params["embedding"]) - 1) if ids is None else ids
        return embed_id(rows, params["embedding"], dtype=jnp.float32).sum()

    def step(_, carry):
        params, state = carry
        updates, state = tx.update(grad(loss)(params), state, params if give_params else None)
        return optax.apply_updates(params, updates), state

    return jax.lax.fori_loop(0, steps, step, start)


def ones(tx, dtype, shape=(33, 32)):
    params = {"embedding": jnp.ones(shape, dtype)}
    return params, tx.init(params)


@both_dtypes
@pytest.mark.parametrize(
    ("tx", "options"),
    [
        (sparse.lazy(optax.sgd(1e-4)), {}),
        (sparse.lazy(optax.sgd(1e-4)), {"give_params": False}),
        (sparse.lazy(optax.adam(1e-4)), {}),
        (sparse.lazy(optax.inject_hyperparams(optax.adamw)(1e-4, weight_decay=0.0)), {}),
        (sparse.rowwise_adagrad(1.0, 1e8), {}),
        (sparse.rowwise_adagrad(1.0, 1e8), {"grad": jax.grad}),
        (sparse.lazy(optax.chain(optax.clip(9), sparse.rowwise_adagrad(1.0, 1e8))), {}),
    ],
    ids=["sgd", "no_params", "adam", "injected", "rowwise", "rowwise_dense", "rowwise_chained"],
)
def test_steps_below_the_last_place_count_on_average(tx, options, dtype):
    params, _ = train(tx, ones(tx, dtype), 1000, **options)
    table = np.asarray(params["embedding"], np.float32)
    assert params["embedding"].dtype == dtype
    # Four standard errors of a mean of 1,024 bfloat16 walks.
    assert abs(table[:-1].mean() - 0.9) < 0.0025
    assert table[:-1].std(0).min() > 0
    assert table[:-1].std(1).min() > 0
    assert_same(table[-1], np.ones(32))


@both_dtypes
def test_state_and_sums_are_float32(dtype):
    tx = sparse.lazy(optax.adagrad(0.1, 0.0))
    _, state = train(tx, ones(tx, dtype, (2, 1)), 1000)
    assert_same(optax.tree.get(state, "sum_of_squares")["embedding"], [[1000], [0]])
    # Neither dtype has this sum, and float16 has nothing so large.
    _, state = train(tx, ones(tx, dtype, (2, 1)), 1, ids=np.zeros(70_001, int))
    assert_close(optax.tree.get(state, "sum_of_squares")["embedding"], [[70_001**2], [0]], 1e-7)


def test_runs_repeat_and_resume_bit_for_bit():
    tx = sparse.lazy(optax.adam(1e-3))
    whole = train(tx, ones(tx, jnp.bfloat16), 20)
    assert_same(train(tx, jax.device_get(train(tx, ones(tx, jnp.bfloat16), 10)), 10), whole)
    assert_same(train(tx, ones(tx, jnp.bfloat16), 20, give_params=False), whole)


@both_dtypes
def test_rounding_is_fair_and_leaves_exact_values_alone(dtype):
    def rounded(value):
        row = jnp.full(2**16, value, jnp.float32)
        return np.asarray(round_stochastically(row, dtype, combine_seeds(jnp.uint32(1), 2)), float)

    for value in (1.001, -0.9999, 300.3, 1e-6, -1e-8):
        results = rounded(value)
        low, high = np.unique(results)
        assert low < value < high == np.nextafter(np.asarray(low, dtype), np.asarray(np.inf, dtype))
        assert abs(results.mean() - value) < 0.01 * (high - low)
    all_ones = np.int32(2**31 - 1).view(np.float32)
    for value in (0.0, -1.0, 2.0**-20, float(jnp.finfo(dtype).max), np.inf, -np.inf, all_ones):
        assert_same(rounded(value), np.full(2**16, value))
