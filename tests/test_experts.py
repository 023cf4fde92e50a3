"""Any function of one row can be an expert, and those made of products become grouped ones."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify

from jaxroute import embed_id, route, switch_rows
from jaxroute._core.jaxprs import all_equations
from jaxroute._primitives.forms import named_form
from tests.helpers import assert_close, assert_same, normal, recorded, value_and_pullback

pytestmark = pytest.mark.usefixtures("standard_promotion")

WIDTH, EXPERTS = 6, 4
SQUARE, VECTOR = (WIDTH, WIDTH), (WIDTH,)


@jax.custom_vjp
def clip_gradient(x):
    return x


clip_gradient.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -0.1, 0.1),))


@jax.custom_vjp
def doubling_dot(x, w):
    return x @ w


doubling_dot.defvjp(
    lambda x, w: (x @ w, (x, w)), lambda r, g: (2 * r[1] @ g, 2 * jnp.outer(r[0], g))
)


def normalized(p, x, _):
    x = (x - x.mean()) * lax.rsqrt(x.var()) * p[1]
    return jax.nn.relu(x @ p[0] + p[2])


def master_weights(p, x, _):
    low = jnp.bfloat16
    return jnp.dot(x.astype(low), p[0].astype(low), preferred_element_type=jnp.float32)


def convolution(p, x, _):
    return lax.conv(x.reshape(1, 2, 3), p[0], (1,), "SAME").ravel()


def layers(p, x, _):
    return lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, p[0])[0]


# Each has the shapes of its parameters, and how many grouped products it is made of.
FUNCTIONS = {
    "swiglu": (lambda p, x, _: (jax.nn.silu(x @ p[0]) * (x @ p[1])) @ p[2], [SQUARE] * 3, 3),
    "layer_norm": (normalized, [SQUARE, VECTOR, VECTOR], 1),
    "matrix_first": (lambda p, x, _: p[0] @ x + x @ p[1].T, [SQUARE] * 2, 2),
    "heads": (
        lambda p, x, _: jnp.einsum("hk,ohk->o", jnp.einsum("d,dhk->hk", x, p[0]), p[1]),
        [(WIDTH, 2, 4), (WIDTH, 2, 4)],
        2,
    ),
    "rows_of_rank_2": (lambda p, x, _: (p[0] @ x.reshape(3, 2)).ravel()[:6], [(5, 3, 3)], 1),
    "lora": (lambda p, x, base: x @ base + x @ p[0] @ p[1], [(WIDTH, 2), (2, WIDTH)], 3),
    "merged_lora": (lambda p, x, base: x @ (base + p[0] @ p[1]), [(WIDTH, 3), (3, WIDTH)], 1),
    "weight_norm": (lambda p, x, _: x @ (p[0] / jnp.linalg.norm(p[0], axis=0)), [SQUARE], 1),
    "master_weights": (master_weights, [SQUARE], 1),
    "remat": (jax.checkpoint(lambda p, x, _: jnp.sin(x @ p[0]) @ p[1]), [SQUARE] * 2, 2),
    "rule_beside_a_product": (lambda p, x, _: clip_gradient(x @ p[0]), [SQUARE], 1),
    "rule_around_a_product": (lambda p, x, _: doubling_dot(x, p[0]), [SQUARE], 0),
    "convolution": (convolution, [(2, 2, 3)], 0),
    "scan_over_layers": (layers, [(3, *SQUARE)], 0),
    "lookup": (lambda p, x, _: p[0][jnp.argmax(x)] * x, [SQUARE], 0),
    "cond": (lambda p, x, _: lax.cond(x[0] > 0, lambda: x @ p[0], lambda: x), [SQUARE], 0),
}


def grouped_products(fn, *args):
    works = [eqn.params.get("work") for eqn in all_equations(jax.make_jaxpr(fn)(*args))]
    return sum(type(work).__name__ == "Product" for work in works)


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize(
    "form",
    ["kernel", *(pytest.param(f, marks=pytest.mark.thorough) for f in ("portable", "tiled"))],
)
def test_any_function_matches_a_loop_over_rows(name, form):
    (fn, shapes, products), rng = FUNCTIONS[name], np.random.default_rng(0)
    ids = rng.choice([-1, 0, 1, 3], 14)
    params = [normal(rng, EXPERTS, *shape) / 2 for shape in shapes]
    x, base, cotangent = normal(rng, 14, WIDTH), normal(rng, *SQUARE), normal(rng, 14, WIDTH)

    def ours(data):
        return route(ids, lambda p, x: fn(p, x, data[2]), *data[:2], ignore_label=-1)

    def loop(data):
        def one(id_and_row):
            return fn([p[id_and_row[0]] for p in data[0]], id_and_row[1], data[2])

        return jnp.where(ids[:, None] >= 0, lax.map(one, (ids, data[1])), 0)

    expected = jax.jit(value_and_pullback, static_argnums=0)(loop, (params, x, base), cotangent)
    params, x, cotangent = jax.tree.map(np.copy, (params, x, cotangent))
    for each in params:
        each[2] = np.nan
    x[ids < 0], cotangent[ids < 0] = np.nan, np.inf
    with named_form(form):
        out = jax.jit(value_and_pullback, static_argnums=0)(ours, (params, x, base), cotangent)
        assert grouped_products(ours, (params, x, base)) == (form != "tiled") * products
    assert_close(out[0], expected[0])
    # The loop rounds each row's gradient to bfloat16, where a product rounds only their sum.
    assert_close(out[1], expected[1], 2e-2 if name == "master_weights" else 1e-5)


@recorded("mixtral")
def test_mixtral(case, every_form):
    def swiglu(p, x):
        gate, up = jnp.split(p["gate_up_proj"] @ x, 2)
        return p["down_proj"] @ (jax.nn.silu(gate) * up)

    def block(inputs):
        x = inputs["hidden_states"]
        weights, ids = lax.top_k(jax.nn.softmax(x @ inputs["gate"].T), case["args"]["top_k"])
        params = {name: inputs[name] for name in ("gate_up_proj", "down_proj")}
        return route(ids, swiglu, params, x, weights=weights / weights.sum(-1, keepdims=True))

    step = jax.jit(lambda *args: value_and_pullback(block, *args))
    assert_close(step(case["inputs"], case["cotangent"]), (case["output"], case["grads"]))


def test_branches_that_differ_only_in_their_rule_keep_it(every_form):
    def total(x, factors):
        return switch_rows([0, 1, 0], list(map(ScaleGradient, factors)), x).sum()

    assert_same(jax.grad(total)(jnp.ones(3), (2, 3)), [2, 3, 2])
    assert_same(jax.grad(total)(jnp.ones(3), (5, 5)), [5, 5, 5])


class ScaleGradient:
    def __init__(self, factor):
        self.factor = factor

    def __call__(self, x):
        identity = jax.custom_vjp(lambda x: x)
        identity.defvjp(lambda x: (x, None), lambda _, g: (self.factor * g,))
        return identity(x)


def test_a_rule_is_not_taken_from_a_like_function_that_has_changed_since():
    first, second, x = ScaleGradient(1), ScaleGradient(1), jnp.ones(2)
    jax.jit(lambda x: switch_rows([0, 0], [first], x))(x)
    first.factor = 7
    for branch in (second, first):
        grad = jax.grad(lambda x, branch=branch: switch_rows([0, 0], [branch], x).sum())(x)
        assert_same(grad, [branch.factor] * 2)


def test_branches_that_differ_only_in_a_rule_within_a_rule():
    def branch(factor):
        identity = jax.custom_jvp(lambda x: x)
        identity.defjvp(lambda x, t: (x[0], t[0] * ScaleGradient(factor)(x[0])))
        return identity

    slope = jax.grad(lambda x: switch_rows([0, 1], [branch(1), branch(3)], x).sum())
    assert_same(jax.grad(lambda x: slope(x).sum())(jnp.ones(2)), [1, 3])


def test_on_small_input_a_rule_may_close_over_a_tracer():
    def grad(factor):
        branches = [ScaleGradient(factor), jnp.negative]
        return jax.grad(lambda x: switch_rows([0, 1], branches, x).sum())(jnp.ones(2))

    assert_same(jax.jit(grad)(0.5), [0.5, -1])


def test_keys_as_results_and_rows_without_values(every_form):
    ids, keys = np.arange(9) % 2, jax.random.split(jax.random.key(0), 9)
    out = switch_rows(ids, [lambda key: jax.random.fold_in(key, 1), lambda key: key], keys)
    assert (out[1::2] == keys[1::2]).all() and out[0] == jax.random.fold_in(keys[0], 1)
    out = route(ids, lambda w, x: x @ w, jnp.ones((2, 3, 4)), jnp.ones((9, 0, 3)))
    assert out.shape == (9, 0, 4)


def test_checks_inside_a_branch_see_its_own_rows_alone(every_form):
    def positive(x):
        checkify.check(x > 0, "not positive")
        return x

    def lookup(x):
        return embed_id(x.astype(jnp.int32), jnp.ones(3))

    def run(ids):
        return switch_rows(ids, [positive, jnp.abs, lookup], jnp.array([2.0, -5.0, 1.0, 7.0]))

    checked = jax.jit(checkify.checkify(run, checkify.user_checks | checkify.index_checks))
    error, out = checked(np.array([0, 1, 2, 0]))
    assert error.get() is None
    assert_same(out, [2, 5, 1, 7])
    assert "not positive" in checked(np.array([0, 0, 2, 0]))[0].get()
    assert "out-of-bounds" in checked(np.array([0, 1, 2, 2]))[0].get()


def test_a_loop_that_would_not_end_on_other_rows(every_form):
    def halvings(x):
        return lax.while_loop(lambda s: s[0] != 1, lambda s: (s[0] // 2, s[1] + 1), (x, 0))[1]

    run = jax.jit(lambda ids: switch_rows(ids, [halvings, jnp.negative], jnp.array([8, -3, 0])))
    assert_same(run(np.array([0, 1, 1])), [3, 3, 0])
    assert_same(run(np.array([1, 1, 1])), [-8, 3, 0])
    assert_same(route([0, 0], lambda p, x: halvings(p) * x, jnp.array([8, 0]), [1, 2]), [3, 6])


def test_a_branch_may_read_a_ref_or_name_an_axis_of_vmap(every_form):
    ids, x, ref = np.array([0, 1, 0]), jnp.ones((2, 3)), jax.new_ref(jnp.float32(5))
    assert_same(switch_rows(ids, [lambda v: v * ref[...], jnp.negative], x[0]), [5, -1, 5])
    branches = [lambda v: lax.psum(v, "lanes"), jnp.negative]
    out = jax.vmap(lambda x: switch_rows(ids, branches, x), axis_name="lanes")(x)
    assert_same(out, [[2, -1, 2]] * 2)
