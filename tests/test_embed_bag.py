import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.experimental import checkify
from jax.test_util import check_grads

from jaxroute import embed_bag
from tests import loops
from tests.helpers import (
    SUM_TOLERANCE,
    W,
    assert_close,
    assert_same,
    grad_of_sum,
    normal,
    recorded,
    spec,
    temporary_bytes,
    value_and_pullback,
)

MODES = ["sum", "mean", "sqrtn", "max"]
ONLY_PYTORCH_REFUSES = ("weighted_mean", "padding_idx_too_large", "offsets_missing", "ids_rank3")


@recorded("embed_bag")
def test_pytorch(case, x64):
    args, inputs = case["args"], case["inputs"]
    ids, table, weights = inputs["ids"], inputs["table"], inputs.get("per_sample_weights")
    # PyTorch's padding_idx counts from the end.
    label = len(table) - 1 if args["padding_idx"] == -1 else args["padding_idx"]
    options = {name: args[name] for name in ("mode", "include_last_offset")}

    def bag(data):
        return embed_bag(
            ids,
            data[0],
            weights=data[1],
            offsets=inputs.get("offsets"),
            ignore_label=label,
            **options,
        )

    if case["name"] in (*ONLY_PYTORCH_REFUSES, "max_nan_position"):
        expected = loops.embed_bag(
            ids.reshape(-1, ids.shape[-1]), table, args["mode"], weights, label
        )
        assert_close(bag((table, weights)), expected.reshape(*ids.shape[:-1], -1))
    elif "error" in case:
        out_of_range = case["name"].startswith(("id_", "offsets_start", "offsets_past"))
        with pytest.raises(IndexError if out_of_range else ValueError, match="embed_bag: "):
            bag((table, weights))
    else:
        out, grads = value_and_pullback(bag, (table, weights), case["cotangent"])
        expected = case["output"], (case["grads"]["table"], case["grads"].get("per_sample_weights"))
        assert_close((out, grads), expected, SUM_TOLERANCE[table.dtype.name])


@pytest.mark.parametrize("mode", MODES)
@settings(max_examples=4)
@given(
    st.lists(st.sampled_from([0, 1, 2, 8, 9, 40]), min_size=1, max_size=5), st.integers(0, 2**32)
)
def test_both_forms_match_the_loop(mode, lengths, seed):
    rng = np.random.default_rng(seed)
    table = normal(rng, 30, *[(), (3,), (2, 2)][seed % 3])
    inside = np.arange(max(lengths)) < np.array(lengths)[:, None]
    ids = np.where(inside, rng.integers(-1, 30, inside.shape), -1)
    weights = rng.uniform(0.5, 2, ids.shape).astype("f") if mode != "max" and seed % 2 else None
    cotangent, direction = normal(rng, len(ids), *table.shape[1:]), normal(rng, *table.shape)
    expected = loops.embed_bag(ids, table, mode, weights, -1)
    moved = [
        loops.embed_bag(ids, table + step * direction.astype(float), mode, weights, -1)
        for step in (1e-7, -1e-7)
    ]
    flat = {"ids": ids[inside], "offsets": np.cumsum([0, *lengths[:-1]])}
    flat["weights"] = None if weights is None else weights[inside]
    for form in ({"ids": ids, "weights": weights}, flat):
        out, grad = jax.jit(
            lambda form: value_and_pullback(
                lambda t: embed_bag(table=t, mode=mode, ignore_label=-1, **form), table, cotangent
            )
        )(form)
        assert_close(out, expected)
        assert_close(np.vdot(grad, direction), np.vdot(moved[0] - moved[1], cotangent) / 2e-7, 1e-4)


def test_one_bag_far_longer_than_the_rest():
    ids = np.arange(9000) % 3
    out = embed_bag(ids, W, mode="sum", offsets=np.r_[0, 1, np.full(600, 9000)])
    assert_same(out[:3], [W[0], 3000 * W.sum(0) - W[0], [0, 0]])


