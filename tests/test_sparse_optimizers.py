import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxroute import embed_bag, embed_id, sparse
from jaxroute._primitives.forms import named_form
from tests.helpers import (
    SUM_TOLERANCE,
    W,
    assert_close,
    assert_same,
    normal,
    recorded,
    spec,
    temporary_bytes,
)

pytestmark = pytest.mark.usefixtures("standard_promotion")

ROWS = 9
LABELS = {"embedding": "table", "bias": {"embedding": "rest"}, "w": "rest"}
CLIPPED = optax.chain(
    optax.zero_nans(), optax.clip(2.0), optax.clip_by_global_norm(0.5), optax.adam(0.1)
)


def stateless(rule):
    return optax.stateless_with_tree_map(lambda g, _: rule(g))


ROW_WISE = {
    "sgd": optax.sgd(0.1),
    "momentum": optax.sgd(0.1, momentum=0.9, nesterov=True),
    "adagrad": optax.adagrad(0.1),
    "rmsprop": optax.rmsprop(0.1, centered=True, momentum=0.5),
    "adam": optax.adam(0.1),
    "adamw": optax.adamw(
        0.1, weight_decay=0.5, mask=lambda p: jax.tree.map(lambda x: x.ndim > 1, p)
    ),
    "lion": optax.lion(0.1),
    "coupled_decay": optax.chain(optax.add_decayed_weights(0.5), optax.sgd(0.1, 0.9, True)),
    "block_rms": optax.chain(optax.clip_by_block_rms(0.1), optax.adam(0.1)),
    "mask_by_size": optax.masked(optax.sgd(0.1), lambda p: jax.tree.map(lambda x: len(x) > 5, p)),
    "by_size": stateless(lambda g: g / jnp.prod(jnp.array(g.shape))),
    "by_position": stateless(lambda g: (g.T * jnp.arange(len(g)) * np.arange(len(g))).T),
    "by_column": stateless(lambda g: g * np.arange(3.0) if g.ndim == 2 else g),
    "transposed": stateless(lambda g: (g.T / (1 + abs(g.T).max(0))).T if g.ndim == 2 else g),
    "madgrad": optax.contrib.madgrad(0.1),
    "radam": optax.radam(0.1),
    "schedule": optax.adam(optax.warmup_cosine_decay_schedule(0, 0.1, 1, 5)),
    "inject_hyperparams": optax.inject_hyperparams(optax.adamw)(optax.linear_schedule(0.1, 0, 5)),
    "clipping": CLIPPED,
    "multi_transform": optax.multi_transform(
        {"table": optax.adagrad(0.1), "rest": optax.adam(0.1)}, LABELS
    ),
    "apply_if_finite": optax.apply_if_finite(CLIPPED, 3),
    "rowwise_adagrad": optax.chain(optax.clip_by_global_norm(0.5), sparse.rowwise_adagrad(0.1)),
}


def start():
    rng = np.random.default_rng(0)
    params = {"embedding": normal(rng, ROWS, 3), "bias": {"embedding": normal(rng, ROWS)}}
    return jax.tree.map(jnp.asarray, params | {"w": normal(rng, 3)})


def loss(params, ids):
    rows, bias = (embed_id(ids, p["embedding"], ignore_label=-1) for p in (params, params["bias"]))
    return jnp.sin(rows @ params["w"] + bias).sum()


def stepper(tx, loss=loss, grad=sparse.grad):
    def step(params, state, *batch):
        updates, state = tx.update(grad(loss)(params, *batch), state, params)
        return optax.apply_updates(params, updates), state

    return step


