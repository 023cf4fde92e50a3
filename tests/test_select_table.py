import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxroute import select_table
from tests.helpers import W, assert_same, grad_of_sum, normal, recorded, value_and_pullback


def only(table, index, value):
    grads = jax.tree.map(np.zeros_like, table)
    grads[index] = value
    return grads


@recorded("select_table")
def test_bigdl(case, x64):
    table, one_based = case["inputs"]["table"], case["args"]["index"]
    index = one_based - 1 if one_based > 0 else one_based
    if not -len(table) <= index < len(table):
        assert "error" in case
        with pytest.raises(IndexError):
            select_table(table, index)
    elif one_based > 0:
        out, grads = value_and_pullback(lambda t: select_table(t, index), table, case["cotangent"])
        assert_same(out, case["output"])
        assert_same(grads, case["grads"]["table"])
    else:
        # BigDL has no entry 0, and with a negative index it reads one entry and trains another.
        assert "upstream_bug" in case or "error" in case
        out, grads = value_and_pullback(lambda t: select_table(t, index), table, table[index])
        assert_same(out, table[index])
        assert_same(grads, only(table, index, table[index]))


@given(st.integers(1, 4), st.integers(-4, 3), st.booleans(), st.integers(0, 2**32))
def test_matches_python_indexing(size, index, traced, seed):
    rng = np.random.default_rng(seed)
    *table, cotangent = [{"a": normal(rng, 2), "b": (normal(rng),)} for _ in range(size + 1)]
    select = jax.jit(select_table) if traced else select_table
    if -size <= index < size:
        out, grads = value_and_pullback(lambda t: select(t, index), table, cotangent)
        assert_same(out, table[index])
        assert_same(grads, only(table, index, cotangent))
    elif traced:
        out, grads = value_and_pullback(lambda t: select(t, index), table, cotangent)
        assert all(np.isnan(leaf).all() for leaf in jax.tree.leaves(out))
        assert_same(grads, jax.tree.map(np.zeros_like, table))
    else:
        with pytest.raises(IndexError, match=rf"index is {index}, outside the range \[-{size}, "):
            select(table, index)


def test_dict_with_leaves_that_are_not_arrays():
    def loss(x):
        value, name, count = select_table({"a": (2 * x, "two", 3), 5: (x, None)}, "a")
        assert (name, count) == ("two", 3)
        return value

    assert jax.jit(jax.grad(loss))(1.0) == 2


def test_code_behind_other_entries_is_not_differentiated():
    assert jax.grad(lambda x: select_table([jnp.sqrt(x), 3 * x], 1))(0.0) == 3


def test_static_index_compiles_to_nothing():
    def instructions(select):
        step = jax.jit(lambda t: (select(t, 1), grad_of_sum(lambda t: jnp.sin(select(t, 1)), t)))
        return step.lower([W, W, W]).compile().as_text().count(" = ")

    assert instructions(select_table) == instructions(lambda table, index: table[index])


def test_traced_index_over_integers_and_keys():
    table = [(np.int8(k), jax.random.key(k)) for k in range(3)]
    number, key = jax.jit(select_table)(table, np.uint8(2))
    assert number == 2
    assert key == jax.random.key(2)


@pytest.mark.parametrize(
    ("select", "table", "index", "error", "message"),
    [
        (select_table, {"a": W}, "b", KeyError, r"keys are \['a'\]"),
        (select_table, {"a": W}, "b", IndexError, "index is 'b'"),
        (select_table, [W], 0.0, TypeError, "index must be an integer"),
        (select_table, W, 0, TypeError, "list, tuple or dict"),
        (jax.jit(select_table), {0: W}, 0, TypeError, "static key"),
        (jax.jit(select_table), [W, W[:1]], 0, ValueError, r"table\[1\] has shape"),
        (jax.jit(select_table), [W, (W,)], 0, ValueError, "structure"),
        (jax.jit(select_table), [W, W], np.array([0]), ValueError, "multiplex"),
    ],
)
def test_refusals(select, table, index, error, message):
    with pytest.raises(error, match=f"select_table: .*{message}"):
        select(table, index)


def test_static_index_returns_the_entry_itself():
    @jax.jit
    def check(x):
        entry = {"z": x, 1: x}
        assert select_table([entry], 0) is entry

    check(W)
