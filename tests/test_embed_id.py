import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.experimental import checkify

from jaxroute import embed_id
from tests import loops
from tests.helpers import (
    INT_DTYPES,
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

traced_embed_id = jax.jit(embed_id, static_argnames=("ignore_label", "dtype"))


@recorded("embed_id")
def test_chainer(case, x64):
    ids, table = case["inputs"]["ids"], case["inputs"]["table"]
    label = case["args"]["ignore_label"]

    def lookup(table):
        return embed_id(ids, table, ignore_label=label)

    if case["name"] in ("rank0", "ids_unsigned", "table_rank1", "table_rank3", "table_int"):
        assert "error" in case
        assert_same(lookup(table), loops.embed_id(ids, table, label))
    elif "error" in case or "counts from the end" in case.get("note", ""):
        with pytest.raises(TypeError if case["name"] == "ids_float" else IndexError):
            lookup(table)
    elif "grad_error" in case:
        assert_same(lookup(table), case["output"])
        assert_same(grad_of_sum(lookup, table), np.zeros_like(table))
    else:
        out, grad = value_and_pullback(lookup, table, case["cotangent"])
        assert_same(out, case["output"])
        assert_close(grad, case["grads"]["table"], SUM_TOLERANCE[table.dtype.name])
        assert out.dtype == grad.dtype == table.dtype


@given(
    st.lists(st.integers(0, 4), max_size=3),
    st.lists(st.integers(1, 3), max_size=2),
    st.sampled_from(INT_DTYPES),
    st.sampled_from([None, 0, 4, 100]),
    st.integers(0, 2**32),
)
def test_matches_the_loop(ids_shape, row_shape, dtype, label, seed):
    rng = np.random.default_rng(seed)
    ids = np.asarray(rng.choice([0, 1, 2, 3, 4, label or 0], ids_shape), dtype)
    table, cotangent = normal(rng, 5, *row_shape), normal(rng, *ids_shape, *row_shape)
    out, grad = value_and_pullback(lambda t: embed_id(ids, t, ignore_label=label), table, cotangent)
    assert_same(out, loops.embed_id(ids, table, label))
    assert_close(grad, loops.embed_id_grad(ids, table, cotangent, label))


def test_ignored_minus_one_does_not_wrap():
    assert_same(embed_id([0, -1], W, ignore_label=-1), [[1, 2], [0, 0]])
    grad = grad_of_sum(lambda t: embed_id([0, -1], t, ignore_label=-1), W)
    assert_same(grad, [[1, 1], [0, 0], [0, 0]])


@pytest.mark.parametrize("convert", [list, np.array, jnp.array])
def test_bad_concrete_id_is_named(convert):
    with pytest.raises(IndexError, match=r"embed_id: ids\[1, 0\] is 3, outside the range \[0, 3\)"):
        embed_id(convert([[0, 1], [3, 2]]), W)


@pytest.mark.parametrize("bad", [3, -1, -3, 2**31 - 1, -(2**31)])
def test_bad_traced_id_is_nan_and_trains_nothing(bad):
    ids = np.array([1, bad], np.int32)
    assert_same(traced_embed_id(ids, W), [[3, 4], [np.nan, np.nan]])
    assert_same(grad_of_sum(lambda t: traced_embed_id(ids, t), W), [[0, 0], [1, 1], [0, 0]])


@pytest.mark.parametrize("dtype", [np.int8, np.uint32, np.bool_, np.complex64])
def test_bad_traced_id_reads_the_fill_of_take(dtype):
    table = W.astype(dtype)
    assert_same(traced_embed_id(jnp.array([7]), table), jnp.take(table, jnp.array([7]), axis=0))


def test_bad_id_is_nan_after_a_cast_from_integers():
    assert np.isnan(traced_embed_id(7, W.astype(np.int8), dtype=jnp.float32)).all()


@pytest.mark.parametrize("lookup", [embed_id, traced_embed_id])
def test_narrow_ids_in_a_long_table(lookup):
    table = np.arange(1, 301, dtype=np.float32)
    assert_same(lookup(np.uint8([200, 255]), table, ignore_label=-1), [201, 256])
    assert_same(lookup(np.int8([-1, 43]), table, ignore_label=-1), [0, 44])
    assert_same(lookup(np.int8([43]), table, ignore_label=299), [44])
    assert_same(lookup(np.uint32([2**32 - 1, 1]), table, ignore_label=2**32 - 1), [0, 2])


@pytest.mark.parametrize("ids", [np.int64([2**32 + 1]), [2**32 + 1], 2**70, [2**63, -1]])
def test_wide_ids_are_checked_before_narrowing(ids):
    with pytest.raises(IndexError):
        embed_id(ids, W)


def test_wide_traced_ids_and_labels(x64):
    assert_same(traced_embed_id(np.int64([2**32 + 1, -(2**32)]), W), np.full((2, 2), np.nan))
    assert_same(traced_embed_id(np.int64([2**32, 0]), W, ignore_label=2**32), [[0, 0], [1, 2]])


@pytest.mark.parametrize("label", [2**32, 2**70, -(2**63)])
def test_wide_label_of_host_ids(label):
    assert_same(embed_id([label, 0], W, ignore_label=label), [[0, 0], [1, 2]])


def test_python_input():
    assert_same(embed_id(1, W.tolist()), [3, 4])
    assert_same(embed_id(range(2), W), W[:2])
    assert_same(embed_id(np.ma.masked_equal([0, 1], 9), np.ma.array(W)), W[:2])
    assert embed_id([], W).shape == (0, 2)
    assert_same(jax.jit(lambda i: embed_id([i, 0], W))(2), [[5, 6], [1, 2]])


def test_table_with_no_rows():
    assert_same(embed_id([-1], W[:0], ignore_label=-1), [[0, 0]])
    assert grad_of_sum(lambda t: embed_id([-1], t, ignore_label=-1), W[:0]).shape == (0, 2)


@pytest.mark.parametrize(
    ("table_dtype", "dtype"),
    [(jnp.bfloat16, None), (jnp.float16, None), (jnp.float32, jnp.bfloat16)],
)
def test_duplicates_add_up_in_float32(table_dtype, dtype):
    table = jnp.asarray(W, table_dtype)
    grad = grad_of_sum(lambda t: embed_id(np.zeros(4096, int), t, dtype=dtype), table)
    assert grad.dtype == table_dtype
    assert_same(grad[0], [4096, 4096])


def test_hessian():
    hessian = jax.hessian(lambda t: (embed_id([0, 0, 2], t) ** 2).sum())(W)
    assert_same(hessian.reshape(6, 6), np.diag([4, 4, 0, 0, 2, 2]))


def test_nan_tangent_of_an_ignored_row_stays_out():
    tangent = np.float32([[np.nan] * 2, [1, 1], [np.inf] * 2])
    _, out = jax.jvp(lambda t: embed_id([0, 1], t, ignore_label=0), (W,), (tangent,))
    assert_same(out, [[0, 0], [1, 1]])


@pytest.mark.parametrize(("ids", "bad"), [([0, -1], False), ([0, 3], True), ([-2, 0], True)])
def test_checkify_reports_only_bad_ids(ids, bad, standard_promotion):
    checked = checkify.checkify(lambda i: embed_id(i, W, ignore_label=-1), checkify.index_checks)
    error, _ = jax.jit(checked)(jnp.array(ids))
    assert (error.get() is not None) == bad


@pytest.mark.parametrize("wrap", [lambda f: f, jax.vmap], ids=["plain", "vmap"])
def test_temporaries_are_of_the_order_of_the_batch(wrap):
    def loss(table, ids):
        return jnp.sin(wrap(lambda ids: embed_id(ids, table, ignore_label=-1))(ids)).sum()

    used = temporary_bytes(jax.grad(loss), spec((100_000, 32)), spec((16, 8), jnp.int32))
    assert used <= 4 * (16 * 8 * 32 * 4)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: embed_id([0.0], W), TypeError, "ids must have an integer dtype, got float"),
        (lambda: embed_id([True], W), TypeError, "ids must have an integer dtype, got bool"),
        (lambda: embed_id([[0], [1, 2]], W), ValueError, "differ in length"),
        (lambda: embed_id(np.ma.masked_equal([0, 1], 1), W), TypeError, "ids is a NumPy masked"),
        (lambda: embed_id([np.ma.masked_equal([1], 1)], W), TypeError, "ids is a NumPy masked"),
        (lambda: embed_id([0], 1.0), ValueError, "table is a scalar"),
        (lambda: embed_id([0], {"w": W}), TypeError, "table must be an array"),
        (lambda: embed_id([0], np.int64([2**40])), ValueError, "does not fit int32"),
        (lambda: embed_id([0], W, ignore_label=0.5), TypeError, "ignore_label must be an integer"),
        (lambda: jax.jit(embed_id)(0, W, ignore_label=1), TypeError, "static_argnames"),
        (lambda: embed_id([0], W, dtype=jnp.int32), TypeError, "would drop part"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=f"embed_id: .*{message}"):
        call()


def test_list_of_traced_and_concrete_ids():
    lookup = jax.jit(lambda i, j: embed_id([i, j], W, ignore_label=-1), static_argnums=1)
    assert_same(lookup(np.uint8(1), -1), [[3, 4], [0, 0]])
    with pytest.raises(ValueError, match="does not fit"):
        lookup(1, np.int64(2**32 + 1))
