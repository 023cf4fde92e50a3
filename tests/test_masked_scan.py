import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxroute import compute_mask, embed_id, masked_scan, sparse
from tests import loops
from tests.helpers import (
    W,
    assert_close,
    assert_same,
    densified,
    grad_of_sum,
    normal,
    recorded,
    spec,
    value_and_pullback,
)

both_forms = pytest.mark.parametrize("every_form", ["inline", "tiled"], indirect=True)


@functools.partial(jax.jit, static_argnames=("backwards", "zero", "sequences"))
def simple_rnn(mask, inputs, cotangent, backwards, zero, sequences):
    def run(inputs):
        def cell(h, x):
            h = jnp.tanh(x @ inputs["kernel"] + h @ inputs["recurrent_kernel"] + inputs["bias"])
            return h, h

        init = inputs.get("initial_state", jnp.zeros((3, 3)))
        options = {"reverse": backwards, "masked_output": "zero" if zero else "hold"}
        state, ys = masked_scan(cell, init, inputs["x"], mask, **options)
        # Keras gives outputs in processing order.
        ys = ys[:, ::-1] if backwards else ys
        return {"outputs": ys if sequences else ys[:, -1], "final_state": state}

    return value_and_pullback(run, inputs, cotangent)


@recorded("masked_rnn")
def test_keras(case):
    args, inputs = case["args"], dict(case["inputs"])
    mask = inputs.pop("mask")
    options = args["go_backwards"], args["zero_output_for_mask"], args["return_sequences"]
    out, grads = simple_rnn(mask, inputs, case["cotangent"], *options)
    assert_close(out["final_state"], case["output"]["final_state"])
    if case["name"] == "nan_in_masked_steps":
        assert_close(out, case["output"])
        clean = inputs | {"x": np.nan_to_num(inputs["x"])}
        assert_close(grads, simple_rnn(mask, clean, case["cotangent"], *options)[1])
    elif "upstream_bug" in case or re.fullmatch("initial_state_.*_carry", case["name"]):
        # Keras on JAX ignores zero_output_for_mask when unrolled, and holds the initial state where
        # Keras on PyTorch, and we, hold zero.
        kept = mask[:, ::-1] if args["go_backwards"] else mask
        zero = ~kept if args["zero_output_for_mask"] else kept.cumsum(1) == 0
        assert_close(out["outputs"], loops.keep_steps(~zero, case["output"]["outputs"]))
    else:
        assert_close((out, grads), (case["output"], case["grads"]))


def cell(w, carry, x, xp=jnp):
    """Singular at an input of zero, and at a carry of zero."""
    carry = xp.tanh(carry @ w / xp.sqrt((carry**2).sum()) + xp.log(x))
    return carry, 2 * carry


def run_everything(w, init, xs, mask, reverse, hold):
    def step(state, inputs):
        (carry, last), (x, kept) = state, inputs
        new = jax.tree.map(lambda a, b: jnp.where(kept, a, b), cell(w, carry, x), state)
        return new, jnp.where(kept | hold, new[1], 0 * last)

    def row(init, xs, mask):
        (carry, _), ys = jax.lax.scan(step, (init, 0 * init), (xs, mask), reverse=reverse)
        return carry, ys

    return jax.vmap(row)(init, xs, mask)


def masks(rng, batch, time):
    padded = np.arange(time) < rng.integers(0, time + 1, (batch, 1))
    yield from (padded, padded[:, ::-1], np.ones_like(padded), np.zeros_like(padded))
    for _ in range(10):
        yield rng.random((batch, time)) < rng.random((batch, 1)) ** rng.integers(1, 9)


