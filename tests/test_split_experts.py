"""Experts that are split over a mesh give one device's results, at any skew."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from jaxroute import embed_id, masked_scan, route, sparse, switch_rows
from tests.helpers import assert_close, densified, normal, value_and_pullback
from tests.meshes import both_axis_types, collective_elements, cpu_mesh

pytestmark = pytest.mark.usefixtures("standard_promotion")

EXPERTS, WIDTH, BOTH = 8, 64, ("data", "model")
# The splits of the first matrices, of the second ones, and of the rows.
LAYOUTS = {
    "all_to_all": (P(BOTH), P(BOTH), P(BOTH)),
    "tensors_too": (P("data", None, "model"), P("data", "model"), P("data")),
    "replicas": (P("model"), P("model"), P("data", "model")),
    "copies_of_the_rows": (P(BOTH), P(), P("model")),
    "separate_axes": (P("model"), P("model"), P("data")),
    "replicated_rows": (P(BOTH), P(BOTH), P()),
    "tensors_alone": (P(None, "data", "model"), P(None, "model"), P()),
    "tensors_on_the_batch_axis": (P(None, "data"), P(None, None, "data"), P("data")),
}


def mlp(params, x):
    return jnp.tanh(x @ params[0] + params[2]) @ params[1]


def draw_params(rng):
    shapes = [(WIDTH, 2 * WIDTH), (2 * WIDTH, WIDTH), (2 * WIDTH,)]
    return [normal(rng, EXPERTS, *shape) / 16 for shape in shapes]


@pytest.mark.parametrize(
    ("axis_type", "layout"),
    [
        pytest.param(AxisType.Auto, LAYOUTS["all_to_all"], id="auto"),
        pytest.param(
            AxisType.Auto, LAYOUTS["tensors_too"], id="auto_tensors", marks=pytest.mark.thorough
        ),
        *(
            pytest.param(AxisType.Explicit, layout, id=name, marks=[pytest.mark.thorough] * (k > 1))
            for k, (name, layout) in enumerate(LAYOUTS.items())
        ),
    ],
)
def test_any_load(axis_type, layout):
    @jax.jit
    def step(ids, data, cotangent):
        def run(data):
            return route(ids, mlp, *data[:2], weights=data[2], ignore_label=-1)

        return value_and_pullback(run, data, cotangent)

    rng, shape, rows = np.random.default_rng(0), (16, 20, 2), layout[2]
    loads = [rng.integers(-1, EXPERTS, shape), np.full(shape, 5), np.full(shape, -1)]
    loads += [rng.choice([0, 1, 7, EXPERTS], shape, p=[0.6, 0.29, 0.1, 0.01])]
    for ids in loads:
        params, x, weights = draw_params(rng), normal(rng, 16, 20, WIDTH), normal(rng, *shape) / 4
        for each in params:
            each[~np.isin(range(EXPERTS), ids)] = np.nan
        x[(ids == -1).all(-1)] = np.nan
        args = ids, (params, x, weights), normal(rng, *x.shape)
        with jax.set_mesh(cpu_mesh(axis_type)):
            placed = jax.device_put(args, (rows, ([*layout[:2], P()], rows, rows), rows))
            result = step(*placed)
        assert_close(result, step(*args))
        if axis_type == AxisType.Explicit:
            assert result[1][0][0].sharding.is_equivalent_to(placed[1][0][0].sharding, 3)


def split_over_four(axis_type, *arrays):
    mesh = cpu_mesh(axis_type, (4, 1))
    return jax.set_mesh(mesh), jax.device_put(arrays, jax.NamedSharding(mesh, P("data")))


@both_axis_types
@pytest.mark.thorough
def test_keys_and_booleans_travel(axis_type):
    def noisy(w, row):
        key, flag = row
        return jax.random.fold_in(key, 1), ~flag, (jax.random.normal(key, (256,)) @ w)[:2]

    def run(ids, w, *rows):
        keys, *others = route(ids, noisy, w, rows)
        return jax.random.key_data(keys), *others

    w = normal(np.random.default_rng(0), 4, 256, 256) / 16
    args = np.full(402, 3), w, jax.random.split(jax.random.key(0), 402), np.arange(402) % 2 == 0
    args = args if axis_type == AxisType.Auto else [x[:400] for x in args]
    on_mesh, (w,) = split_over_four(axis_type, w)
    with on_mesh:
        rows = args if axis_type == AxisType.Auto else jax.device_put(args, P("data"))
        result = jax.jit(run)(rows[0], w, *rows[2:])
    assert_close(result, jax.jit(run)(*args))


@both_axis_types
@pytest.mark.thorough
def test_transforms_of_an_exchange_with_several_rounds(axis_type):
    def loss(params, ids, x):
        def expert(own, row):
            return mlp(own, row[0] + embed_id(row[1], params["embedding"]))

        return jnp.sin(route(ids, expert, params["experts"], (x, ids))).mean()

    def transforms(params, ids, x):
        twice = jax.vmap(loss, (None, None, 0))(params, ids, jnp.stack([x, -x]))
        curvature = jax.jvp(
            lambda p: jax.grad(jax.checkpoint(loss))(p, ids, x), (params,), (params,)
        )
        return twice, curvature, densified(sparse.grad(loss)(params, ids, x))

    rng = np.random.default_rng(0)
    experts, table = draw_params(rng), normal(rng, EXPERTS, WIDTH)
    ids, x = rng.integers(0, 2, 400), normal(rng, 400, WIDTH)
    on_mesh, (split, *rows) = split_over_four(axis_type, experts, ids, x)
    with on_mesh:
        result = jax.jit(transforms)({"experts": split, "embedding": jnp.asarray(table)}, *rows)
    assert_close(result, jax.jit(transforms)({"experts": experts, "embedding": table}, ids, x))


@both_axis_types
@pytest.mark.thorough
def test_under_a_vmap_that_takes_a_mesh_axis_itself(axis_type):
    def step(params, ids, x, **options):
        each = jax.vmap(
            lambda params, *rows: route(rows[0], mlp, params, rows[1]), (None, 0, 0), **options
        )
        return jax.grad(lambda params: jnp.sin(each(params, ids, x)).mean())(params)

    rng = np.random.default_rng(0)
    args = draw_params(rng), rng.integers(0, 2, (2, 200)), normal(rng, 2, 200, WIDTH)
    options = {"spmd_axis_name": "data"} if axis_type == AxisType.Auto else {}
    with jax.set_mesh(cpu_mesh(axis_type)):
        placed = jax.device_put(args, (P("model"), P(*BOTH), P(*BOTH)))
        result = jax.jit(lambda *args: step(*args, **options))(*placed)
    assert_close(result, jax.jit(step)(*args))


@pytest.mark.parametrize("name", ["all_to_all", "tensors_too"])
def test_no_weights_travel(name):
    first, second, rows = LAYOUTS[name]
    loss = jax.grad(lambda params, ids, x: route(ids, mlp, params, x).sum())
    shapes = [(WIDTH, 4096), (4096, WIDTH), (4096,)]
    params = [np.ones((EXPERTS, *shape), "f") for shape in shapes]
    args = params, np.zeros(256, int), np.ones((256, WIDTH), "f")
    with jax.set_mesh(cpu_mesh(AxisType.Explicit)):
        placed = jax.device_put(args, ([first, second, P()], rows, rows))
        compiled = jax.jit(loss).lower(*placed).compile()
    shapes = re.findall(r"\[([\d,]*)\][^=]* (?:all-\w+|collective-permute)\(", compiled.as_text())
    assert " while(" in compiled.as_text() and shapes
    # Only weights have both a row's width and the hidden one.
    assert not [s for s in shapes if re.search(f"{WIDTH},(4096|2048)$|(4096|2048),{WIDTH}$", s)]


def test_on_auto_axes_a_function_keeps_the_axes_that_it_names_itself():
    def step(w, ids, x, constrain=lambda y, _: y):
        def branch(row):
            return jnp.sin(constrain(row @ w, P("model"))).sum()

        def nested(row):
            return route(ids, jnp.dot, jnp.ones((2, 256, WIDTH)), jnp.tile(row, (128, 1))).mean()

        return switch_rows(ids, [branch, jnp.sum], x), switch_rows(ids[:4], [nested] * 2, x[:4] / 8)

    rng = np.random.default_rng(0)
    args = normal(rng, WIDTH, 2048) / 64, rng.integers(0, 2, 128), normal(rng, 128, WIDTH)
    with jax.set_mesh(cpu_mesh(AxisType.Auto)):
        placed = jax.device_put(args, (P(None, "model"), P("data"), P("data")))
        constrained = jax.jit(lambda *args: step(*args, jax.lax.with_sharding_constraint))
        assert max(collective_elements(constrained.lower(*placed).compile())) < args[0].size / 2
        result = constrained(*placed)
    assert_close(result, jax.jit(step)(*args))


@pytest.mark.parametrize(
    ("shape", "ids_layout", "rows_layout"),
    [((1, 4), P("data"), P("data")), ((2, 2), P("data"), P(None, "model")), ((2, 2), None, None)],
    ids=["axis_of_one", "unlike_splits", "vmap_along_the_experts_axis"],
)
@pytest.mark.thorough
def test_awkward_layouts(shape, ids_layout, rows_layout):
    @jax.jit
    @jax.value_and_grad
    def step(params, ids, x):
        op = lambda ids, x: route(ids, mlp, params, x)  # noqa: E731
        return jnp.sin((op if ids_layout else jax.vmap(op))(ids, x)).mean()

    rng = np.random.default_rng(0)
    args = draw_params(rng), rng.integers(0, EXPERTS, (4, 16)), normal(rng, 4, 16, WIDTH)
    layouts = P("data"), ids_layout or P("data"), rows_layout or P("data")
    with jax.set_mesh(cpu_mesh(AxisType.Explicit, shape)):
        result = step(*jax.device_put(args, layouts))
    assert_close(result, step(*args))


@pytest.mark.thorough
def test_checkify_on_auto_axes():
    def run(params, ids, x):
        def checked(row):
            checkify.check(row[0] < 99, "too large")
            return row

        branches = [lambda row: mlp([p[0] for p in params], row), jnp.sin]
        mask = (ids > 0).reshape(8, -1)
        _, held = masked_scan(
            lambda c, v: (c, v), x[:8], ids.reshape(8, -1), mask, masked_output="hold"
        )
        x = route(ids, mlp, params, x) + switch_rows(ids % 2, branches, x)
        return switch_rows(ids % 2, [checked, jnp.cos], x), held

    rng = np.random.default_rng(0)
    args = draw_params(rng), rng.integers(0, EXPERTS, 1024), normal(rng, 1024, WIDTH)
    on_mesh, placed = split_over_four(AxisType.Auto, *args)
    with on_mesh:
        error, result = jax.jit(checkify.checkify(run, checkify.all_checks))(*placed)
    assert error.get() is None
    assert_close(result, jax.jit(checkify.checkify(run))(*args)[1])