@pytest.mark.parametrize("tx", ROW_WISE.values(), ids=ROW_WISE)
def test_touched_rows_get_the_dense_update_and_others_stay(tx):
    lazy_step, dense_step = jax.jit(stepper(sparse.lazy(tx))), jax.jit(stepper(tx, grad=jax.grad))
    old = start(), sparse.lazy(tx).init(start())
    for ids in np.array([[0, 3, 3, -1], [3, 8, 5, 1], [-1, -1, -1, -1], [0, 0, 0, 8]]):
        # Decay that is still owed is left out here; see test_weight_decay.py.
        old = old[0], sparse.carry_over(tx, *old)
        dense = dense_step(*old, ids)
        params, state = lazy_step(old[0], sparse.carry_over(sparse.lazy(tx), *old), ids)
        new = params, sparse.carry_over(tx, params, state)
        touched = np.isin(np.arange(ROWS), ids)
        for got, wanted, before in zip(*map(jax.tree.leaves, (new, dense, old)), strict=True):
            assert got.dtype == wanted.dtype
            if got.shape[:1] == (ROWS,):
                assert_same(got[~touched], before[~touched])
                got, wanted = got[touched], wanted[touched]
            assert_close(got, wanted)
        old = new


def pytorch_equivalent(args):
    """optax's parts, arranged to put eps where PyTorch does."""
    rate = args["lr"]
    if args["optimizer"] == "SGD":
        return optax.sgd(rate, args["momentum"] or None)
    if args["optimizer"] == "Adagrad":

        def update(grads, total, params):
            total = jax.tree.map(lambda t, g: t + g**2, total, grads)
            return jax.tree.map(lambda t, g: g / (jnp.sqrt(t) + args["eps"]), total, grads), total

        init = lambda p: optax.tree.full_like(p, args["initial_accumulator_value"])  # noqa: E731
        return optax.chain(
            optax.GradientTransformation(init, update),
            optax.scale_by_learning_rate(lambda n: rate / (1 + n.astype(float) * args["lr_decay"])),
        )
    b1, b2 = args["betas"]
    return optax.inject_hyperparams(optax.adam)(
        rate, b1, b2, eps=lambda n: args["eps"] / jnp.sqrt(1 - b2 ** (n + 1))
    )


@recorded("sparse_optimizers")
def test_pytorch(case, x64):
    args, table = case["args"], case["inputs"]["table"]
    if "error" in case:
        # PyTorch has no sparse weight decay. Here it applies to the touched rows.
        tx = sparse.lazy(optax.chain(optax.add_decayed_weights(args["weight_decay"]), optax.sgd(1)))
        params = {"embedding": table}
        new, _ = stepper(tx, lambda p: embed_id(1, p["embedding"]).sum())(params, tx.init(params))
        table[1] -= 1 + args["weight_decay"] * table[1]
        assert_close(new, {"embedding": table})
        return

    def weighted_sum(params, ids, cotangent):
        return (
            embed_id(ids, params["embedding"], ignore_label=args["padding_idx"]) * cotangent
        ).sum()

    tx, params = sparse.lazy(pytorch_equivalent(args)), {"embedding": jnp.asarray(table)}
    state, step, velocity = (
        tx.init(params),
        jax.jit(stepper(tx, weighted_sum)),
        np.zeros_like(table),
    )
    grad, tolerance = jax.jit(sparse.grad(weighted_sum)), SUM_TOLERANCE[table.dtype.name]
    for s, batch in enumerate(zip(case["inputs"]["ids"], case["cotangent"], strict=True)):
        assert_close(
            grad(params, *batch)["embedding"].todense(), case["grads"]["table"][s], tolerance
        )
        params, state = step(params, state, *batch)
        if args.get("momentum"):
            # PyTorch's momentum keeps moving untouched rows; ours waits for their next lookup.
            for row in set(batch[0]):
                velocity[row] = args["momentum"] * velocity[row] + case["grads"]["table"][s][row]
                table[row] -= args["lr"] * velocity[row]
        else:
            table = case["output"]["tables"][s]
        assert_close(params["embedding"], table, tolerance)