@both_forms
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("hold", [False, True])
def test_any_mask_matches_running_everything(reverse, hold, every_form):
    def masked(w, init, xs, mask, reverse, hold):
        f = functools.partial(cell, w)
        return masked_scan(
            f, init, xs, mask, reverse=reverse, masked_output="hold" if hold else "zero"
        )

    def step(op):
        return jax.jit(
            lambda m, *args: value_and_pullback(lambda d: op(*d, m, reverse, hold), *args)
        )

    rng, ours, reference = np.random.default_rng(0), step(masked), step(run_everything)
    for mask in masks(rng, 11, 5):
        w, init, xs = (
            normal(rng, 2, 2) / 4,
            1 + normal(rng, 11, 2) / 4,
            rng.uniform(2, 3, (11, 5, 2)).astype("f"),
        )
        cotangent = normal(rng, 11, 2), normal(rng, 11, 5, 2)
        expected = jax.device_get(reference(mask, (w, init, xs), cotangent))
        loop = loops.masked_scan(functools.partial(cell, w, xp=np), init, xs, mask, reverse, hold)
        assert_close(expected[0], loop)

        xs = np.where(mask[..., None], xs, np.float32("nan"))
        if not hold:
            cotangent = cotangent[0], np.where(mask[..., None], cotangent[1], np.float32("inf"))
        assert_close(ours(mask, (w, init, xs), cotangent), expected)


@both_forms
@pytest.mark.parametrize("reverse", [False, True])
def test_packed_sequences_match_separate_ones(reverse, every_form):
    @jax.jit
    def step(data, cotangent, mask, segment_ids=None):
        def run(data):
            f, options = functools.partial(cell, data[0]), {"reverse": reverse, "unroll": 2}
            return masked_scan(f, *data[1:], mask, segment_ids=segment_ids, **options)

        return value_and_pullback(run, data, cotangent)

    rng = np.random.default_rng(0)
    for mask in masks(rng, 5, 7):
        data = normal(rng, 2, 2) / 4, 1 + normal(rng, 5, 2) / 4, 2 + normal(rng, 5, 7, 2) / 4
        cotangent = np.zeros((5, 2), "f"), normal(rng, 5, 7, 2)
        # An id may come back after another, and that of a masked step may be anything.
        ids = rng.integers(0, 2, mask.shape).cumsum(1) % 2 - 1
        number = np.zeros_like(ids)
        for row, own in enumerate(mask):
            number[row, own] = np.cumsum(np.diff(ids[row, own], prepend=ids[row, own][:1]) != 0)
        parts = [jax.device_get(step(data, cotangent, mask & (number == k))) for k in range(7)]
        (carry, ys), grads = step(data, cotangent, mask, np.where(mask, ids, 9))
        assert_close((ys, grads), jax.tree.map(lambda *x: sum(x), *((y, g) for (_, y), g in parts)))
        last = np.zeros(5, int) if reverse else number.max(1)
        assert_close(carry, [parts[k][0][0][row] for row, k in enumerate(last)])


def double_and_add(carry, x):
    return (2 * carry + x,) * 2


def test_hole():
    x = np.float32([[1, np.nan, 3]])

    def run(x):
        return masked_scan(double_and_add, [0.0], x, compute_mask(x, np.nan, axis=()))

    assert_same(run(x), (np.array([5]), np.array([[1, 0, 5]])))
    assert_same(grad_of_sum(lambda x: run(x)[1], x), [[3, 0, 1]])


@pytest.mark.parametrize(
    ("reverse", "expected"), [(False, [21, 21, 44, 23, 23]), (True, [45, 22, 22, 23, 0])]
)
def test_segments_restart_from_init(reverse, expected):
    args = [10], [[1, 99, 2, 3, 99]], [[1, 0, 1, 1, 0]]
    options = {"reverse": reverse, "masked_output": "hold", "unroll": True}
    _, ys = masked_scan(double_and_add, *args, segment_ids=np.uint8([[4, 0, 4, 5, 0]]), **options)
    assert_same(ys, [expected])


def test_nothing_kept_and_no_steps():
    assert masked_scan(double_and_add, [7], [[1, 2]], [[False, False]])[0] == 7
    assert masked_scan(double_and_add, [7], np.zeros((1, 0), int), [[]])[0] == 7


def test_reversed():
    result = masked_scan(double_and_add, [0], [[1, 2, 99]], [[True, True, False]], reverse=True)
    assert_same(result, (np.array([5]), np.array([[5, 2, 0]])))


