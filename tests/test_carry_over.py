import pickle

import jax
import jax.numpy as jnp
import optax
import pytest

from jaxroute import embed_id, sparse
from tests.helpers import assert_close, assert_same

pytestmark = pytest.mark.usefixtures("standard_promotion")

ADAMW = optax.adamw(0.1, weight_decay=0.5)


def table(rows, dtype=jnp.float32):
    return {"embedding": jnp.ones((rows, 2), dtype), "w": jnp.ones(2, dtype)}


def step(tx, params, state, ids, grad=sparse.grad):
    grads = grad(lambda p: (embed_id(ids, p["embedding"]) + p["w"]).sum())(params)
    updates, state = tx.update(grads, state, params)
    return optax.apply_updates(params, updates), state


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_from_dense_to_sparse_and_back(dtype):
    tx = sparse.lazy(ADAMW)
    params, dense = step(ADAMW, table(4, dtype), ADAMW.init(table(4, dtype)), [1], jax.grad)
    with pytest.raises(ValueError, match=r"embedding decays.*carry_over"):
        step(tx, params, dense, [0])
    state = sparse.carry_over(tx, params, dense)
    assert jax.tree.map(jax.typeof, state) == jax.tree.map(jax.typeof, tx.init(params))
    assert_same(state.inner_state, dense)
    back = sparse.carry_over(ADAMW, params, state)
    assert_same(back, dense)
    assert back[0].mu["embedding"].dtype == dtype
    _, later = step(tx, params, state, [0])
    assert_same(sparse.carry_over(tx, params, later), later)


@pytest.mark.parametrize(
    "tx", [sparse.lazy(ADAMW), sparse.lazy(optax.adagrad(0.1)), sparse.rowwise_adagrad(0.1, 0.5)]
)
def test_a_grown_table_trains_as_if_its_new_rows_had_just_been_made(tx):
    def after_three_steps(rows):
        run = table(rows), tx.init(table(rows))
        for _ in range(3):
            run = step(tx, *run, [0])
        return run

    (_, old), (params, always_large) = after_three_steps(4), after_three_steps(6)
    with pytest.raises(
        ValueError, match=r"embedding in the state has shape \(4,.*\(6,.*carry_over"
    ):
        step(tx, params, old, [5])
    got, _ = step(tx, params, sparse.carry_over(tx, params, old), [0, 1, 5])
    wanted, _ = step(tx, params, always_large, [0, 1, 5])
    assert_same(got["embedding"][:5], wanted["embedding"][:5])
    # Row 5 didn't exist in the three steps whose decay it would otherwise owe.
    unowed = 0.95 - 0.95**4 if hasattr(old, "decay") else 0
    assert_close(got["embedding"][5], wanted["embedding"][5] + unowed)


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (optax.adabelief(0.1).init(table(4)), "is a ScaleByBeliefState"),
        (optax.sgd(0.1).init(table(4)), "is a EmptyState"),
        (ADAMW.init(table(4)), "state/2 has no place"),
        (optax.adam(0.1).init(table(5)), r"mu/embedding has shape \(5, 2\)"),
        (optax.adam(0.1).init(table(4) | {"more": jnp.ones(1)}), "mu/more has no place"),
        (optax.adam(0.1).init({"w": jnp.ones(2)}), "mu/embedding is missing"),
        ([{"count": 1, "mu": table(4)}, None], "nu is missing"),
        (None, "is missing"),
    ],
)
def test_another_optimizer_s_state_is_refused(state, message):
    with pytest.raises(ValueError, match=f"sparse.carry_over: .*{message}"):
        sparse.carry_over(sparse.lazy(optax.adam(0.1)), table(4), state)


def test_a_checkpoint_that_left_an_empty_inner_state_out():
    tx, params = sparse.lazy(optax.sgd(0.1)), table(4, jnp.bfloat16)
    assert sparse.carry_over(tx, params, {"rounding_step": {"value": 7}}).rounding_step == 7
    assert_same(sparse.carry_over(tx, params, {}), tx.init(params))


def test_random_keys_carry_over():
    tx = sparse.lazy(optax.add_noise(1.0, 0.0, key=0))
    params, state = step(tx, table(4), tx.init(table(4)), [0])
    assert sparse.carry_over(tx, params, state).rng_key == state.rng_key


@pytest.mark.parametrize(
    "name",
    [
        "_rowwise_adagrad\nRowwiseAdagradState",
        "_state\nLazyState",
        "_state\nDecayClock",
        "_state\nProduct",
    ],
)
def test_pickles_find_the_classes_of_states(name):
    found = pickle.loads(f"cjaxroute.sparse.{name}\n.".encode())
    assert found.__name__ == name.split()[-1]
