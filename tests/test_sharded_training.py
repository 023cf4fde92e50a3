import socket
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import export
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from jaxroute import embed_bag, embed_id, sparse
from tests.helpers import assert_close, assert_same, densified, normal, spec
from tests.meshes import both_axis_types, collective_elements, cpu_mesh

pytestmark = pytest.mark.usefixtures("standard_promotion")

WIDTH = 8
ADAM = sparse.lazy(optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.1)))
IDS = np.random.default_rng(0).integers(-1, 16, (8, 3)).astype(np.int32)
LAYOUTS = {
    "replicated": P(),
    "rows": P("model"),
    "rows_on_every_axis": P(("data", "model")),
    "columns": P(None, "model"),
    "rows_and_columns": P("data", "model"),
}


def lookup_loss(params, ids):
    return jnp.sin(embed_id(ids, params["embedding"], ignore_label=-1) * params["w"]).sum()


def bag_loss(params, ids):
    return jnp.sin(embed_bag(ids, params["embedding"], ignore_label=-1) * params["w"]).sum()


def start(rows=16):
    rng = np.random.default_rng(1)
    return {"embedding": normal(rng, rows, WIDTH), "w": normal(rng, WIDTH)}


def stepper(tx, loss):
    def step(params, state, ids):
        value, grads = sparse.value_and_grad(loss)(params, ids)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    return step


def on_one_device(tx, loss):
    return jax.jit(stepper(tx, loss))(start(), tx.init(start()), IDS)


def placed(tx, layout, rows=16):
    params = jax.device_put(start(rows), {"embedding": layout, "w": P()})
    return params, tx.init(params), jax.device_put(IDS, P("data"))


@both_axis_types
@pytest.mark.parametrize(
    ("tx", "loss", "layout"),
    [
        *(
            pytest.param(ADAM, lookup_loss, layout, id=f"adam-{name}")
            for name, layout in LAYOUTS.items()
        ),
        pytest.param(sparse.rowwise_adagrad(0.1), bag_loss, LAYOUTS["rows"], id="bags-rows"),
        pytest.param(sparse.rowwise_adagrad(0.1), bag_loss, LAYOUTS["columns"], id="bags-columns"),
    ],
)
@pytest.mark.thorough
def test_sparse_step_stays_sharded_and_moves_no_table(tx, loss, layout, axis_type):
    step = jax.jit(stepper(tx, loss), donate_argnums=(0, 1))
    with jax.set_mesh(cpu_mesh(axis_type)):
        args = placed(tx, layout)
        before = [leaf.sharding for leaf in jax.tree.leaves(args[:2])]
        result = step(*args)
        small, large = (step.lower(*placed(tx, layout, rows)).compile() for rows in (4096, 65536))
    assert_close(result, on_one_device(tx, loss))
    for leaf, sharding in zip(jax.tree.leaves(result[:2]), before, strict=True):
        if leaf.shape[:1] == (16,):
            assert leaf.sharding.is_equivalent_to(sharding, leaf.ndim)
    assert max(collective_elements(large)) <= IDS.size * WIDTH
    assert small.memory_analysis().temp_size_in_bytes == large.memory_analysis().temp_size_in_bytes


@both_axis_types
@pytest.mark.parametrize("shape", [(), (1,)])
def test_a_single_id_moves_no_table(shape, axis_type):
    with jax.set_mesh(cpu_mesh(axis_type)):
        args = *placed(ADAM, P("model"), 4096)[:2], np.full(shape, 4000, np.int32)
        compiled = jax.jit(stepper(ADAM, lookup_loss)).lower(*args).compile()
        assert_close(compiled(*args)[2], lookup_loss(start(4096), args[2]))
    assert max(collective_elements(compiled)) <= 2 * WIDTH


def summed_over_devices(params, ids):
    return jax.lax.psum(lookup_loss(params, ids), "data")