def moves(tx, *batches):
    params = {"embedding": jnp.zeros((3, 1))}
    state, step = tx.init(params), stepper(tx, lambda p, ids: embed_id(ids, p["embedding"]).sum())
    for ids in batches:
        params, state = step(params, state, ids)
    return params["embedding"][:, 0]


def test_adam_moves_a_row_once():
    assert_close(moves(sparse.lazy(optax.adam(0.1)), [0], [1]), [-0.1, -0.0744, 0], 1e-4)


@pytest.mark.parametrize("tx", [sparse.lazy(optax.adagrad(0.1, 0.0)), sparse.rowwise_adagrad(0.1)])
def test_adagrad_sums_duplicates_first(tx):
    assert_close(moves(tx, [0, 0]), [-0.1, 0, 0])


def test_rowwise_adagrad_formula():
    tx, params = sparse.rowwise_adagrad(0.5, 1.0, 0.25), {"embedding": jnp.asarray(W), "w": W[0]}
    new, state = stepper(tx, lambda p: (p["embedding"][2] * p["w"]).sum())(params, tx.init(params))
    assert_close(state[0].sum_of_squares, {"embedding": np.array([1, 1, 3.5]), "w": 1 + W[2] ** 2})
    assert_close(new["embedding"], [W[0], W[1], W[2] - 0.5 * W[0] / (3.5**0.5 + 0.25)])
    assert_close(new["w"], W[0] - 0.5 * W[2] / (np.sqrt(1 + W[2] ** 2) + 0.25))


def test_apply_if_finite_skips_a_step_with_a_bad_id():
    tx = sparse.lazy(optax.apply_if_finite(optax.adam(0.1), 3))
    params, state = jax.jit(stepper(tx))(start(), tx.init(start()), np.array([1, 99]))
    assert_same((params, state.inner_state), (start(), tx.init(start()).inner_state))
    assert state.notfinite_count == 1


WARM_UP = optax.linear_schedule(0, 0.1, 1000, transition_begin=1000)
REFUSED = {
    "lamb": optax.lamb(WARM_UP),
    "lars": optax.lars(0.1),
    "adafactor": optax.adafactor(0.1),
    "factored": optax.adafactor(0.1, min_dim_size_to_factor=2),
    "sm3": optax.sm3(0.1),
    "adaptive_clipping": optax.adaptive_grad_clip(1e30),
    "clipping_after_adam": optax.chain(optax.adam(0.1), optax.clip_by_global_norm(1)),
    "regrouped": stateless(
        lambda g: jnp.tanh(g.reshape(3, -1).sum(1, keepdims=True) + g.reshape(3, -1)).reshape(
            g.shape
        )
    ),
    "transposed_in_place": stateless(lambda g: g.T.reshape(g.shape)),
    "rolled": stateless(lambda g: jnp.roll(g, 1, 0)),
    "column_means": stateless(lambda g: g - (g + 1).mean(0)),
    "rounded_offset": stateless(lambda g: g * ((g + 0.5).astype(int) - 0.5).sum()),
    "two_tables": optax.stateless(
        lambda g, _: g | {"embedding": g["embedding"] + g["bias"]["embedding"][:, None]}
    ),
    "multi_steps": optax.MultiSteps(optax.adam(0.1), 1000),
    "apply_every": optax.chain(optax.adam(0.1), optax.apply_every(4)),
}


@pytest.mark.parametrize("tx", REFUSED.values(), ids=REFUSED)
def test_optimizers_that_are_not_row_wise_are_refused(tx):
    with pytest.raises(ValueError, match=r"sparse.lazy: .*(multi_transform|sparse.add)"):
        jax.eval_shape(stepper(sparse.lazy(tx)), start(), tx.init(start()), np.array([0, 1]))


def average_of_weights(starts_as):
    def update(updates, average, params):
        return updates, optax.incremental_update(optax.apply_updates(params, updates), average, 0.1)

    return optax.chain(optax.sgd(1), optax.GradientTransformation(starts_as, update))


