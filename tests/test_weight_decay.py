import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxroute import embed_id, sparse
from tests.helpers import assert_close, assert_same, normal

pytestmark = pytest.mark.usefixtures("standard_promotion")

WARM_UP = optax.warmup_cosine_decay_schedule(0, 0.2, 3, 20)


def decayed_sgd(rate, decay=0.5, **options):
    return optax.chain(optax.add_decayed_weights(decay, **options), optax.sgd(rate))


# With no first moment, dense training does nothing to an idle row but decay it.
def adamw(rate, **options):
    return optax.adamw(rate, b1=0.0, b2=1e-30, weight_decay=0.5, **options)


def then(tx, rule):
    return optax.chain(tx, optax.stateless_with_tree_map(rule))


def within_norm(x, most):
    norms = jnp.sqrt((x**2).sum(range(1, x.ndim), keepdims=True))
    return x * jnp.minimum(1, most / norms)


CAUGHT_UP = {
    "sgd": decayed_sgd(0.1),
    "adamw": adamw(0.1),
    "lion": optax.lion(0.1, b1=0.0, b2=0.0, weight_decay=0.5),
    "rate_schedule": adamw(WARM_UP),
    "decay_schedule": decayed_sgd(0.1, lambda step: 0.1 * step),
    "inject_hyperparams": optax.inject_hyperparams(lambda r, d: decayed_sgd(r, d))(
        WARM_UP, WARM_UP
    ),
    "mask": decayed_sgd(0.1, mask={"a": True, "b": False}),
    "multi_transform": optax.multi_transform(
        {0: adamw(0.1), 1: decayed_sgd(0.3)}, {"a": 0, "b": 1}
    ),
    "guards": optax.apply_if_finite(
        optax.chain(optax.zero_nans(), optax.clip_by_global_norm(1), adamw(0.1), optax.clip(9)), 2
    ),
    "rowwise_adagrad": optax.chain(
        sparse.rowwise_adagrad(0.1, tables=["a", "b"]), optax.add_decayed_weights(-0.05)
    ),
    "total": decayed_sgd(1.0, lambda step: jnp.where(step == 4, 1.0, 0.1)),
    "overshoot": decayed_sgd(1.0, 1.5),
    "floor": then(adamw(0.1), lambda u, p: jnp.maximum(p + u, -9) - p),
    "floor_first": then(
        then(optax.sgd(0.1), lambda u, p: jnp.maximum(p + u, -9) - p), lambda u, p: u - 0.1 * p
    ),
    "pruning": then(adamw(0.1), lambda u, p: jnp.where(abs(p + u) < 1e-3, -p, u)),
    "maximum_norm": then(adamw(0.1), lambda u, p: within_norm(p + u, 9.0) - p),
    "proximal": optax.chain(
        optax.sgd(0.1), optax.stateless_with_tree_map(lambda u, p: u + p / 1.1 - p)
    ),
}


def train(tx, grad, params, batches, **extra_args):
    def loss(params, ids):
        # Linear, since a gradient is taken before its row has caught up.
        return sum(embed_id(ids, table, ignore_label=-1).sum() for table in params.values()).real

    def step(carry, ids):
        updates, state = tx.update(grad(loss)(carry[0], ids), carry[1], carry[0], **extra_args)
        params = optax.apply_updates(carry[0], updates)
        return (params, state), params

    start = jax.tree.map(jnp.asarray, params)
    return jax.lax.scan(step, (start, tx.init(start)), np.int32(batches))[1]


def both_ways(tx, params, batches, **extra_args):
    def row_grad(loss):
        return sparse.grad(loss, tables=list(params))

    lazy = train(sparse.lazy(tx), row_grad, params, batches, **extra_args)
    return jax.device_get((lazy, train(tx, jax.grad, params, batches, **extra_args)))


@pytest.mark.parametrize("tx", CAUGHT_UP.values(), ids=CAUGHT_UP)
def test_a_touched_row_is_where_dense_training_has_it(tx):
    rng = np.random.default_rng(0)
    params, batches = {"a": normal(rng, 8, 2), "b": normal(rng, 8)}, rng.integers(-1, 7, (16, 2))
    lazy, dense = both_ways(tx, params, batches)
    for name, before in params.items():
        for ids, got, wanted in zip(batches, lazy[name], dense[name], strict=True):
            touched = np.isin(np.arange(8), ids)
            assert_close(got[touched], wanted[touched])
            assert_same(got[~touched], before[~touched])
            before = got


def test_adamw_after_nine_idle_steps():
    tx = optax.adamw(0.1, weight_decay=0.5)
    lazy, dense = both_ways(tx, {"a": np.ones(2, "f")}, [[0]] * 9 + [[1]])
    assert_close(lazy["a"][-1, 1], dense["a"][-1, 1])
    assert abs(lazy["a"][-1, 1] - 0.55) < 0.01


def test_a_long_run_loses_no_digits():
    # The product of all its factors is far below the smallest float32.
    batches = [[0]] * 20_000 + [[1]] + [[0]] * 20 + [[1]]
    lazy, dense = both_ways(decayed_sgd(0.1), {"a": np.ones(2, "f")}, batches)
    assert_close(lazy["a"][-1, 1], dense["a"][-1, 1], 1e-6)


@pytest.mark.parametrize("dtype", [np.float64, np.complex64])
def test_other_dtypes(dtype, x64):
    lazy, dense = both_ways(decayed_sgd(0.1), {"a": np.ones(2, dtype)}, [[0]] * 5 + [[1]])
    assert_close(lazy["a"][-1, 1], dense["a"][-1, 1], 20 * np.finfo(dtype).eps)


