"""Tables whose rows are split over a mesh give one device's results, at any skew."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from jaxroute import embed_bag, embed_id, sparse
from tests.helpers import assert_close, assert_same, densified, normal
from tests.meshes import cpu_mesh

pytestmark = pytest.mark.usefixtures("standard_promotion")

ROWS, WIDTH, BOTH = 4096, 4, ("data", "model")
# The splits of the table, and of the ids.
LAYOUTS = {
    "all_to_all": (P(BOTH), P(BOTH)),
    "other_order": (P(BOTH), P("model", "data")),
    "copies_of_the_ids": (P(BOTH), P("model")),
    "replicas_of_the_table": (P("model"), P(BOTH)),
    "rows_and_columns": (P("data", "model"), P(BOTH)),
    "separate_axes": (P("model"), P("data")),
    "replicated_ids": (P(BOTH), P()),
}
every_layout = pytest.mark.parametrize(
    "layout",
    [
        pytest.param(layout, id=name, marks=[pytest.mark.thorough] * (k > 0))
        for k, (name, layout) in enumerate(LAYOUTS.items())
    ],
)


def skews(rng, *shape):
    """Even ids; then all in one shard, where devices' ids overlap and where they don't."""
    yield rng.integers(-1, ROWS, shape)
    yield rng.integers(ROWS - 700, ROWS, shape)
    yield np.arange(np.prod(shape)).reshape(shape) % (ROWS // 4)
    yield np.full(shape, 2000)
    yield np.full(shape, -1)


def lookups(ids, table, weights):
    return embed_id(ids, table, ignore_label=-1)


def bags(mode, length):
    def run(ids, table, weights):
        ids, weights = (x.reshape(*x.shape[:2], -1, length) for x in (ids, weights))
        weights = None if mode == "max" else weights
        return embed_bag(ids, table, mode=mode, weights=weights, ignore_label=-1)

    return run


def by_offsets(ids, table, weights):
    ids = jax.sharding.reshard(ids, P()) if jax.typeof(ids).sharding.mesh.size > 1 else ids
    return embed_bag(ids.ravel(), table, offsets=np.arange(0, ids.size, 7), ignore_label=-1)


OPS = {
    "embed_id": lookups,
    "short_bags": bags("mean", 2),
    "pooled_bags": bags("sum", 32),
    "max": bags("max", 4),
    "offsets": by_offsets,
}


@every_layout
@pytest.mark.parametrize("name", OPS)
def test_values_and_dense_gradients(name, layout):
    @jax.jit
    def step(ids, data):
        out, pullback = jax.vjp(lambda data: OPS[name](ids, *data), data)
        return out, pullback(jnp.cos(out))

    rng, mesh = np.random.default_rng(0), cpu_mesh(AxisType.Explicit)
    table, weights = normal(rng, ROWS, WIDTH), rng.uniform(1, 2, (8, 4, 32)).astype("f")
    bad = rng.integers(0, ROWS, weights.shape)
    bad[3, 1, 5] = ROWS
    for ids in [*skews(rng, *weights.shape), bad]:
        expected = step(ids, (table, weights))
        with jax.set_mesh(mesh):
            placed = jax.device_put((ids, (table, weights)), (layout[1], layout))
            result = step(*placed)
        scale = max(1, np.nanmax(abs(expected[1][0][0])))
        assert_close(result[0], expected[0])
        assert_close(*jax.tree.map(lambda x, s=scale: np.asarray(x) / s, (result[1], expected[1])))
        assert result[1][0][0].sharding.is_equivalent_to(placed[1][0].sharding, 2)


OPTIMIZERS = {
    "adamw": sparse.lazy(optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.1))),
    "adagrad": sparse.rowwise_adagrad(0.1),
}


@every_layout
@pytest.mark.parametrize(
    ("names", "optimizer", "passes_params"),
    [
        (["embed_id"], "adamw", True),
        (["pooled_bags"], "adagrad", True),
        (["embed_id", "short_bags", "pooled_bags"], "adagrad", False),
    ],
)
def test_sparse_steps(names, optimizer, passes_params, layout):
    tx, rng = OPTIMIZERS[optimizer], np.random.default_rng(0)

    def loss(params, ids, weights):
        return sum(jnp.sin(OPS[name](ids, params["embedding"], weights)).mean() for name in names)

    @jax.jit
    def step(params, state, *batch):
        value, grads = sparse.value_and_grad(loss)(params, *batch)
        updates, state = tx.update(grads, state, params if passes_params else None)
        seen = value, sparse.global_norm(grads), (grads["embedding"].ids >= 0).sum()
        return optax.apply_updates(params, updates), state, seen

    params, weights = {"embedding": normal(rng, ROWS, WIDTH)}, rng.uniform(1, 2, (8, 4, 32))
    mesh, expected = cpu_mesh(AxisType.Explicit), (params, tx.init(params))
    with jax.set_mesh(mesh):
        params = jax.device_put(params, layout[0])
        result = params, tx.init(params)
    for ids in [*skews(rng, *weights.shape), np.full(weights.shape, ROWS)]:
        expected = step(*expected[:2], ids, weights)
        with jax.set_mesh(mesh):
            result = step(*result[:2], *jax.device_put((ids, weights), layout[1]))
        assert_close(result, expected)
    assert result[0]["embedding"].sharding.is_equivalent_to(params["embedding"].sharding, 2)


def test_a_gradient_and_its_update_are_split_over_the_devices():
    def both(params, ids):
        grads = sparse.grad(lambda p: embed_id(ids, p["embedding"]).sum())(params)
        tx = sparse.lazy(optax.sgd(1.0))
        return grads, tx.update(grads, tx.init(params), params)[0]

    with jax.set_mesh(cpu_mesh(AxisType.Explicit)):
        args = jax.device_put(({"embedding": jnp.ones((64, 2))}, np.arange(32) % 20), P(BOTH))
        grad, update = (each["embedding"] for each in jax.jit(both)(*args))
        for each in (grad, update, grad + update):
            assert each.ids.sharding.spec[0] == each.rows.sharding.spec[0] == BOTH
            ids = np.asarray(each.ids)
            assert sorted(ids[:20]) == list(range(20)) and (ids[20:] == -1).all()
            assert_same(np.asarray(each.rows)[:20], np.asarray(each.todense())[ids[:20]])
        assert_same((grad + update).todense(), np.zeros((64, 2)))
        assert_same(update.todense()[:, 0], -np.bincount(np.arange(32) % 20, minlength=64))


@pytest.mark.parametrize(
    "dtype", [jnp.float32, pytest.param(jnp.bfloat16, marks=pytest.mark.thorough)]
)
def test_a_mix_of_layouts_in_one_model_with_micro_batches(dtype):
    layouts = {"rows": P(BOTH), "half": P("model"), "columns": P(None, BOTH), "whole": P()}
    tx, rng = OPTIMIZERS["adamw"], np.random.default_rng(0)

    def loss(params, batches):
        def one(ids):
            rows = [embed_id(ids, each["embedding"], dtype=jnp.float32) for each in params.values()]
            return sum(jnp.sin(k + x).mean() for k, x in enumerate(rows))

        return jax.lax.map(one, batches).sum()

    @jax.jit
    def step(params, batches):
        updates, state = tx.update(sparse.grad(loss)(params, batches), tx.init(params), params)
        return optax.apply_updates(params, updates), state

    params = {name: {"embedding": normal(rng, 64, WIDTH, dtype=dtype)} for name in layouts}
    batches = rng.integers(0, 64, (2, 24))
    with jax.set_mesh(cpu_mesh(AxisType.Explicit)):
        placed = jax.device_put((params, batches), (layouts, P(None, "data")))
        result = step(*placed)
    assert_close(result, step(params, batches))
    for new, old in zip(*map(jax.tree.leaves, (result[0], placed[0])), strict=True):
        assert new.sharding.is_equivalent_to(old.sharding, 2)


@pytest.mark.parametrize("rows", [None, "model"])
@pytest.mark.parametrize("lookup", [embed_id, embed_bag])
def test_a_table_that_is_marked_as_reduced(lookup, rows):
    def loss(params, ids):
        return jnp.sin(lookup(ids, params["embedding"])).sum()

    def marking(params, ids):
        return loss(jax.sharding.reshard(params, P(rows, reduced={"data"})), ids)

    params, ids = (
        {"embedding": normal(np.random.default_rng(0), 8, 2)},
        np.arange(12).reshape(4, 3) % 7,
    )
    expected = jax.grad(loss)(params, ids)
    with jax.set_mesh(cpu_mesh(AxisType.Explicit)):
        args = jax.device_put((params, ids), (P(rows), P("data")))
        assert_close(jax.jit(jax.grad(marking))(*args), expected)
        assert_close(densified(jax.jit(sparse.grad(marking))(*args)), expected)


@pytest.mark.thorough
def test_transforms_of_a_split_lookup():
    def transforms(table, ids):
        def loss(table, ids=ids):
            return jnp.sin(embed_id(ids, table)).sum() + jnp.cos(embed_bag(ids, table)).sum()

        each = jax.vmap(jax.grad(loss), (None, 0))(table, jnp.stack([ids, 15 - ids]))
        return each, jax.jvp(jax.grad(jax.checkpoint(loss)), (table,), (table,))

    rng = np.random.default_rng(0)
    args = normal(rng, 16, 2), rng.integers(0, 16, (8, 3))
    with jax.set_mesh(cpu_mesh(AxisType.Explicit)):
        placed = jax.device_put(args, P(BOTH))
        exported = jax.export.export(jax.jit(transforms), platforms=["cpu", "cuda", "tpu"])(*placed)
        results = jax.jit(transforms)(*placed), exported.call(*placed)
    assert_close(results, (jax.jit(transforms)(*args),) * 2)


@pytest.mark.parametrize("other", [AxisType.Auto, AxisType.Explicit])
def test_vmap_along_the_table_s_own_axis_and_mixed_axis_types(other):
    def step(params, ids):
        def loss(params):
            each = jax.vmap(lambda ids: embed_id(ids, params["embedding"]))(ids)
            return jnp.sin(each + embed_id(ids, params["embedding"])).sum()

        return densified(sparse.grad(loss)(params)), jax.grad(loss)(params)

    args = {"embedding": normal(np.random.default_rng(0), 8, 2)}, np.arange(12).reshape(4, 3) % 7
    mesh = jax.make_mesh((2, 2), BOTH, (AxisType.Explicit, other), devices=jax.devices("cpu"))
    with jax.set_mesh(mesh):
        result = jax.jit(step)(*jax.device_put(args, P("data")))
    assert_close(result, jax.jit(step)(*args))
