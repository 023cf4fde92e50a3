import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad

from jaxroute import embed_bag, embed_id, sparse, switch_rows
from tests.helpers import W, assert_close, assert_same, densified, normal, spec

pytestmark = pytest.mark.usefixtures("standard_promotion")

ROWS = 7
LOOKUPS = {
    "embed_id": lambda t, i: embed_id(i, t, ignore_label=2),
    "bag": lambda t, i: embed_bag(i, t, weights=jnp.exp(t[i][:, 0] / 9), ignore_label=2),
    "max_bag": lambda t, i: embed_bag(i, t, mode="max", offsets=[0, 1]),
    "take": lambda t, i: jnp.take(t, i - 3, axis=0),
    "take_filled": lambda t, i: jnp.take(t, i + 3, axis=0, fill_value=0),
    "take_clipped": lambda t, i: jnp.take(t, i * 3 - 5, axis=0, mode="clip"),
    "one_id": lambda t, i: t[i[0]],
    "each_id": lambda t, i: jax.vmap(lambda j: t[j])(i),
    "static_rows": lambda t, i: t[1:3] + t[5],
    "scaled_table": lambda t, i: (t * 2.0 / 3.0)[i],
    "masked_table": lambda t, i: jnp.where(jnp.arange(ROWS)[:, None] > 1, t, 0)[i],
    "reshaped_table": lambda t, i: -t[:, None].reshape(ROWS, 3, 1)[i, :, 0],
    "ids_from_values": lambda t, i: embed_id(jnp.argmax(t[i], -1), t),
}
WRAPPERS = {
    "jit": jax.jit,
    "remat": jax.checkpoint,
    "twice": lambda f: lambda t, i: f(t, i) * f(t, i[::-1]),
    "vmap": lambda f: lambda t, i: jax.vmap(f, (None, 0))(t, jnp.stack([i, 6 - i])).sum(),
    "scan": lambda f: (
        lambda t, i: lax.scan(lambda c, j: (jnp.sin(c) + f(t, j), c), 0.0, jnp.stack([i, 6 - i]))[0]
    ),
    "carried": lambda f: (
        lambda t, i: lax.fori_loop(
            0, 2, lambda k, c: (c[0], c[1] + f(c[0], (i + k) % ROWS)), (t, 0.0)
        )[1]
    ),
    "cond": lambda f: lambda t, i: lax.cond(i[0] > 2, f, lambda t, i: t[i[:2]].sum(), t, i),
    "cond_unused": lambda f: lambda t, i: lax.cond(i[1] > 1, f, lambda t, i: 1.0, t, i),
}


def check_program(lookup, wrappers, seed):
    def scalar(table, ids):
        return jnp.sin(LOOKUPS[lookup](table, ids)).sum()

    for wrapper in wrappers:
        scalar = WRAPPERS[wrapper](scalar)

    def loss(params, ids):
        first, second = (scalar(params[name]["embedding"], ids) for name in "ab")
        return first * params["scale"] + second

    rng = np.random.default_rng(seed)
    params = {name: {"embedding": normal(rng, ROWS, 3)} for name in "ab"} | {"scale": 0.5}
    (value, grads), expected = jax.jit(
        lambda *args: (sparse.value_and_grad(loss)(*args), jax.value_and_grad(loss)(*args))
    )(params, rng.integers(0, ROWS, 4))
    assert isinstance(grads["b"]["embedding"], sparse.RowGrad)
    assert_close((value, densified(grads)), expected)


@pytest.mark.parametrize("lookup", LOOKUPS)
def test_each_lookup(lookup):
    check_program(lookup, [], 0)


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_each_wrapper(wrapper):
    check_program("embed_id", [wrapper], 1)


@pytest.mark.parametrize("lookup", ["embed_id", "take"])
def test_cond_whose_predicate_is_vmapped(lookup):
    check_program(lookup, ["cond", "vmap"], 1)