@pytest.mark.parametrize("mode", ["sum", "sqrtn"])
def test_second_order_in_table_and_weights_together(mode, x64):
    rng = np.random.default_rng(0)

    @jax.jit
    def bag(table, weights):
        return embed_bag(
            [0, 2, -1, 2], table, mode=mode, weights=weights, offsets=[0, 0, 3], ignore_label=-1
        )

    check_grads(bag, (rng.normal(size=(3, 2)), rng.uniform(1, 2, 4)), order=2)


def test_empty_bags():
    out, tangent = jax.jvp(lambda t: embed_bag([0, 1], t, offsets=[0, 0, 2]), (W,), (W,))
    assert_same(out, [[0, 0], [2, 3], [0, 0]])
    assert_same(tangent, out)


def test_nan_weight_of_an_ignored_id():
    def bag(weights):
        return embed_bag([[0, -1]], W, mode="sum", weights=weights, ignore_label=-1)

    weights = np.float32([[1, np.nan]])
    assert_same(bag(weights), [[1, 2]])
    assert_same(grad_of_sum(bag, weights), [[3, 0]])


@pytest.mark.parametrize(("mode", "weights"), [("mean", [[1.0, -1.0]]), ("sqrtn", [[0.0, 0.0]])])
def test_zero_divisor(mode, weights):
    data = W, np.float32(weights)
    out, grads = value_and_pullback(
        lambda d: embed_bag([[0, 1]], d[0], mode=mode, weights=d[1]), data, W[:1] * np.nan
    )
    assert_same(out, [[0, 0]])
    assert_same(grads, jax.tree.map(np.zeros_like, data))


def test_nan_wins_the_max_and_takes_the_gradient():
    table = np.float32([[9], [np.nan], [np.nan]])
    assert_same(grad_of_sum(lambda t: embed_bag([0, 2, 1], t, mode="max"), table), [[0], [0], [1]])


@pytest.mark.parametrize("mode", MODES)
def test_bad_traced_id(mode):
    bag = jax.jit(lambda ids, table: embed_bag(ids, table, mode=mode))
    ids = np.array([[1], [3], [-1]])
    assert_same(bag(ids, W), [[3, 4], [np.nan] * 2, [np.nan] * 2])
    assert_same(grad_of_sum(lambda t: bag(ids, t), W), [[0, 0], [1, 1], [0, 0]])


@pytest.mark.parametrize(
    ("offsets", "expected"),
    [([1, 2], [np.nan, 5]), ([0, 1, 9], [1, np.nan, np.nan]), ([0, 2, 1], [4, np.nan, np.nan])],
)
def test_bad_offsets(offsets, expected):
    def bag(table, offsets):
        return embed_bag([0, 1, 2], table, mode="sum", offsets=offsets)

    with pytest.raises(IndexError, match=r"offsets\[\d\] is"):
        bag(W[:, 0], offsets)
    assert_same(jax.jit(bag)(W[:, 0], np.array(offsets)), expected)
    grad = grad_of_sum(lambda t: jax.jit(bag)(t, np.array(offsets)), W[:, 0])
    assert grad @ W[:, 0] == np.nansum(expected)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_ids_past_the_last_offset_are_unused(wrap):
    def bag(offsets):
        return embed_bag([0, 1, 2**40], W, offsets=offsets, include_last_offset=True)

    assert_same(wrap(bag)(np.array([0, 2])), [[2, 3]])
    assert wrap(bag)(np.array([0])).shape == (0, 2)


@pytest.mark.parametrize("offsets", [None, [0, 1]])
@pytest.mark.parametrize(("last", "bad"), [(-1, False), (3, True)])
def test_checkify_reports_only_bad_ids(offsets, last, bad, standard_promotion):
    def bag(ids):
        return embed_bag(ids, W, offsets=offsets, ignore_label=-1)

    error, _ = jax.jit(checkify.checkify(bag, checkify.index_checks))(jnp.array([0] * 20 + [last]))
    assert (error.get() is not None) == bad