def test_data_parallel_step_inside_shard_map():
    step = jax.shard_map(
        stepper(ADAM, summed_over_devices),
        mesh=cpu_mesh(AxisType.Auto),
        in_specs=(P(), P(), P("data")),
        out_specs=P(),
    )
    assert_close(jax.jit(step)(start(), ADAM.init(start()), IDS), on_one_device(ADAM, lookup_loss))


@both_axis_types
def test_shard_map_inside_the_loss(axis_type):
    def own_rows(params, ids):
        local = ids - jax.lax.axis_index("model") * len(params["embedding"])
        local = jnp.where((ids >= 0) & (local >= 0) & (local < len(params["embedding"])), local, -1)
        rows = jax.lax.psum(embed_id(local, params["embedding"], ignore_label=-1), "model")
        return jax.lax.psum(jnp.sin(rows * params["w"]).sum(), "data")

    expected = on_one_device(ADAM, lookup_loss)
    with jax.set_mesh(cpu_mesh(axis_type)):
        for fn, layout in [(summed_over_devices, P()), (own_rows, P("model"))]:
            loss = jax.shard_map(
                fn, in_specs=({"embedding": layout, "w": P()}, P("data")), out_specs=P()
            )
            assert_close(jax.jit(stepper(ADAM, loss))(*placed(ADAM, layout)), expected)


def test_dense_gradient_of_few_ids_moves_no_shard_of_the_table():
    with jax.set_mesh(cpu_mesh(AxisType.Explicit)):
        params, _, ids = placed(ADAM, P("model"), 4096)
        compiled = jax.jit(jax.grad(lookup_loss)).lower(params, ids).compile()
    assert max(collective_elements(compiled)) <= IDS.size * WIDTH


@pytest.mark.parametrize("spread", ["pmap", "shard_map", "shard_map_unchecked"])
@pytest.mark.parametrize("bad_id", [False, True])
@pytest.mark.thorough
def test_replicas_stay_equal_with_pmean(spread, bad_id):
    def step(params, state, ids):
        if spread == "shard_map":
            # Otherwise JAX has summed the gradient of a replicated parameter already.
            value, grads = sparse.value_and_grad(bag_loss)(
                jax.lax.pcast(params, "data", to="varying"), ids
            )
        else:
            value, grads = sparse.value_and_grad(bag_loss)(params, ids)
        updates, state = ADAM.update(sparse.pmean(grads, "data"), state, params)
        return optax.apply_updates(params, updates), state, jax.lax.pmean(value, "data")

    ids = IDS.copy()
    ids[-1, -1] = 99 if bad_id else ids[-1, -1]
    args = start(), ADAM.init(start())
    expected = jax.jit(stepper(ADAM, lambda *args: bag_loss(*args) / 2))(*args, ids)
    if spread == "pmap":
        each = jax.pmap(step, "data", in_axes=(None, None, 0), devices=jax.devices("cpu")[:2])
        replicas = jax.device_get(each(*args, ids.reshape(2, 4, 3)))
    else:
        each = jax.shard_map(
            lambda *args: jax.tree.map(lambda x: x[None], step(*args)),
            mesh=cpu_mesh(AxisType.Auto),
            in_specs=(P(), P(), P("data")),
            out_specs=P("data"),
            check_vma=spread == "shard_map",
        )
        replicas = jax.device_get(jax.jit(each)(*args, ids))
    first, second = (jax.tree.map(lambda x, k=k: x[k], replicas) for k in range(2))
    assert_same(first, second)
    assert_close(first, expected)
    assert np.isnan(first[2]) == bad_id


def test_psum_of_a_gradient_that_is_already_the_same_everywhere():
    def both(params, ids):
        grads = sparse.psum(sparse.grad(lookup_loss)(params, ids), "data")
        return densified(grads), jax.lax.psum(jax.grad(lookup_loss)(params, ids), "data")

    specs = {"in_specs": (P(), P("data")), "out_specs": P(), "mesh": cpu_mesh(AxisType.Auto)}
    assert_close(*jax.jit(jax.shard_map(both, **specs))(start(), IDS))