@pytest.mark.parametrize(
    "tx",
    [
        average_of_weights(lambda params: params),
        average_of_weights(optax.tree.zeros_like),
        optax.contrib.schedule_free_sgd(0.1),
    ],
)
def test_averages_of_the_weights_are_refused_with_a_way_that_works(tx):
    with pytest.raises(ValueError, match=r"average of a table's weights.*incremental_update"):
        jax.eval_shape(stepper(sparse.lazy(tx)), start(), tx.init(start()), np.array([0, 1]))


RATES = st.sampled_from([0.5, optax.linear_schedule(0, 0.5, 3)])
ROW_RULES = [
    lambda g: g / g.size,
    lambda g: g / len(g) * jnp.asarray(g.shape).sum(),
    lambda g: g / (1 + jnp.linalg.norm(g)),
    lambda g: g / (1 + jnp.linalg.norm(g, axis=-1, keepdims=True)),
    lambda g: g / (1 + jnp.linalg.norm(g, axis=0, keepdims=True)),
    lambda g: g / (1 + abs(g).max()),
    lambda g: g.T.reshape(g.shape),
    lambda g: g.reshape(g.shape[::-1]).T,
    lambda g: jnp.tanh(g.reshape(len(g), 1, -1).swapaxes(0, 2)).swapaxes(0, 2).reshape(g.shape),
    lambda g: (g.reshape(3, -1) / (1 + abs(g.reshape(3, -1)).sum(1)[:, None])).reshape(g.shape),
    lambda g: g * np.linspace(1, 2, g.size, dtype="f").reshape(g.shape),
    lambda g: g * jax.lax.broadcasted_iota(float, g.shape, 0),
    lambda g: jax.lax.cond((g != 0).any(), jnp.sin, jnp.negative, g),
    lambda g: g[::-1],
]
PARTS = st.one_of(
    st.sampled_from(ROW_RULES).map(stateless),
    st.sampled_from(
        [
            *(optax.clip(0.3), optax.clip_by_global_norm(0.5), optax.clip_by_block_rms(0.1)),
            *(optax.scale_by_adam(eps=0.1), optax.scale_by_rss(), optax.trace(0.5)),
            *(optax.add_decayed_weights(0.3), optax.centralize(), optax.scale_by_trust_ratio()),
        ]
    ),
    RATES.map(optax.scale_by_learning_rate),
)


@pytest.mark.thorough
def test_random_optimizers_match_dense_training_or_are_refused():
    outcomes = []

    @settings(max_examples=40)
    @given(st.lists(PARTS, min_size=1, max_size=3), st.booleans(), st.integers(0, 2**32))
    def check(parts, guarded, seed):
        tx, rng = optax.chain(*parts), np.random.default_rng(seed)
        tx = optax.apply_if_finite(tx, 1) if guarded else tx
        params, ids = {"embedding": normal(rng, 6, 3)}, rng.integers(0, 6, (2, 4))

        def table_loss(params, ids):
            return jnp.sin(embed_id(ids, params["embedding"])).sum()

        @jax.jit
        def both(params):
            # A dense step first gives the untouched rows moments that could leak.
            params, state = stepper(tx, table_loss, jax.grad)(params, tx.init(params), ids[0])
            lazy_state = sparse.carry_over(sparse.lazy(tx), params, state)
            new, lazy_state = stepper(sparse.lazy(tx), table_loss)(params, lazy_state, ids[1])
            dense = stepper(tx, table_loss, jax.grad)(params, state, ids[1])
            return (new, sparse.carry_over(tx, new, lazy_state)), dense, (params, state)

        try:
            results = jax.device_get(both(params))
        except ValueError as error:
            assert "sparse.lazy: " in str(error)
            outcomes.append("refused")
            return
        touched = np.isin(np.arange(6), ids[1])[:, None]
        for got, wanted, before in zip(*map(jax.tree.leaves, results), strict=True):
            assert_close(got, np.where(touched, wanted, before) if got.ndim else wanted)
        outcomes.append("matched")

    check()
    assert min(outcomes.count("matched"), outcomes.count("refused")) >= 5


