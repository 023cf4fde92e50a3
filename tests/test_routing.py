import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxroute import embed_id, route, sparse, switch_rows
from tests import loops
from tests.helpers import (
    W,
    assert_close,
    assert_same,
    densified,
    grad_of_sum,
    normal,
    spec,
    temporary_bytes,
    value_and_pullback,
)

EXPERTS = 4


def expert(params, row, xp=jnp):
    """Singular at a row of zeros, and at parameters of zero."""
    return xp.log(abs(row)) @ params / xp.sqrt((params**2).sum())


def by_route(ids, params, x, weights):
    return route(ids, expert, params, x, weights=weights, ignore_label=-1)


def by_switch_rows(ids, params, x, weights):
    return switch_rows(ids, [functools.partial(expert, p) for p in params], x, ignore_label=-1)


def run_everything(ids, params, x, weights):
    if weights is None:
        ids, weights = ids[:, None], jnp.ones((len(ids), 1))
    results = jax.vmap(expert, (0, None), 1)(params, x)
    chosen = jnp.take_along_axis(results, ids[..., None], axis=1)
    return jnp.where(ids[..., None] >= 0, chosen * weights[..., None], 0).sum(1)


def loads(rng, shape):
    yield rng.permutation(np.arange(np.prod(shape)) % EXPERTS).reshape(shape)
    yield np.full(shape, EXPERTS - 1)
    yield np.full(shape, -1)
    for _ in range(12):
        yield rng.choice(np.arange(-1, EXPERTS), shape, p=rng.dirichlet([0.4] * (EXPERTS + 1)))


@pytest.mark.parametrize("rows", [3, 37])
@pytest.mark.parametrize(("op", "k"), [(by_route, None), (by_route, 2), (by_switch_rows, None)])
@pytest.mark.thorough
def test_any_load_matches_running_everything(op, k, rows, every_form):
    def step(op):
        return jax.jit(lambda ids, *args: value_and_pullback(lambda d: op(ids, *d), *args))

    rng, ours, reference = np.random.default_rng(rows), step(op), step(run_everything)
    for ids in loads(rng, (rows, k) if k else (rows,)):
        params, x = normal(rng, EXPERTS, 3, 2), rng.uniform(0.5, 2, (rows, 3)).astype("f")
        weights, cotangent = normal(rng, rows, k) if k else None, normal(rng, rows, 2)
        expected = jax.device_get(reference(ids, (params, x, weights), cotangent))
        assert_close(
            expected[0], loops.route(ids, functools.partial(expert, xp=np), params, x, weights)
        )

        params, x, cotangent = params.copy(), x.copy(), cotangent.copy()
        params[~np.isin(range(EXPERTS), ids)] = np.nan
        unused = (ids == -1).reshape(rows, -1).all(1)
        x[unused], cotangent[unused] = np.nan, np.inf
        weights = np.where(ids == -1, np.float32("nan"), weights) if k else None
        assert_close(ours(ids, (params, x, weights), cotangent), expected)


def test_unused_branch_keeps_its_nan_out_of_the_gradient(every_form):
    def switch(x):
        return switch_rows([0, 1], [lambda v: 2 * v, jnp.log], x)

    x = np.float32([0, 1])
    assert_same(switch(x), [0, 0])
    assert_same(grad_of_sum(switch, x), [2, 1])


def test_closed_over_parameters_when_every_row_is_ignored(every_form):
    @jax.jit
    def grad(ids, scale):
        def run(scale):
            return route(
                ids, lambda p, v: scale * jnp.log(p * v), W[:, 0], jnp.zeros(9), ignore_label=7
            )

        return grad_of_sum(run, scale)

    assert grad(np.full(9, 7), 1.0) == 0