def test_decay_under_an_optimizer_with_extra_arguments():
    tx = optax.chain(decayed_sgd(0.1), optax.contrib.reduce_on_plateau(0.5, patience=2))
    lazy, dense = both_ways(tx, {"a": np.ones(2, "f")}, [[0]] * 9 + [[1]], value=1.0)
    assert_close(lazy["a"][-1, 1], dense["a"][-1, 1])


@pytest.mark.parametrize(
    "tx",
    [
        optax.adam(0.1),
        optax.adamw(0.1, weight_decay=0.0),
        optax.inject_hyperparams(optax.adam)(0.1),
        optax.chain(optax.adam(0.1), optax.keep_params_nonnegative()),
        optax.chain(optax.adam(0.1), optax.contrib.reduce_on_plateau()),
        optax.chain(optax.add_decayed_weights(0.5), optax.adam(0.1)),
        optax.chain(optax.add_decayed_weights(0.5), optax.sgd(0.1, 0.9, nesterov=True)),
    ],
)
def test_without_straight_decay_the_state_is_the_optimizer_s_own(tx):
    params = {"embedding": jnp.ones((3, 2))}
    assert_same(sparse.lazy(tx).init(params), tx.init(params))


@pytest.mark.parametrize(
    "rule",
    [
        lambda u, p: u - 0.1 * (p - 1),
        lambda u, p: (u + 0.1) - 0.1 * p,
        lambda u, p: u - 0.1 * jnp.sign(p),
        lambda u, p: u - 0.1 * jnp.clip(100 * p, -1, 1),
        lambda u, p: u - 0.1 * jnp.where(p > 0, p, 0),
        lambda u, p: u - jnp.where(p > 0, 0.1 * p, 0),
        lambda u, p: (0.9 * p + u) - jnp.clip(0.9 * p + u, -1e-5, 1e-5) - p,
        lambda u, p: jnp.maximum(0.9 * p + u, 0) + 0.5 * jnp.minimum(0.9 * p + u, 0) - p,
        lambda u, p: 0.5 * jnp.tanh(p + u) - 0.5 * p,
        lambda u, p: (0.9 * p + u) / abs(0.9 * p + u) - p,
    ],
)
def test_what_is_not_in_proportion_to_the_weights_does_not_catch_up(rule):
    tx, params = then(optax.sgd(0.1), rule), {"embedding": jnp.ones((3, 2))}
    assert_same(sparse.lazy(tx).init(params), tx.init(params))


@pytest.mark.parametrize(
    "rule", [lambda u, p: jnp.clip(p + u, 0.7, 5) - p, lambda u, p: jnp.maximum(u, -p)]
)
def test_a_limit_on_the_weights_holds_after_catching_up(rule):
    tx = then(adamw(0.1), rule)
    lazy, dense = both_ways(tx, {"a": np.float32([1, 1, 4])}, [[0, 0]] * 9 + [[1, 2]])
    assert_close(lazy["a"][-1], dense["a"][-1])


@pytest.mark.parametrize(
    "rule",
    [
        lambda u, p: (
            (p + u) / jnp.maximum(jnp.linalg.norm(p + u, axis=1, keepdims=True), 1e-12) - p
        ),
        lambda u, p: jnp.clip(u, 0, 1),
    ],
    ids=["unit_rows", "clip"],
)
def test_decay_that_a_limit_holds_back_is_not_owed(rule):
    params = {"a": np.float32([[0.6, 0.8]] * 2)}
    lazy, dense = both_ways(then(decayed_sgd(0.1), rule), params, [[0]] * 30 + [[1]])
    assert_close(lazy["a"][-1, 1], dense["a"][-1, 1])


def test_parameters_may_hold_none_or_be_only_types():
    tx, params = (
        sparse.lazy(decayed_sgd(0.5)),
        {"a": None, "b": jnp.ones(2), "embedding": jnp.ones(3)},
    )
    state = tx.init(jax.eval_shape(lambda: params))
    for row in (0, 1):
        grads = sparse.grad(lambda p, row=row: p["embedding"][row])(params)
        updates, state = tx.update(grads, state, params)
    assert_close(updates["embedding"].todense(), [0, 0.75**2 - 1.5, 0])


def test_of_two_decays_the_straight_one_catches_up():
    tx = optax.chain(optax.add_decayed_weights(1e-9), optax.adamw(0.1, eps=1.0, weight_decay=0.5))
    lazy, dense = both_ways(tx, {"a": np.ones(2, "f")}, [[0]] * 9 + [[1]])
    assert_close(lazy["a"][-1, 1], dense["a"][-1, 1])


FROZEN = np.array([True, False, True])


@pytest.mark.parametrize(
    "freeze", [lambda u, _: u * ~FROZEN[:, None], lambda u, _: jnp.where(FROZEN[:, None], 0, u)]
)
def test_a_mask_of_rows_works_without_decay_and_with_it_shows_a_way(freeze):
    params, batches = {"a": np.ones((3, 2), "f")}, [[0, 1]]
    mask = optax.stateless_with_tree_map(freeze)
    assert_close(*both_ways(optax.chain(optax.adam(0.1), mask), params, batches))
    with pytest.raises(ValueError, match=r"decay of a varies by position.*stop_gradient"):
        both_ways(optax.chain(optax.adamw(0.1), mask), params, batches)


def test_rows_whose_gradient_is_stopped_do_not_decay():
    def loss(params, ids):
        rows = embed_id(ids, params["embedding"])
        return jnp.where(FROZEN[ids][..., None], jax.lax.stop_gradient(rows), rows).sum()

    tx, params = sparse.lazy(decayed_sgd(0.5)), {"embedding": jnp.ones((3, 1))}
    updates, _ = tx.update(sparse.grad(loss)(params, np.arange(3)), tx.init(params), params)
    assert_same(optax.apply_updates(params, updates)["embedding"], [[1], [0.25], [1]])