def test_updates_may_be_narrower_than_gradients():
    tx = sparse.lazy(optax.chain(optax.adam(0.1), stateless(lambda u: u.astype(jnp.float16))))
    params = {"embedding": jnp.zeros((4096, 256))}
    step = stepper(tx, lambda p: 1e5 * embed_id(jnp.arange(2048), p["embedding"]).sum())
    new, _ = jax.jit(step)(params, tx.init(params))
    assert_same(new["embedding"][:2048], np.full((2048, 256), np.float16(-0.1)))


def test_noise_differs_between_rows_and_steps_and_makes_no_table():
    tx = sparse.lazy(optax.add_noise(1.0, 0.0, key=0))
    step = stepper(tx, lambda p: embed_id(jnp.arange(200), p["embedding"]).sum())
    params = {"embedding": jnp.zeros((10**5, 4))}
    first, state = jax.jit(step)(params, tx.init(params))
    second, _ = jax.jit(step)(params, state)
    noise = np.stack([first["embedding"][:200], second["embedding"][:200]]) - 1
    assert len(np.unique(noise)) > 0.99 * noise.size
    assert abs(noise.std() - 1) < 0.1
    assert temporary_bytes(step, params, state, donate_argnums=0) < 10**5 * 4


def test_extra_arguments_and_effects(capsys):
    def update(updates, state, params, *, factor, name=""):
        jax.debug.print(name)
        return jax.tree.map(lambda u: factor * u, updates), state

    tx = sparse.lazy(optax.GradientTransformationExtraArgs(lambda _: (), update))
    params = {"embedding": jnp.ones(3)}
    assert tx.init(params) == ()
    grads = sparse.grad(lambda p: p["embedding"][1])(params)
    updates, _ = tx.update(grads, (), params, factor=3.0, name="ran")
    assert_same(updates["embedding"].todense(), [0, 3, 0])
    jax.effects_barrier()
    assert "ran" in capsys.readouterr().out


def test_an_effect_runs_only_in_the_branch_that_is_taken():
    seen = []

    def rule(g):
        report = lambda g: (jax.debug.callback(lambda: seen.append(1)), g)[1]  # noqa: E731
        return jax.lax.cond(jnp.linalg.norm(g) > 2, report, jnp.negative, g)

    tx, params = sparse.lazy(stateless(rule)), {"embedding": jnp.ones(3)}
    for factor, count in [(1.0, 0), (3.0, 1)]:
        tx.update(sparse.grad(lambda p, k=factor: k * p["embedding"][1])(params), tx.init(params))
        jax.effects_barrier()
        assert len(seen) == count


def test_eager_updates_see_changes_to_what_the_optimizer_closes_over():
    rate, params = [0.0], {"embedding": jnp.ones(3)}
    tx, grads = (
        sparse.lazy(optax.sgd(lambda _: rate[0])),
        sparse.grad(lambda p: p["embedding"][1])(params),
    )
    for rate[0] in (1.0, 2.0, jnp.float32(3), jnp.float32(4)):
        assert tx.update(grads, tx.init(params))[0]["embedding"].todense()[1] == -rate[0]


def test_an_ensemble_under_vmap():
    tx = sparse.lazy(ROW_WISE["adamw"])

    def step(params, ids):
        value, grads = sparse.value_and_grad(loss)(params, ids)
        return optax.apply_updates(params, tx.update(grads, tx.init(params), params)[0]), value

    ids = np.array([[0, 3], [1, 99]])
    both = jax.jit(jax.vmap(step))(jax.tree.map(lambda x: jnp.stack([x, x]), start()), ids)
    for k in range(2):
        assert_close(jax.tree.map(lambda x, k=k: x[k], both), jax.jit(step)(start(), ids[k]))