def test_bad_ids(every_form):
    ids, x = np.array([1, 3, -1, 0, 2]), np.ones((5, 2), np.float32)
    for op in (
        lambda ids, params: route(ids, jnp.multiply, params, x),
        lambda ids, params: switch_rows(ids, [lambda v, p=p: p * v for p in params], x),
    ):
        with pytest.raises(IndexError, match=r"ids\[1\] is 3"):
            op(ids, W)
        out, grad = jax.jit(lambda ids, op=op: value_and_pullback(lambda p: op(ids, p), W, x))(ids)
        assert_same(out, [W[1], [np.nan] * 2, [np.nan] * 2, W[0], W[2]])
        assert_same(grad, np.ones((3, 2)))


def test_pytrees_keys_and_several_leading_axes(every_form):
    ids = np.array([[0, 2, 2], [1, 0, 2]], np.uint8)
    x = {"key": jax.random.split(jax.random.key(0), (2, 3)), "label": np.arange(6).reshape(2, 3)}
    params = {"scale": W[:, 0], "offset": np.array([10, 20, 30])}

    def noisy(params, row):
        return params["scale"] * jax.random.uniform(row["key"]), row["label"] + params["offset"]

    expected = jax.vmap(jax.vmap(noisy))(jax.tree.map(lambda p: p[ids], params), x)
    assert_close(jax.jit(lambda ids: route(ids, noisy, params, x))(ids), expected)
    branches = [
        functools.partial(noisy, jax.tree.map(lambda p, k=k: p[k], params)) for k in range(3)
    ]
    assert_close(jax.jit(lambda ids: switch_rows(ids, branches, x))(ids), expected)


def test_rbg_noise_depends_on_a_row_s_own_key_alone(every_form):
    keys = jax.random.split(jax.random.key(0, impl="rbg"), 12)

    @jax.jit
    def noise(ids):
        return (
            route(ids, lambda _, key: jax.random.uniform(key), W, keys, ignore_label=-1),
            switch_rows(ids, [jax.random.uniform] * 3, keys, ignore_label=-1),
        )

    full, _ = noise(np.zeros(12, int))
    assert len(np.unique(full)) == 12
    ids = np.arange(12) % 4 - 1
    assert_same(noise(ids), (np.where(ids >= 0, full, 0),) * 2)


def test_rows_without_leaves(every_form):
    ids = np.arange(1000) % 3
    assert_same(jax.jit(lambda ids: route(ids, lambda p, _: p, W, None))(ids), W[ids])
    branches = [lambda _, row=row: row for row in W]
    assert_same(jax.jit(lambda ids: switch_rows(ids, branches, None))(ids), W[ids])


def test_parameter_gradients_add_up_in_float32(every_form):
    params, x = jnp.ones((2, 1), jnp.bfloat16), jnp.ones((4096, 1), jnp.bfloat16)
    for op in (
        lambda ids, p: route(ids, jnp.dot, p, x),
        lambda ids, p: switch_rows(ids, [functools.partial(jnp.dot, own) for own in p], x),
    ):
        grad = jax.jit(lambda ids, op=op: grad_of_sum(lambda p: op(ids, p), params))
        assert_same(grad(np.zeros(4096, int)), [[4096], [0]])


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("every_form", ["tiled"], indirect=True)
def test_a_loop_over_tiles_slices_nothing_narrow_on_a_cpu(dtype, every_form):
    """JAX 0.10 would convert the whole stack on every turn, which takes quadratic time."""
    rng = np.random.default_rng(0)
    ids = rng.integers(0, 8, 40)
    params, x = rng.integers(-1, 2, (8, 6, 6)), rng.integers(-1, 2, (40, 6))

    def rectified(p, row):
        return jax.nn.relu(row @ p)

    for op in (
        lambda ids, p, x: route(ids, rectified, p, x),
        lambda ids, p, x: switch_rows(ids, [functools.partial(rectified, own) for own in p], x),
    ):
        step = jax.jit(lambda ids, *data, op=op: value_and_pullback(lambda d: op(ids, *d), *data))
        args = ids, (params.astype(dtype), x.astype(dtype)), np.ones(x.shape, dtype)
        lines = step.lower(*args).as_text().splitlines()
        slices = [line for line in lines if re.search(r"dynamic_(update_)?slice.*<(8|40)x", line)]
        assert slices
        assert not [line for line in slices if "f16>" in line]

        out, (_, x_grad) = step(*args)
        products = np.einsum("ni,nio->no", x, params[ids])
        assert out.dtype == x_grad.dtype == dtype
        assert_same(out, np.maximum(products, 0))
        assert_same(x_grad, np.einsum("no,nio->ni", products > 0, params[ids]))


