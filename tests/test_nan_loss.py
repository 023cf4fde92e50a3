"""A bad id loses nothing."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxroute import embed_id, sparse
from tests.helpers import W, assert_same

pytestmark = pytest.mark.usefixtures("standard_promotion")

GOOD, BAD = np.array([0, 2]), np.array([1, 99])


def loss(params, ids):
    return jnp.tanh(embed_id(ids, params["embedding"]) @ params["w"] / 9).sum()


def start(tx, dtype=jnp.float32):
    params = {"embedding": jnp.asarray(W, dtype), "w": jnp.array([1, -0.0], dtype)}
    return params, tx.init(params)


def stepper(tx, value_and_grad=sparse.value_and_grad):
    @jax.jit
    def step(params, state, ids):
        value, grads = value_and_grad(loss)(params, ids)
        updates, state = tx.update(grads, state, params)
        return (optax.apply_updates(params, updates), state), value, sparse.global_norm(grads)

    return step


def bits(tree):
    return [np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(tree)]


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("tx", [sparse.lazy(optax.adamw(0.1)), sparse.rowwise_adagrad(0.1)])
def test_the_step_changes_nothing_and_the_nan_shows(tx, dtype):
    step, before = stepper(tx), start(tx, dtype)
    for _ in range(2):
        after, value, norm = step(*before, BAD)
        assert np.isnan(value)
        assert np.isnan(norm)
        assert bits(after) == bits(before)
        before, value, norm = step(*before, GOOD)
        assert np.isfinite([value, norm]).all()
        assert all(new != old for new, old in zip(bits(before[0]), bits(after[0]), strict=True))


def test_one_bad_micro_batch_skips_the_step():
    def accumulated(loss):
        def value_and_grad(params, ids):
            (a, first), (b, second) = (sparse.value_and_grad(loss)(params, part) for part in ids)
            return a + b, sparse.add(first, second)

        return value_and_grad

    tx = sparse.lazy(optax.adam(0.1))
    assert_same(stepper(tx, accumulated)(*start(tx), np.stack([GOOD, BAD]))[0], start(tx))
    assert_same(jax.jit(accumulated(loss))(start(tx)[0], np.stack([GOOD, BAD]))[1]["w"], [0, 0])


def test_weights_outside_lazy_are_not_poisoned():
    params, _ = start(optax.identity())
    _, grads = jax.jit(sparse.value_and_grad(loss))(params, BAD)
    assert_same(jax.tree.map(lambda p, g: p - 0.1 * g, params, grads), params)
    assert_same(grads["embedding"].ids, [-1, -1])


def test_apply_if_finite_still_counts():
    tx = sparse.lazy(optax.apply_if_finite(optax.adam(0.1), 1))
    step, run = stepper(tx), start(tx)
    for _ in range(3):
        run, *_ = step(*run, BAD)
    assert_same(run[0], start(tx)[0])
    assert_same(run[1][:3], (3, False, 3))
    assert_same(step(*run, GOOD)[0][1][:3], (0, True, 3))


def test_grad_alone_stays_loud():
    tx = sparse.lazy(optax.adam(0.1))
    step = stepper(tx, lambda loss: lambda *args: (None, sparse.grad(loss)(*args)))
    assert np.isnan(step(*start(tx), BAD)[0][0]["w"]).all()


def test_nnx_keeps_its_running_statistics():
    nnx = pytest.importorskip("flax.nnx")
    import jaxroute.nnx

    rngs = nnx.Rngs(0)
    model = nnx.Sequential(jaxroute.nnx.EmbedID(3, 2, rngs=rngs), nnx.BatchNorm(2, rngs=rngs))
    optimizer = nnx.Optimizer(model, sparse.lazy(optax.adamw(0.1)), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, average, ids):
        def loss(model, average):
            average.update(values=(value := jnp.sin(model(ids)).sum()))
            return value

        value, grads = jaxroute.nnx.sparse_value_and_grad(loss)(model, average)
        optimizer.update(model, grads)
        return value

    average = nnx.metrics.Average()
    step(model, optimizer, average, GOOD)
    assert model.layers[1].mean[...].any()
    before = bits(nnx.state((model, optimizer.opt_state)))
    assert np.isnan(step(model, optimizer, average, BAD))
    assert np.isnan(average.compute())
    assert bits(nnx.state((model, optimizer.opt_state))) == before