def test_updates_apply_to_any_table_and_need_no_parameters():
    tx, params = sparse.lazy(optax.adam(0.1)), start()
    grads = sparse.grad(loss)(params, [0, 3])
    updates, _ = tx.update(grads, tx.init(params), params)
    assert sorted(updates["embedding"].ids.tolist()) == [0, 3]
    expected = optax.apply_updates(params, updates)
    assert_same(optax.apply_updates(start(), updates), expected)
    assert_same(optax.apply_updates(params, tx.update(grads, tx.init(params))[0]), expected)
    assert_same(
        2 * params["embedding"] + updates["embedding"],
        2 * params["embedding"] + updates["embedding"].todense(),
    )


@pytest.mark.parametrize("form", ["inline", "portable"])
def test_eager_updates_compile_once(form, caplog):
    tx, params = sparse.lazy(optax.apply_if_finite(ROW_WISE["adamw"], 1)), start()
    grads = sparse.grad(loss)(params, [0, 3])
    with named_form(form):
        _, state = tx.update(grads, tx.init(params), params)
        with jax.log_compiles():
            tx.update(grads, state, params)
    assert "Compiling" not in caplog.text


def test_a_frozen_table_that_is_left_out_gets_no_gradient_computed():
    tx = sparse.lazy(
        optax.multi_transform(
            {"a": optax.adam(0.1), "b": optax.set_to_zero()}, {"a": "a", "b": "b"}
        )
    )

    def step(params, state, ids):
        value, grads = sparse.value_and_grad(
            lambda p: (embed_id(ids, p["a"]) * embed_id(ids, p["b"])).sum(), tables="a"
        )(params)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    params = {"a": spec((1000, 16)), "b": spec((10**6, 16))}
    args = params, jax.eval_shape(tx.init, params), spec((64,), jnp.int32)
    assert temporary_bytes(step, *args, donate_argnums=(0, 1)) < 10**6


def test_any_optimizer_may_have_the_dense_leaves():
    labels = {"embedding": "table", "bias": "table", "w": "rest"}
    tx = optax.multi_transform({"table": optax.adam(0.1), "rest": optax.lamb(0.1)}, labels)
    args = start(), tx.init(start()), np.array([0, 1])
    assert_close(
        jax.jit(stepper(sparse.lazy(tx)))(*args), jax.jit(stepper(tx, grad=jax.grad))(*args)
    )


def test_dense_gradients_are_refused():
    tx = sparse.lazy(optax.sgd(0.1))
    with pytest.raises(TypeError, match="no RowGrad"):
        tx.update(start(), tx.init(start()))


def test_multi_steps_outside_raises():
    tx = optax.MultiSteps(sparse.lazy(optax.adam(0.1)), 2)
    with pytest.raises((TypeError, ValueError), match="RowGrad"):
        stepper(tx)(start(), tx.init(start()), [0])


def test_accumulating_micro_batches():
    tx, ids = sparse.lazy(optax.adam(0.1)), np.array([[0, 3], [3, 8], [0, -1]])

    def by_add(loss):
        def grad(params, ids):
            first, *others = (sparse.grad(loss)(params, part) for part in ids)
            for other in others:
                first = sparse.add(first, other)
            return first

        return grad

    def scanned(params, ids):
        return jax.lax.map(jax.checkpoint(lambda part: loss(params, part)), ids).sum()

    args = start(), tx.init(start()), ids
    expected = jax.jit(stepper(tx))(*args)
    assert_close(jax.jit(stepper(tx, grad=by_add))(*args), expected)
    assert_close(jax.jit(stepper(tx, scanned))(*args), expected)


