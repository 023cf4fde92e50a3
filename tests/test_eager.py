"""Calls outside jit compile once, and still notice what has changed."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxroute import masked_scan, route, sparse, switch_rows
from tests.helpers import W, assert_close

IDS = np.array([0, 2, 0])


def activation(x):
    return jax.nn.relu(x) + jax.nn.softplus(0 * x) - jnp.log(2.0)


# Each call makes a new closure, as a notebook's cell does.
CALLS = {
    "route": lambda s: route(IDS, lambda p, x: activation(s * x + 0 * p), W, W),
    "switch_rows": lambda s: switch_rows(IDS % 2, [lambda x: activation(s * x), jnp.sin], W),
    "masked_scan": lambda s: masked_scan(lambda c, x: (c, activation(s * x)), W[:, 0], W, W > 0)[1],
}


def compilations(call, caplog):
    caplog.clear()
    with jax.log_compiles():
        call()
    return caplog.text.count("Compiling")


@pytest.mark.parametrize("name", CALLS)
def test_new_closures_and_values_reuse_the_compilation(name, caplog):
    call, grad = CALLS[name], jax.grad(lambda s: CALLS[name](s).sum())
    scales = [jnp.float32(scale) for scale in (1, 2, 3)]
    assert compilations(lambda: (call(scales[0]), grad(scales[0])), caplog)
    for scale in scales[1:]:
        assert not compilations(lambda s=scale: (call(s), grad(s)), caplog)
    assert_close(call(scales[2]), 3 * W)


@pytest.mark.parametrize("name", CALLS)
def test_a_change_to_a_python_number_is_noticed(name):
    for scale in (2.0, 3.0):
        assert_close(CALLS[name](scale), scale * W)


def test_lazy_update_reuses_its_compilation(caplog, standard_promotion):
    tx, params = sparse.lazy(optax.adamw(0.1)), {"embedding": jnp.asarray(W)}
    grads = sparse.grad(lambda p: p["embedding"][IDS].sum())(params)
    _, state = tx.update(grads, tx.init(params), params)
    _, state = tx.update(grads, state, params)
    assert not compilations(lambda: tx.update(grads, state, params), caplog)


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.thorough
def test_calls_leave_no_objects_behind(name):
    def objects_after(calls):
        for _ in range(calls):
            CALLS[name](2.0)
        gc.collect()
        # JAX itself keeps one dead weak reference for every trace.
        return sum(type(each) is not weakref.ref for each in gc.get_objects())

    before = objects_after(50)
    assert objects_after(300) - before < 100