@settings(max_examples=15)
@given(
    st.sampled_from(list(LOOKUPS)),
    st.lists(st.sampled_from(list(WRAPPERS)), min_size=2, max_size=3, unique=True),
    st.integers(0, 2**32),
)
@pytest.mark.thorough
def test_random_programs(lookup, wrappers, seed):
    check_program(lookup, wrappers, seed)


def lookup_grad(ids, table=W, **options):
    return sparse.grad(lambda p: embed_id(ids, p["embedding"], **options).sum())(
        {"embedding": table}
    )


def test_aux_static_arguments_and_several_tables():
    def loss(params, ids, *, label):
        return params["user"][ids].sum() + params["bias"][ids].sum(), {
            "label": label,
            "n": ids.sum(),
        }

    params = {"user": jnp.asarray(W), "bias": jnp.ones(3), "unused": jnp.asarray(W)}
    for tables in (["user", "bias", "unused"], lambda path, leaf: len(leaf) == 3):
        grads, aux = sparse.grad(loss, tables=tables, has_aux=True)(
            params, np.array([2, 2]), label="x"
        )
        assert aux == {"label": "x", "n": 4}
        assert_same(grads["bias"].todense(), [0, 0, 2])
        assert_same(grads["unused"].ids, [-1, -1])


def test_bad_and_empty_ids():
    with pytest.raises(IndexError):
        lookup_grad([3])
    assert_same(jax.jit(lookup_grad)(np.array([3, -1]))["embedding"].ids, [-1, -1])
    assert_same(lookup_grad([])["embedding"].todense(), 0 * W)


def test_duplicates_add_up_in_float32():
    grad = lookup_grad(np.zeros(4096, int), jnp.asarray(W, jnp.bfloat16))["embedding"]
    assert grad.dtype == jnp.bfloat16
    assert_same(grad.todense()[0], [4096, 4096])


@pytest.mark.parametrize(
    ("table", "prepare", "scale", "expected"),
    [
        (W, lambda t: (t * 32).astype(jnp.float16), 4096, 131072),
        (W, lambda t: (t * 1.003).astype(jnp.bfloat16), 1, 1.003),
        (W, lambda t: (t / (W[:, :1] * 0 + 2.0**-5)).astype(jnp.float16), 4096, 131072),
        (W + 0j, lambda t: (t * (1 + 2j)).imag, 1, 2 - 1j),
        (W + 0j, lambda t: (t * (1 + 2j)).real, 1, 1 + 2j),
    ],
)
def test_factors_apply_in_the_table_s_precision(table, prepare, scale, expected):
    def loss(params):
        return scale * prepare(params["embedding"])[jnp.array([1])].astype(jnp.float32).sum()

    assert_close(sparse.grad(loss)({"embedding": table})["embedding"].todense()[1], [expected] * 2)


@pytest.mark.parametrize(
    "lookup",
    [
        lambda t, i: jnp.take(t, i[None], axis=0, mode="clip"),
        lambda t, i: lax.dynamic_slice_in_dim(t, i, 1),
    ],
)
@pytest.mark.parametrize("index", [np.uint32(2**31 + 5), np.uint8(200), np.int32(2**31 - 1)])
def test_a_clipped_id_trains_the_row_that_it_read(lookup, index):
    step = jax.jit(sparse.value_and_grad(lambda p, i: lookup(p["embedding"], i).sum()))
    value, grads = step({"embedding": W}, index)
    assert value == W[-1].sum()
    assert_same(grads["embedding"].todense(), [[0, 0], [0, 0], [1, 1]])


@pytest.mark.parametrize("rows", [2, 3, 300])
@pytest.mark.parametrize(
    "lookup",
    [
        lambda t, i: t[i, 0],
        lambda t, i: t[:, 0][i],
        lambda t, i: t.squeeze(1)[i],
        lambda t, i: t[i[0], 0],
    ],
)
def test_a_column_of_biases(rows, lookup):
    def loss(params):
        return jnp.sin(lookup(params["embedding"], jnp.array([1, 0, 1]))).sum()

    params = {"embedding": normal(np.random.default_rng(0), rows, 1)}
    assert_close(densified(jax.jit(sparse.grad(loss))(params)), jax.jit(jax.grad(loss))(params))