LOSSES = {
    "lookup": lambda p, ids: jnp.sin(embed_id(ids, p["embedding"], ignore_label=-1)).sum(),
    "linear": lambda p, ids: jnp.take(p["embedding"], ids, axis=0).sum(),
    "bag": lambda p, ids: jnp.sin(embed_bag(ids, p["embedding"])).sum(),
}


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize(
    ("name", "loss_name", "count"),
    [
        ("adam", "lookup", 64),
        ("adam", "lookup", 1),
        ("sgd", "linear", 64),
        ("inject_hyperparams", "linear", 64),
        ("apply_if_finite", "lookup", 64),
        ("rowwise_adagrad", "bag", 64),
    ],
)
@pytest.mark.thorough
def test_temporaries_do_not_grow_with_the_table(name, loss_name, count, dtype):
    tx = sparse.lazy(ROW_WISE[name])

    def step(params, state, ids):
        value, grads = sparse.value_and_grad(LOSSES[loss_name])(params, ids)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    def used(rows):
        params = {"embedding": spec((rows, 16), dtype)}
        args = params, jax.eval_shape(tx.init, params), spec((count,), jnp.int32)
        return temporary_bytes(step, *args, donate_argnums=(0, 1))

    assert used(10**5) == used(10**7)


def factorization_loss(params, ids):
    users = embed_id(ids, params["users"]["embedding"], ignore_label=-1)
    items = jnp.take(params["items"]["embedding"], ids // 2, axis=0)
    scores = (users * items * params["w"]).sum(-1) + params["bias"]["embedding"][ids % 5]
    return jnp.sin(scores).mean()


def factorization(array, rows):
    shapes = {"users": (rows, 128), "items": (rows, 128), "bias": (5,)}
    return {name: {"embedding": array(*shape)} for name, shape in shapes.items()} | {
        "w": array(128)
    }


@pytest.mark.parametrize("name", ["adamw", "clipping"])
@pytest.mark.thorough
def test_large_batches_give_the_same_result(name):
    rng, tx = np.random.default_rng(0), ROW_WISE[name]
    params = factorization(lambda *shape: jnp.asarray(normal(rng, *shape)) / 4, 9000)
    ids = np.r_[-1, rng.integers(0, 6000, 8200)]
    # Without a start for the moments, Adam would blow rounding up where a gradient is near zero.
    state = jax.tree.map(lambda x: x + 0.1 if x.ndim else x, tx.init(params))
    lazy_state = sparse.carry_over(sparse.lazy(tx), params, state)
    new = jax.jit(stepper(sparse.lazy(tx), factorization_loss))(params, lazy_state, ids)
    new = new[0], sparse.carry_over(tx, *new)
    dense = jax.jit(stepper(tx, factorization_loss, jax.grad))(params, state, ids)
    touched = {"users": np.isin(np.arange(9000), ids), "items": np.isin(np.arange(9000), ids // 2)}
    for (path, got), wanted, before in zip(
        jax.tree.leaves_with_path(new),
        jax.tree.leaves(dense),
        jax.tree.leaves((params, state)),
        strict=True,
    ):
        if got.ndim == 2:
            wanted = np.where(touched[path[-2].key][:, None], wanted, before)
        assert_close(got, wanted)


@pytest.mark.parametrize("count", [64, 8192])
def test_tables_that_read_each_other_are_not_copied(count):
    tx = sparse.lazy(ROW_WISE["adamw"])

    def used(rows):
        params = factorization(lambda *shape: spec(shape), rows)
        args = params, jax.eval_shape(tx.init, params), spec((count,), jnp.int32)
        return temporary_bytes(stepper(tx, factorization_loss), *args, donate_argnums=(0, 1))

    assert used(10**4) == used(10**6)


def test_rowwise_adagrad_refuses_a_table_it_was_not_told_of():
    tx = sparse.rowwise_adagrad(0.1, tables="bias/embedding")
    with pytest.raises(ValueError, match="embedding has a RowGrad, but is not among"):
        stepper(tx)(start(), tx.init(start()), [0])
