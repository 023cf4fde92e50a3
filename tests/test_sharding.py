"""Every op on a mesh gives the single-device values and gradients."""

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxroute
from tests.cases import CASES, every_case, inputs, loop_gradient, loss_of
from tests.helpers import assert_close, grad_of_sum
from tests.meshes import cpu_mesh


def batch_specs(tree):
    return jax.tree.map(lambda x: P("data") if x.ndim else P(), tree)


def place(tree, specs, mesh):
    return jax.tree.map(lambda x, s: jax.device_put(x, NamedSharding(mesh, s)), tree, specs)


@every_case
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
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
    if case is not CASES["embed_bag_offsets"]:
        assert all(leaf.sharding.spec[0] == "data" for leaf in jax.tree.leaves(out))


@every_case
@pytest.mark.parametrize("split", ["ids", "rows"])
def test_only_one_argument_sharded_and_no_mesh_set(case, split):
    ids, (rows, params) = inputs(case)
    mesh = cpu_mesh(AxisType.Explicit)
    args = {"ids": ids, "rows": rows}
    args[split] = place(args[split], batch_specs(args[split]), mesh)
    gradient = jax.jit(jax.grad(loss_of(case), 1))(args["ids"], (args["rows"], params))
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