def test_embeddings_before_and_inside_train_sparsely(every_form, standard_promotion):
    def loss(params, ids):
        table = params["embedding"]
        x = {"row": embed_id(ids, table), "id": 2 - ids}
        out = route(ids % 2, lambda w, x: w * x["row"] * embed_id(x["id"], table), params["w"], x)
        return switch_rows(ids // 2, [jnp.sin, jnp.cos], out).sum()

    args = {"embedding": W / 9, "w": W[:2]}, np.array([0, 2, 2, 1, 0])
    assert_close(densified(jax.jit(sparse.grad(loss))(*args)), jax.jit(jax.grad(loss))(*args))


def test_a_print_in_an_expert_runs_for_its_rows_and_little_filler():
    seen = []

    def counting(params, row):
        jax.debug.callback(lambda _: seen.append(1), row[0])
        return row @ params

    ids = np.random.default_rng(0).integers(0, 4, 128)
    with jax.default_device(jax.devices("cpu")[0]):
        run = jax.jit(lambda *args: route(ids, counting, *args))
        run(np.ones((4, 512, 512), "f"), np.ones((128, 512), "f"))
    jax.effects_barrier()
    assert 128 <= len(seen) < 2 * 128


def test_many_experts(every_form):
    rng = np.random.default_rng(0)
    ids, params, x = rng.integers(-1, 40, 300), normal(rng, 40, 3, 2), normal(rng, 300, 3)
    assert_close(jax.jit(by_route)(ids, params, x, None), run_everything(ids, params, x, None))


def test_memory_does_not_grow_with_the_number_of_experts():
    def used(experts):
        def grad(ids, params, x):
            return grad_of_sum(lambda d: route(ids, lambda p, v: jnp.tanh(v @ p), *d), (params, x))

        return temporary_bytes(
            grad, spec((16384,), jnp.int32), spec((experts, 64, 64)), spec((16384, 64))
        )

    # Filler can at most about double the rows.
    assert used(64) < 2 * used(4)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: route([0], jnp.add, W, W),
            ValueError,
            r"route: x has shape \(3, 2\), but must start",
        ),
        (
            lambda: route([0], jnp.add, (W, W[:2]), W[:1]),
            ValueError,
            r"route: params\[1\] has shape",
        ),
        (lambda: route([0], jnp.add, {}, W[:1]), ValueError, "route: params must hold"),
        *(
            (
                lambda p=p: route([0], lambda p, v: v @ p["w"], [p, p], W[:1]),
                ValueError,
                "route: .*stack them",
            )
            for p in ({"w": W.T, "b": W[:, 0]}, {"w": W.T})
        ),
        (lambda: route([0], jnp.add, [W, jax.nn.relu], W[:1]), TypeError, r"\[1\].*partition"),
        (lambda: route([0], W, jnp.add, W[:1]), TypeError, "route: expert must be a function"),
        (lambda: route([[0]], jnp.add, W, W[:1], weights=[1.0]), ValueError, "route: weights must"),
        (
            lambda: route([[0]], jnp.equal, W, W[:1], weights=[[1]]),
            TypeError,
            "route: weights can't",
        ),
        (
            lambda: switch_rows([0], [jnp.sin, jnp.sum], W[:1]),
            ValueError,
            r"branches\[1\] has shape",
        ),
        (lambda: switch_rows([0], [], W[:1]), TypeError, "switch_rows: branches must"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()