def test_sums_in_float32():
    table, ids = jnp.ones((3, 2), jnp.bfloat16), np.zeros((1, 4096), int)
    assert_same(embed_bag(ids, table, mode="sum"), [[4096, 4096]])
    assert_same(grad_of_sum(lambda t: embed_bag(ids, t, mode="sum"), table)[0], [4096, 4096])


def test_integer_and_complex_tables():
    table = np.int32([2**24 + 1, 2])
    assert embed_bag([0, 1], table, mode="sum") == 2**24 + 3
    assert embed_bag([0, 1], W.astype(np.int8), dtype=jnp.float32).tolist() == [2, 3]
    args = jnp.asarray(W * (1 + 2j)), jnp.array([1.0, 2.0])
    check_grads(lambda t, w: embed_bag([0, 1], t, mode="sum", weights=w), args, order=1, eps=0.25)


@pytest.mark.parametrize("mode", ["mean", "max"])
@pytest.mark.parametrize("flat", [False, True])
def test_forward_never_stores_the_rows(mode, flat):
    def bag(ids, table, offsets):
        return embed_bag(ids, table, mode=mode, offsets=offsets, ignore_label=-1)

    ids = spec((256 * 100,) if flat else (256, 100), jnp.int32)
    offsets = spec((256,), jnp.int32) if flat else None
    assert temporary_bytes(bag, ids, spec((1000, 128)), offsets) < 256 * 100 * 128 * 4 / 10


@pytest.mark.parametrize(
    ("table", "options", "error", "message"),
    [
        (W, {"mode": "avg"}, ValueError, "mode must be"),
        (W, {"include_last_offset": True}, ValueError, "needs offsets"),
        (W, {"offsets": []}, ValueError, "must start with 0"),
        (W, {"offsets": [0.0]}, TypeError, "offsets must have an integer dtype"),
        (W.astype(np.int32), {}, TypeError, "dtype=jnp.float32"),
        (W.astype(np.int8), {"mode": "sum", "dtype": np.int8}, TypeError, "could wrap around"),
        (W.astype(np.uint32), {"mode": "sum", "weights": [1, -1]}, TypeError, "could wrap around"),
        (W * 1j, {"mode": "max"}, TypeError, "no order"),
    ],
)
def test_refusals(table, options, error, message):
    with pytest.raises(error, match=f"embed_bag: .*{message}"):
        embed_bag([0, 1], table, **options)


def test_narrow_integer_table():
    table = np.full((2, 1), 100, np.int8)
    assert_same(embed_bag([[0, 1, 0]], table, mode="sum"), [[300]])
    assert_same(embed_bag([0], table.astype(np.uint8), mode="sum", weights=[-3]), [-300])
    assert embed_bag([0], table, mode="max").dtype == np.int8


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("form", ["padded", "offsets", "last_offset"])
@pytest.mark.thorough
def test_export_with_symbolic_lengths_and_offsets(mode, form):
    def step(ids, offsets):
        options = {"offsets": offsets, "include_last_offset": form == "last_offset"}
        return grad_of_sum(lambda t: embed_bag(ids, t, mode=mode, **options) ** 2, W)

    bags, length = jax.export.symbolic_shape("bags, length")
    args, types = (np.int32([[0, 2, 2], [1, 0, 1]]), None), (spec((bags, length), int), None)
    if form != "padded":
        args = args[0].ravel(), np.int32([0, 1, 4])
        types = spec((length,), int), spec((bags,), int)
    assert_close(jax.export.export(jax.jit(step))(*types).call(*args), jax.jit(step)(*args))


@pytest.mark.parametrize("weight", [1e-23, 1e20])
def test_sqrtn_of_extreme_weights(weight):
    assert_close(embed_bag([[0]], W, weights=[[weight]], mode="sqrtn"), W[:1])