@pytest.mark.parametrize("lookup", [embed_id, lambda i, t: t[i]], ids=["embed_id", "indexing"])
def test_lookup_in_a_cond_in_a_branch(lookup, every_form):
    def loss(params, ids):
        def branch(i):
            return lax.cond(i > 0, lambda: jnp.sin(lookup(i, params["embedding"])), lambda: W[0])

        return switch_rows(ids % 2, [branch, lambda i: lookup(i, params["embedding"])], ids).sum()

    args = {"embedding": jnp.asarray(W)}, np.array([0, 2, 1, 2, 0])
    assert_close(densified(jax.jit(sparse.grad(loss))(*args)), jax.jit(jax.grad(loss))(*args))


def test_a_branch_for_another_platform_is_not_compiled():
    # A primitive with no lowering stands for a kernel that only another platform has.
    elsewhere = Primitive("elsewhere")
    elsewhere.def_abstract_eval(lambda x: x)
    ad.deflinear2(elsewhere, lambda cotangent, _: [elsewhere.bind(cotangent)])

    def loss(params):
        return lax.platform_dependent(
            params["embedding"], tpu=lambda t: elsewhere.bind(t[0]), default=lambda t: t[1]
        ).sum()

    grads = jax.jit(sparse.grad(loss))({"embedding": W})
    assert_same(grads["embedding"].todense(), [[0, 0], [1, 1], [0, 0]])


@pytest.mark.parametrize("check", [jax.checking_leaks, lambda: jax.debug_nans(True)])
@pytest.mark.parametrize("disable_jit", [False, True])
@pytest.mark.thorough
def test_a_step_is_quiet_under_jax_s_checks(check, disable_jit):
    def loss(params):
        return embed_bag([[0, -1]], params["embedding"], ignore_label=-1).sum(), ("x", params)

    tx, params = sparse.lazy(optax.adamw(0.5, weight_decay=1.0)), {"embedding": jnp.asarray(W)}
    with check(), jax.disable_jit(disable_jit):
        (_, aux), grads = sparse.value_and_grad(loss, has_aux=True)(params)
        new = optax.apply_updates(params, tx.update(grads, tx.init(params), params)[0])
    assert aux[0] == "x"
    assert aux[1]["embedding"] is params["embedding"]
    assert_close(new["embedding"], [W[0] / 2 - 0.5, W[1], W[2]])


def test_leaves_that_are_not_arrays():
    params = {"embedding": W, "activation": jax.nn.relu}
    for call in (sparse.grad(lambda p: 0.0), sparse.lazy(optax.adam(0.1)).init):
        with pytest.raises(TypeError, match=r"activation is a .*eqx.partition"):
            call(params)


def test_export_of_a_step_with_a_symbolic_batch():
    tx, params = sparse.lazy(optax.adam(0.1)), {"embedding": W}

    @jax.jit
    def step(params, ids):
        grads = sparse.grad(lambda p: jnp.sin(embed_bag(ids, p["embedding"])).sum())(params)
        return optax.apply_updates(params, tx.update(grads, tx.init(params), params)[0])

    exported = jax.export.export(step)(params, spec(jax.export.symbolic_shape("b, n"), jnp.int32))
    ids = np.int32([[0, 2], [2, 2]])
    assert_close(exported.call(params, ids), step(params, ids))


def test_a_dense_term_added_to_the_table_gets_its_gradient():
    grads = sparse.grad(lambda p: (p["embedding"] + p["shift"])[jnp.array([1, 1])].sum())(
        {"embedding": W, "shift": W}
    )
    assert_same(grads["shift"], grads["embedding"].todense())
    assert_same(grads["shift"], [[0, 0], [2, 2], [0, 0]])