@both_forms
def test_pytree_carry_with_keys_and_no_inputs_or_outputs(every_form):
    def step(carry, _):
        return {"key": jax.random.fold_in(carry["key"], 1), "count": carry["count"] + 1}, None

    keys, mask = jax.random.split(jax.random.key(0), 3), np.array([[1, 0], [0, 0], [1, 1]], bool)
    carry, ys = jax.jit(lambda: masked_scan(step, {"key": keys, "count": [0, 0, 0]}, None, mask))()
    assert ys is None
    assert_same(carry["count"], [1, 0, 2])
    assert carry["key"][0] == jax.random.fold_in(keys[0], 1)
    assert carry["key"][1] == keys[1]


@pytest.mark.parametrize("dtype", [np.uint8, np.int64])
def test_integer_mask(dtype):
    carry, ys = masked_scan(double_and_add, [0], [[1, 99, 3]], np.array([[1, 0, 2]], dtype))
    assert_same((carry, ys), (np.array([5]), np.array([[1, 0, 5]])))


@both_forms
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_gradient_of_a_16_bit_parameter_adds_up_in_float32(dtype, every_form):
    def outputs(w):
        return masked_scan(lambda c, _: (c, w * 1), jnp.zeros(4), None, np.ones((4, 3072), bool))[1]

    assert_same(jax.jit(lambda w: grad_of_sum(outputs, w))(jnp.ones((), dtype)), 4 * 3072)


@pytest.mark.parametrize("generator", ["rbg", "unsafe_rbg"])
def test_noise_depends_on_a_row_s_own_key_alone(generator):
    def step(key, _):
        key, own = jax.random.split(key)
        return key, jax.lax.map(jax.checkpoint(jax.random.uniform), own[None])[0]

    keys = jax.random.split(jax.random.key(0, impl=generator), 3)
    noise = jax.jit(lambda mask: masked_scan(step, keys, None, mask)[1])
    mask = np.ones((3, 5), bool)
    full = noise(mask)
    assert len(np.unique(full)) == full.size
    mask[0, 1:] = False
    assert_same(noise(mask), np.where(mask, full, 0))


@pytest.mark.parametrize("reverse", [False, True])
def test_export_with_a_symbolic_batch_and_time(reverse):
    run = functools.partial(masked_scan, double_and_add, reverse=reverse, masked_output="hold")
    shape = jax.export.symbolic_shape("batch, time")
    exported = jax.export.export(jax.jit(run))(spec(shape[:1]), spec(shape), spec(shape, bool))
    args = W[:, 0], W, W % 3 > 0
    assert_close(exported.call(*args), loops.masked_scan(double_and_add, *args, reverse, True))


@both_forms
def test_embeddings_train_sparsely(every_form, standard_promotion):
    def loss(params, ids):
        x = embed_id(ids, params["embedding"], ignore_label=-1)
        return masked_scan(lambda c, x: (jnp.sin(c + x), c), jnp.ones((2, 2)), x, ids >= 0)[0].sum()

    args = {"embedding": W}, np.array([[0, -1, 2], [-1, 2, -1]])
    assert_close(densified(jax.jit(sparse.grad(loss))(*args)), jax.jit(jax.grad(loss))(*args))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"mask": [[1.0]]}, TypeError, "mask must be boolean or integer"),
        ({"mask": np.ma.array([[True]], mask=True)}, TypeError, "masked array"),
        ({"mask": [True]}, ValueError, r"mask must be \[batch, time\]"),
        ({"xs": [[1.0, 2.0]]}, ValueError, "xs has shape"),
        ({"segment_ids": [0]}, ValueError, "segment_ids has shape"),
        ({"segment_ids": [[0.5]]}, TypeError, "segment_ids must"),
        ({"unroll": -1}, ValueError, "unroll can't be negative"),
        ({"init": 0.0}, ValueError, "init has shape"),
        ({"masked_output": "last"}, ValueError, "masked_output must be"),
        ({"f": lambda c, x: c}, TypeError, "must return a pair"),
        ({"f": lambda c, x: (c[None], x)}, ValueError, "carry from f"),
    ],
)
def test_refusals(changes, error, message):
    good = {"f": double_and_add, "init": [0.0], "xs": [[1.0]], "mask": [[True]]}
    with pytest.raises(error, match=f"masked_scan: .*{message}"):
        masked_scan(**good | changes)
