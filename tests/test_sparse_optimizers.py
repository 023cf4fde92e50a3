import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxroute import embed_bag, embed_id, sparse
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
    assert_same(old[1], tx.init(start()))
    for ids in np.array([[0, 3, 3, -1], [3, 8, 5, 1], [-1, -1, -1, -1], [0, 0, 0, 8]]):
        new, dense = lazy_step(*old, ids), dense_step(*old, ids)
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
BY_SIZE = optax.adamw(0.1, mask=lambda p: jax.tree.map(lambda x: len(x) > 5, p))
REFUSED = {
    "lamb": optax.lamb(WARM_UP),
    "lars": optax.lars(0.1),
    "adafactor": optax.adafactor(0.1),
    "factored": optax.adafactor(0.1, min_dim_size_to_factor=2),
    "sm3": optax.sm3(0.1),
    "block_rms": optax.clip_by_block_rms(1e30),
    "adaptive_clipping": optax.adaptive_grad_clip(1e30),
    "clipping_after_adam": optax.chain(optax.adam(0.1), optax.clip_by_global_norm(1)),
    "mask_by_size": BY_SIZE,
    "multi_steps": optax.MultiSteps(optax.adam(0.1), 1000),
    "apply_every": optax.chain(optax.adam(0.1), optax.apply_every(4)),
}


@pytest.mark.parametrize("tx", REFUSED.values(), ids=REFUSED)
def test_optimizers_that_are_not_row_wise_are_refused(tx):
    with pytest.raises(ValueError, match=r"sparse.lazy: .*(multi_transform|sparse.add)"):
        jax.eval_shape(stepper(sparse.lazy(tx)), start(), tx.init(start()), np.array([0, 1]))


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
def test_temporaries_do_not_grow_with_the_table(name, loss_name, count, dtype):
    if dtype == jnp.bfloat16 and jax.__version_info__ < (0, 12):
        pytest.skip("XLA widens a whole bfloat16 table to scatter into it")
    tx = sparse.lazy(ROW_WISE[name])

    def step(params, state, ids):
        value, grads = sparse.value_and_grad(LOSSES[loss_name])(params, ids)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    def used(rows):
        params = {"embedding": spec((rows, 16), dtype)}
        args = params, jax.eval_shape(tx.init, params), spec((count,), jnp.int32)
        return temporary_bytes(step, *args, donate_argnums=(0, 1))

    assert used(10**4) == used(10**7)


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
def test_large_batches_take_the_chunked_path_to_the_same_result(name):
    rng, tx = np.random.default_rng(0), ROW_WISE[name]
    params = factorization(lambda *shape: jnp.asarray(normal(rng, *shape)) / 4, 9000)
    ids = np.r_[-1, rng.integers(0, 6000, 8200)]
    # Without a start for the moments, Adam would blow rounding up where a gradient is near zero.
    state = jax.tree.map(lambda x: x + 0.1 if x.ndim else x, tx.init(params))
    new = jax.jit(stepper(sparse.lazy(tx), factorization_loss))(params, state, ids)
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
