"""Every op on a mesh gives the single-device values and gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxroute
from tests.cases import CASES, every_case, inputs, loop_gradient, loss_of
from tests.helpers import assert_close, grad_of_sum, normal
from tests.meshes import both_axis_types, collective_elements, cpu_mesh


def batch_specs(tree):
    return jax.tree.map(lambda x: P("data") if x.ndim else P(), tree)


def place(tree, specs, mesh):
    return jax.tree.map(lambda x, s: jax.device_put(x, NamedSharding(mesh, s)), tree, specs)


@every_case
@both_axis_types
def test_batch_sharded(case, axis_type):
    ids, (rows, params) = inputs(case)
    mesh = cpu_mesh(axis_type)
    with jax.set_mesh(mesh):
        placed_ids, placed_rows = place((ids, rows), batch_specs((ids, rows)), mesh)
        out, gradient = jax.jit(
            lambda ids, data: (case.op(ids, *data), jax.grad(loss_of(case), 1)(ids, data))
        )(placed_ids, (placed_rows, params))
    assert_close(out, case.loop(ids, rows, params))
    assert_close(gradient, loop_gradient(case, ids, (rows, params)))
    if case.op is not CASES["embed_bag_offsets"].op:
        assert all("data" in leaf.sharding.spec[0] for leaf in jax.tree.leaves(out))


@every_case
@pytest.mark.parametrize("split", ["ids", "rows"])
@pytest.mark.thorough
def test_only_one_argument_sharded_and_no_mesh_set(case, split):
    ids, (rows, params) = inputs(case)
    if case is CASES["masked_scan"]:
        pytest.skip("with no mesh set, JAX 0.12 can't differentiate any scan over shared weights")
    mesh = cpu_mesh(AxisType.Explicit)
    args = {"ids": ids, "rows": rows}
    args[split] = place(args[split], batch_specs(args[split]), mesh)
    placed = jax.device_put(params, NamedSharding(mesh, P())) if not case.core else params
    gradient = jax.jit(jax.grad(loss_of(case), 1))(args["ids"], (args["rows"], placed))
    assert_close(gradient, loop_gradient(case, ids, (rows, params)))


@every_case
def test_inside_shard_map(case):
    ids, (rows, params) = inputs(case)
    mesh = cpu_mesh(AxisType.Auto)
    data_specs = (batch_specs(rows), P())

    def on_devices(fn, out_specs):
        return jax.shard_map(
            fn, mesh=mesh, in_specs=(batch_specs(ids), data_specs), out_specs=out_specs
        )

    def loss(ids, data):
        return jax.lax.psum(loss_of(case)(ids, data), "data")

    out, inside, outside = jax.jit(
        lambda *args: (
            on_devices(lambda ids, data: case.op(ids, *data), P("data"))(*args),
            on_devices(jax.grad(loss, 1), data_specs)(*args),
            jax.grad(on_devices(loss, P()), 1)(*args),
        )
    )(ids, (rows, params))
    assert_close(out, case.loop(ids, rows, params))
    expected = loop_gradient(case, ids, (rows, params))
    assert_close(inside, expected)
    assert_close(outside, expected)


@pytest.mark.parametrize("stack_size", [2, 8], ids=["parts_divide", "parts_of_one_row"])
def test_stacking_along_the_sharded_axis(stack_size):
    x = np.arange(16, dtype=np.float32).reshape(8, 2)
    parts = tuple(np.split(x, stack_size))

    def round_trip(x, index):
        split = jaxroute.unstack(x, stack_size)
        one, other = (jaxroute.unstack(x, stack_size, index=i) for i in (1, index))
        return split, jaxroute.stack(split), one, other

    with jax.set_mesh(cpu_mesh(AxisType.Explicit)):
        placed = jax.device_put(x, P("data", "model"))
        assert_close(jax.jit(round_trip)(placed, 0), (parts, x, parts[1], parts[0]))
        gradient = jax.jit(lambda x, i: grad_of_sum(lambda x: round_trip(x, i), x))(placed, 0)
    assert_close(gradient, grad_of_sum(lambda x: round_trip(x, 0), x))


def with_parameters(specs):
    names = [name for name, case in CASES.items() if jax.tree.leaves(inputs(case)[1][1])]
    return [
        pytest.param(name, spec, id=f"{name}-{label}")
        for name in names
        for label, spec in specs.items()
    ]


@pytest.mark.parametrize(
    ("name", "spec"),
    with_parameters(
        {"rows": P("model"), "columns": P(None, "model"), "rows_on_the_batch_axis": P("data")}
    ),
)
@both_axis_types
@pytest.mark.thorough
def test_parameters_sharded_too(name, spec, axis_type):
    case = CASES[name]
    ids, (rows, params) = inputs(case)
    mesh = cpu_mesh(axis_type)
    with jax.set_mesh(mesh):
        placed_ids, placed_rows = place((ids, rows), batch_specs((ids, rows)), mesh)
        placed = jax.device_put(params, spec)
        step = jax.jit(jax.grad(loss_of(case), 1))
        gradient = step(placed_ids, (placed_rows, placed))
    assert_close(gradient, loop_gradient(case, ids, (rows, params)))
    if axis_type == AxisType.Explicit:
        assert gradient[1].sharding.is_equivalent_to(placed.sharding, params.ndim)


ROW_OPS = pytest.mark.parametrize("name", ["route", "switch_rows", "masked_scan"])


@ROW_OPS
@pytest.mark.parametrize("manual", [False, True], ids=["explicit", "shard_map"])
def test_rows_are_grouped_on_their_own_device(name, manual):
    case, mesh = CASES[name], cpu_mesh(AxisType.Explicit, (4, 1))
    ids, (rows, params) = inputs(case)
    ids, rows = jax.tree.map(lambda x: np.concatenate([x] * 32), (ids, rows))
    loss = loss_of(case)
    if manual:
        loss = jax.shard_map(
            lambda *args: jax.lax.psum(loss_of(case)(*args), "data"), out_specs=P()
        )
    with jax.set_mesh(mesh):
        ids, rows = place((ids, rows), batch_specs((ids, rows)), mesh)
        compiled = (
            jax.jit(jax.grad(loss, 1)).lower(ids, (rows, jax.device_put(params, P()))).compile()
        )
    # Parameter gradients travel, and so does the gather of two rows that fetches the filler.
    assert max(collective_elements(compiled)) <= max(
        params.size, *(2 * x.size // len(x) for x in jax.tree.leaves(rows))
    )


@pytest.mark.parametrize("every_form", ["inline", "tiled"], indirect=True)
def test_a_device_with_no_rows_to_run_poisons_no_gradient(every_form):
    def loss(scale, ids, x):
        def branch(row):
            return jnp.log(scale * row)

        results = (
            jaxroute.route(
                ids, lambda p, row: branch(p * row), jnp.array([np.nan, 1.0]), x, ignore_label=-1
            ),
            jaxroute.switch_rows(ids, [branch, branch], x, ignore_label=-1),
            jaxroute.masked_scan(
                lambda c, row: (c, branch(c * row)), x, x[:, None], ids[:, None] > 0
            )[1],
        )
        return sum(y.sum() for y in results)

    with jax.set_mesh(cpu_mesh(AxisType.Explicit)):
        args = jax.device_put((np.repeat([-1, 1], 4), np.repeat(np.float32([0, 3]), 4)), P("data"))
        assert_close(jax.jit(jax.grad(loss))(2.0, *args), 3 * 4 / 2)


@pytest.mark.parametrize("every_form", ["inline", "tiled"], indirect=True)
@pytest.mark.thorough
def test_any_row_function_with_the_batch_on_every_explicit_axis(every_form):
    def loss(w, ids, x):
        def branch(row):
            return jax.lax.fori_loop(0, 2, lambda _, c: jnp.sin(c + row @ w.T * w[0]), jnp.zeros(2))

        results = (
            jaxroute.route(ids, lambda p, row: branch(p * row), w, x),
            jaxroute.switch_rows(ids, [branch, jnp.cos], x),
            jaxroute.masked_scan(
                lambda c, row: (branch(c * row),) * 2,
                x.mean(1),
                x,
                ids > 0,
                reverse=True,
                masked_output="hold",
            ),
        )
        return sum(y.sum() for y in jax.tree.leaves(results))

    rng = np.random.default_rng(0)
    w, ids, x = normal(rng, 2, 2), rng.integers(0, 2, (4, 6)), normal(rng, 4, 6, 2)
    with jax.set_mesh(cpu_mesh(AxisType.Explicit)):
        placed = jax.device_put(w, P()), *jax.device_put((ids, x), P("data", "model"))
        gradient = jax.jit(jax.grad(loss))(*placed)
    assert_close(gradient, jax.jit(jax.grad(loss))(w, ids, x))


def test_a_device_s_own_unused_expert_gets_a_zero_gradient():
    def loss(w, ids, x):
        mine = jnp.where(ids == jax.lax.axis_index("data"), 0, -1)
        routed = jaxroute.route(mine, lambda p, row: jnp.sqrt(p * row), w, x, ignore_label=-1)
        switched = jaxroute.switch_rows(
            mine, [lambda row: jnp.sqrt(w[0] * row)], x, ignore_label=-1
        )
        return jax.lax.psum((routed + switched).sum(), "data")

    loss = jax.shard_map(
        loss, mesh=cpu_mesh(AxisType.Auto, (4, 1)), in_specs=(P("data"), P(), P()), out_specs=P()
    )
    args = np.float32([1, 1, 1, np.nan]), np.arange(8) % 3, np.ones(8, np.float32)
    assert_close(jax.jit(jax.grad(loss))(*args), [3, 3, 2, 0])