def test_one_device_s_nan_stops_all_that_share_the_gradient():
    def step(params, state, ids):
        return stepper(ADAM, lookup_loss)(params, state, ids)[:2]

    specs = {"in_specs": (P(), P(), P("data")), "out_specs": P()}
    step = jax.jit(jax.shard_map(step, mesh=cpu_mesh(AxisType.Auto), **specs))
    args = start(), ADAM.init(start())
    assert_same(step(*args, np.int32([0, 1, 2, 99])), args)


@both_axis_types
def test_16_bit_and_grown_tables_keep_their_state_split(axis_type):
    with jax.set_mesh(cpu_mesh(axis_type)):
        params, _, ids = placed(ADAM, P("model"))
        params = jax.tree.map(lambda x: x.astype(jnp.bfloat16), params)
        state = ADAM.init(params)
        new, new_state, _ = jax.jit(stepper(ADAM, lookup_loss))(params, state, ids)
        grown = sparse.carry_over(ADAM, placed(ADAM, P("model"), 32)[0], new_state)
    for leaf in jax.tree.leaves((state, new, new_state, grown)):
        if leaf.shape[:1] in [(16,), (32,)]:
            assert leaf.sharding.spec[0] == "model"
    moments = [optax.tree.get(each, "mu")["embedding"] for each in (new_state, grown)]
    assert_same(moments[1], np.r_[moments[0], np.zeros((16, WIDTH))])


def test_one_export_of_the_sparse_step_serves_every_platform():
    args = start(), ADAM.init(start()), IDS
    exported = export.export(jax.jit(stepper(ADAM, bag_loss)), platforms=["cpu", "cuda", "tpu"])(
        *args
    )
    assert_close(exported.call(*args), on_one_device(ADAM, bag_loss))


@pytest.mark.thorough
def test_two_processes_match_one(tmp_path):
    pytest.importorskip("orbax.checkpoint")
    from tests import distributed_worker

    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, "-m", "tests.distributed_worker", address, str(tmp_path)]
    workers = [
        subprocess.Popen([*command, rank], cwd=Path(__file__).parent.parent) for rank in "01"
    ]
    try:
        assert [worker.wait(timeout=240) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    params, tx = distributed_worker.start(), distributed_worker.ADAM
    expected = distributed_worker.train((params, tx.init(params)), distributed_worker.BATCHES)
    with np.load(tmp_path / "params.npz") as resumed_on_four:
        assert_close(dict(resumed_on_four), expected[0])
    with jax.set_mesh(jax.make_mesh((2,), ("devices",), devices=jax.devices("cpu")[:2])):
        assert_close(distributed_worker.resume(tmp_path / "halfway"), expected)


@pytest.mark.parametrize(("tx", "moments"), [(optax.sgd(0.1), 0), (optax.adam(0.1), 2)])
def test_formulas_for_tables_on_auto_axes(tx, moments):
    devices, rows, count, width = 4, 2**20, 4096, 64
    tx, mesh = sparse.lazy(tx), cpu_mesh(AxisType.Auto, (devices, 1))

    def on_mesh(x):
        layout = P("data") if x.shape[:1] in [(rows,), (count,)] else P()
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=jax.NamedSharding(mesh, layout))

    params = {"embedding": spec((rows, width)), "w": spec((width,))}
    args = jax.tree.map(
        on_mesh, (params, jax.eval_shape(tx.init, params), spec((count,), jnp.int32))
    )
    with jax.set_mesh(mesh):
        compiled = jax.jit(stepper(tx, lookup_loss), donate_argnums=(0, 1)).lower(*args).compile()
    memory, moved = compiled.memory_analysis(), sum(collective_elements(compiled))
    resident = 4 * (1 + moments) * rows * width / devices
    assert memory.argument_size_in_bytes == pytest.approx(resident, rel=1e-3)
    assert memory.temp_size_in_bytes <= 4 * (5 + 2 * moments) * count * width
    assert 0 <= moved - (2 + moments) * count * width <= 4 * count