@pytest.mark.parametrize(
    "dense_use",
    [
        lambda t: (t[jnp.array([0])] @ t.T).sum(),
        lambda t: (t**2).sum(),
        lambda t: t.sum(),
        lambda t: t[jnp.arange(3), jnp.array([0, 1, 1])].sum(),
        lambda t: t[:, jnp.array([0])].sum(),
        lambda t: jnp.tanh(t)[jnp.array([0])].sum() + t.max(),
        lambda t: lax.scan(lambda c, row: (c + row.sum(), None), 0.0, t)[0],
        lambda t: lax.fori_loop(0, 2, lambda _, c: (c[0] * 2, c[1] + c[0][1].sum()), (t, 0.0))[1],
    ],
    ids=["tied", "l2", "sum", "stacked", "columns", "max", "scanned", "changed_in_a_loop"],
)
def test_dense_use_is_refused(dense_use):
    def loss(params):
        return params["in"]["embedding"][1].sum() + dense_use(params["out"]["embedding"])

    params = {name: {"embedding": jnp.asarray(W)} for name in ("in", "out")}
    with pytest.raises(ValueError, match=r"out/embedding is used other than.*tables=") as refusal:
        sparse.grad(loss)(params)
    advice = ["in/embedding"]
    assert f"tables={advice}" in str(refusal.value)
    assert_close(densified(sparse.grad(loss, tables=advice)(params)), jax.grad(loss)(params))


@pytest.mark.parametrize("tables", ["users", ("embedding", "typo"), lambda path, leaf: False])
def test_tables_that_match_nothing(tables):
    with pytest.raises(ValueError, match=r"matches no parameter.*\['embedding'\]"):
        sparse.grad(lambda p: 0.0, tables=tables)({"users": {"embedding": W}})


def test_arithmetic():
    a, b = lookup_grad([0, 2, 0]), lookup_grad([2, 1])
    dense_a, dense_b = densified(a)["embedding"], densified(b)["embedding"]
    total = jax.jit(sparse.add)(a | {"w": W}, b | {"w": W})
    assert_same(densified(total), {"embedding": dense_a + dense_b, "w": 2 * W})
    assert_close(sparse.global_norm(total), optax.tree.norm(densified(total)))
    a, b = a["embedding"], b["embedding"]
    assert_same((jnp.float32(2) * a - b / 2).todense(), 2 * dense_a - dense_b / 2)
    assert_same(W - np.float32(3) * sum([a, b]), W - 3 * (dense_a + dense_b))
    assert_same(jax.tree.map(jnp.zeros_like, a).ids, [-1] * 3)
    with pytest.raises(TypeError, match="only a scalar"):
        a * W
    with pytest.raises(ValueError, match="can't add"):
        a + 1.0


@pytest.mark.parametrize(
    "generic",
    [
        optax.tree.norm,
        lambda g: jax.tree.map(lambda x: x * 2, g),
        lambda g: jax.tree.map(jnp.add, g, g),
        lambda g: jax.tree.map(lambda x: x.astype(jnp.bfloat16), g),
        lambda g: jax.tree.map(lambda x: jnp.concatenate([x, x]), g)["embedding"].todense(),
        lambda g: jax.vmap(lambda _: lax.pmean(g, "i"), axis_name="i")(jnp.zeros(2)),
        lambda g: optax.chain(optax.clip_by_global_norm(1), sparse.lazy(optax.identity())).update(
            g, ((), ())
        ),
        lambda g: optax.sgd(0.1).update(g, optax.sgd(0.1).init(W)),
    ],
    ids=["norm", "scale", "add", "cast", "concatenate", "pmean", "clip_outside", "no_lazy"],
)
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_generic_tree_code_raises(generic, wrap):
    grads = lookup_grad([2, 1])
    with pytest.raises(
        (TypeError, ValueError, NotImplementedError), match=r"RowGrad|abstract method"
    ):
        wrap(generic)(grads)


def test_differentiating_a_row_gradient_is_refused():
    def total(weight):
        grads = sparse.grad(lambda p: weight * p["embedding"][1].sum())({"embedding": W})
        return grads["embedding"].todense().sum()

    with pytest.raises(TypeError, match="a RowGrad can't be differentiated"):
        jax.grad(total)(0.0)
