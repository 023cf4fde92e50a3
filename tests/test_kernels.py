"""Where the CPU kernels run, and what holds of them beyond their results."""

import ctypes
import mmap
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental import checkify
from jax.sharding import AxisType

from jaxroute import embed_bag, embed_id, route, sparse
from jaxroute._cpu import abi
from jaxroute._primitives.forms import named_form
from tests import kernel_worker
from tests.helpers import assert_close, assert_same, kernels_in, spec, temporary_bytes
from tests.meshes import cpu_mesh


@pytest.fixture(autouse=True)
def on_the_cpu(standard_promotion):
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def python(*arguments, **environment):
    return subprocess.run(
        [sys.executable, *arguments],
        capture_output=True,
        text=True,
        cwd=Path(__file__).parent.parent,
        env=os.environ | {name: str(value) for name, value in environment.items()},
    )


OFFSETS = {
    "CallFrame": {
        **{"struct_size": abi.STRUCT_SIZE, "extension_start": abi.EXTENSION_START},
        **{"api": abi.FRAME_API, "ctx": abi.FRAME_CONTEXT, "attrs.attrs": abi.FRAME_ATTRIBUTES},
        **{"args.size": abi.FRAME_OPERAND_COUNT, "args.args": abi.FRAME_OPERANDS},
        "rets.rets": abi.FRAME_RESULTS,
    },
    "Buffer": {"data": abi.BUFFER_DATA, "rank": abi.BUFFER_RANK, "dims": abi.BUFFER_DIMENSIONS},
    "Scalar": {"value": abi.SCALAR_VALUE},
    "Metadata_Extension": {
        "extension_base.type": abi.EXTENSION_TYPE,
        "metadata": abi.EXTENSION_METADATA,
    },
    "Metadata": {"api_version.major_version": abi.METADATA_VERSION, "traits": abi.METADATA_TRAITS},
    "Api": {
        "XLA_FFI_Error_Destroy": abi.API_DESTROY_ERROR,
        "XLA_FFI_ThreadPool_Schedule": abi.API_SCHEDULE,
        "XLA_FFI_ThreadPool_NumThreads": abi.API_THREAD_COUNT,
    },
    "Error_Destroy_Args": {"error": abi.DESTROY_ERROR, None: abi.DESTROY_SIZE},
    "ThreadPool_Schedule_Args": {
        **{"ctx": abi.SCHEDULE_CONTEXT, "task": abi.SCHEDULE_TASK},
        **{"data": abi.SCHEDULE_DATA, None: abi.SCHEDULE_SIZE},
    },
    "ThreadPool_NumThreads_Args": {
        **{"ctx": abi.THREAD_COUNT_CONTEXT, "num_threads": abi.THREAD_COUNT_RESULT},
        None: abi.THREAD_COUNT_SIZE,
    },
}


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_offsets_are_those_of_jaxlib_s_header():
    claims = [
        f"offsetof(XLA_FFI_{struct}, {field}) == {n}"
        if field
        else f"sizeof(XLA_FFI_{struct}) == {n}"
        for struct, fields in OFFSETS.items()
        for field, n in fields.items()
    ]
    claims.append(f"XLA_FFI_Extension_Metadata == {abi.METADATA_EXTENSION}")
    claims.append(f"XLA_FFI_API_MAJOR == 0 && XLA_FFI_API_MINOR >= {abi.API_VERSION >> 32}")
    source = '#include "xla/ffi/api/c_api.h"\n' + "".join(
        f'_Static_assert({c}, "{c}");\n' for c in claims
    )
    command = ["cc", "-fsyntax-only", "-I", jax.ffi.include_dir(), "-xc", "-"]
    result = subprocess.run(command, input=source, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_kernels_run_on_one_device_and_in_shard_map_but_not_on_split_arrays():
    step, table, ids = kernel_worker.training()
    expected = step(table, ids)
    everything = {"sum_each_run", "sort_each_table", "sum_each_row", "update_each_row"}
    assert set(kernels_in(step.lower(table, ids))) == everything

    mesh = cpu_mesh(AxisType.Auto)
    split = jax.device_put(ids, jax.NamedSharding(mesh, jax.P("data")))
    assert not kernels_in(step.lower(table, split))

    def own_copy(table, ids):
        return jax.tree.map(lambda x: x[None], step(table[0], ids))

    specs = {"in_specs": (jax.P("data"), jax.P()), "out_specs": jax.P("data"), "mesh": mesh}
    args = np.stack([2 * table, table]), ids
    each = jax.jit(jax.shard_map(own_copy, **specs))
    assert set(kernels_in(each.lower(*args))) == everything
    assert_same(jax.tree.map(lambda x: x[1], jax.device_get(each(*args))), expected)
    partly = jax.jit(jax.shard_map(own_copy, axis_names={"data"}, **specs))
    assert not kernels_in(partly.lower(*args))


def test_an_export_loads_without_jaxroute(tmp_path):
    step, table, ids = kernel_worker.training()
    new_table = jax.jit(lambda *args: step(*args)[0]["embedding"])
    (tmp_path / "step").write_bytes(jax.export.export(new_table)(table, ids).serialize())
    np.savez(tmp_path / "args", table, ids)
    result = python(
        "-c",
        "import sys; sys.modules['jaxroute'] = None; import jax, numpy, os\n"
        f"os.chdir({str(tmp_path)!r})\n"
        "step = jax.export.deserialize(bytearray(open('step', 'rb').read()))\n"
        "numpy.save('out', step.call(*numpy.load('args.npz').values()))",
        JAX_PLATFORMS="cpu",
    )
    assert result.returncode == 0, result.stderr
    assert_close(np.load(tmp_path / "out.npy"), np.asarray(new_table(table, ids)))


def test_any_number_of_threads_gives_the_same_bits_and_both_caches_work(tmp_path):
    expected = kernel_worker.digest()
    options = {
        "JAX_COMPILATION_CACHE_DIR": tmp_path,
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 0,
        "NUMBA_DEBUG_CACHE": 1,
    }
    for threads, is_cached in [(1, False), (7, True)]:
        result = python("-m", "tests.kernel_worker", "train", PJRT_NPROC=threads, **options)
        assert result.stdout.endswith(f"{expected} {is_cached}\n"), result.stderr
        assert "data loaded" in result.stdout
        assert "data saved" not in result.stdout


@pytest.mark.parametrize("setting", [{"NUMBA_DISABLE_JIT": 1}, {"NUMBA_CPU_NAME": "generic"}])
def test_where_numba_can_t_serve_xla_does(setting):
    result = python(
        "-c",
        "import numpy as np, jaxroute\n"
        "print(jaxroute.embed_id(np.zeros(2**12, int), np.float16([[3] * 8])).max())",
        **setting,
    )
    assert result.stdout == "3.0\n", result.stderr


def test_many_python_threads_at_once():
    step, table, ids = kernel_worker.training()
    batches = [np.roll(ids, k) for k in range(24)]
    expected = [jax.device_get(step(table, batch)) for batch in batches]

    def run(batch):
        return step(*jax.device_put((table, batch), jax.devices("cpu")[0]))

    with ThreadPoolExecutor(8) as pool:
        assert_same(list(pool.map(run, batches)), expected)


@pytest.mark.thorough
def test_fuzzing_with_bounds_checks():
    result = python("-m", "tests.kernel_worker", "fuzz", "overrun", NUMBA_BOUNDSCHECK=1)
    assert result.stdout == "survived\n", result.stderr
    assert result.returncode == -signal.SIGABRT


def test_a_table_of_over_2_to_the_31_values():
    rows, width = 2**25 + 2, 64
    # Pages that nothing writes take no memory, and JAX uses an aligned array without a copy.
    table = np.frombuffer(mmap.mmap(-1, 2 * rows * width, mmap.MAP_PRIVATE), jnp.bfloat16).reshape(
        rows, width
    )
    table[-1] = 3
    assert_same(embed_id(np.full(512, rows - 1), jax.device_put(table)), np.full((512, width), 3))


@pytest.mark.parametrize("op", [embed_id, embed_bag])
def test_checkify_finds_a_bad_id_in_a_kernel(op):
    checked = jax.jit(
        checkify.checkify(lambda ids: op(ids, np.ones((4, 4), "f")), checkify.index_checks)
    )
    with named_form("kernel"):
        assert kernels_in(checked.lower(jnp.array([0, 4])))
        assert "out-of-bounds" in checked(jnp.array([0, 4]))[0].get()


def step_of(tx, loss, log_updates=False):
    def step(params, state, ids):
        value, grads = sparse.value_and_grad(loss)(params, ids)
        updates, state = tx.update(grads, state, params)
        logged = sparse.global_norm(updates) if log_updates else None
        return optax.apply_updates(params, updates), state, value, logged

    return step


def bags_loss(params, ids):
    tables = jax.tree.leaves(params)
    return sum((embed_bag(ids + k, t, mode="sum") ** 2).sum() for k, t in enumerate(tables))


def arguments(tx, tables=1, rows=10**5, dtype=jnp.float32):
    params = [{"embedding": spec((rows + k, 40), dtype)} for k in range(tables)]
    return params, jax.eval_shape(tx.init, params), spec((1000, 9), jnp.int32)


@pytest.mark.parametrize(
    ("tx", "dtype", "passes"),
    [
        (optax.adamw(optax.linear_schedule(0, 1, 9)), jnp.bfloat16, 1),
        (optax.chain(optax.clip_by_global_norm(1), optax.radam(0.1)), jnp.float32, 2),
        (optax.apply_if_finite(optax.lion(0.1), 3), jnp.float16, 2),
    ],
)
def test_a_step_is_one_kernel_that_stores_no_rows_and_agrees_with_xla(tx, dtype, passes):
    tx = sparse.lazy(tx)
    step, args = step_of(tx, bags_loss), arguments(tx, dtype=dtype)
    assert kernels_in(jax.jit(step).lower(*args)).count("update_each_row") == passes
    assert temporary_bytes(step, *args, donate_argnums=(0, 1)) < 9000 * 40 * 4 / 2

    _, table, ids = kernel_worker.training(dtype=dtype)
    results = []
    for form in ("inline", "kernel"):
        params = [{"embedding": jnp.asarray(table) / 8}]
        run, jitted = (params, tx.init(params)), jax.jit(step)
        with named_form(form):
            for part in np.split(ids, 2):
                run = jitted(*run[:2], part)
        results.append(run)
    # The last bit of a float32 may decide which way a 16-bit value is rounded.
    assert_close(*results, max(float(jnp.finfo(dtype).eps), 1e-5))


def test_hyperparameters_may_be_jax_scalars():
    _, table, ids = kernel_worker.training()
    params = [{"embedding": table}]
    both = [sparse.rowwise_adagrad(rate) for rate in (0.5, jnp.float32(0.5))]
    assert_same(*(jax.jit(step_of(tx, bags_loss))(params, tx.init(params), ids) for tx in both))


@pytest.mark.parametrize("prepare", [lambda t: t.astype(jnp.bfloat16), lambda t: t * 8.0])
@pytest.mark.parametrize("op", [embed_id, embed_bag])
def test_a_table_is_not_cast_or_scaled_whole_for_a_few_lookups(op, prepare):
    def loss(params, ids):
        return jnp.sin(op(ids, prepare(params[0]["embedding"]))).sum()

    tx = sparse.rowwise_adagrad(0.1)
    args = arguments(tx, rows=10**6)
    assert temporary_bytes(step_of(tx, loss), *args, donate_argnums=(0, 1)) < 10**7
    assert temporary_bytes(loss, args[0], args[2]) < 10**7


def test_applying_updates_in_a_cond_copies_no_table():
    tx = sparse.rowwise_adagrad(0.1)

    def step(params, state, ids):
        value, grads = sparse.value_and_grad(bags_loss)(params, ids)
        updates, state = tx.update(grads, state, params)
        return jax.lax.cond(
            value < 9, lambda: optax.apply_updates(params, updates), lambda: params
        ), state

    assert temporary_bytes(step, *arguments(tx, rows=10**6), donate_argnums=(0, 1)) < 10**7


def test_an_eager_update_holds_no_table():
    tx, params = sparse.lazy(optax.sgd(1.0)), {"embedding": jnp.ones(3)}
    updates, _ = tx.update(
        sparse.grad(lambda p: p["embedding"][1])(params), tx.init(params), params
    )
    optax.apply_updates(params, updates)["embedding"].delete()
    assert_same(optax.apply_updates(params, updates)["embedding"], [1, 0, 1])


@pytest.mark.thorough
def test_a_damaged_cache_is_compiled_around(tmp_path):
    code = "import numpy as np, jaxroute; print(jaxroute.embed_bag([[0] * 2**15], np.ones((1, 1))))"
    for _ in range(2):
        assert python("-c", code, NUMBA_CACHE_DIR=tmp_path).stdout == "[[1.]]\n"
        assert [path.write_bytes(b"") for path in tmp_path.rglob("*.nbc")]


def test_reading_the_updates_copies_no_table():
    tx = sparse.rowwise_adagrad(0.1)
    step = step_of(tx, bags_loss, log_updates=True)
    small, large = (
        temporary_bytes(step, *arguments(tx, rows=n), donate_argnums=(0, 1)) for n in (10**5, 10**7)
    )
    assert small == large


def test_many_tables_share_one_sort_and_grow_the_program_in_step():
    tx = sparse.rowwise_adagrad(0.1)
    few, many = (
        jax.jit(step_of(tx, bags_loss), donate_argnums=(0, 1)).lower(*arguments(tx, n))
        for n in (4, 24)
    )
    assert kernels_in(many).count("sort_each_table") == 1
    assert len(many.compile().as_text().splitlines()) < 6 * len(
        few.compile().as_text().splitlines()
    )


@pytest.mark.parametrize("op", [embed_id, embed_bag])
@pytest.mark.parametrize("dtype", [jnp.float8_e4m3fn, jnp.int4, jnp.int8, jnp.bfloat16])
@pytest.mark.parametrize("bags", [2, 256])
def test_only_the_rows_of_a_narrow_table_are_converted(op, dtype, bags):
    def lookup(ids, table):
        return op(ids, table, ignore_label=-1, dtype=jnp.float32)

    ids = spec((bags, 20), jnp.int32)
    assert temporary_bytes(lookup, ids, spec((10**6, 32), dtype)) < 10**6
    table, ids = np.arange(96).reshape(3, 32) % 7, np.arange(bags * 20).reshape(bags, 20) % 4 - 1
    assert_close(lookup(ids, jnp.asarray(table).astype(dtype)), lookup(ids, table))


def test_the_threads_of_blas_are_as_they_were_after_concurrent_products():
    from jaxroute._cpu import blas

    def function(offset, *argument_types):
        return ctypes.CFUNCTYPE(ctypes.c_int, *argument_types)(blas._state[offset // 8])

    if not blas.CAN_LIMIT_THREADS:
        pytest.skip("SciPy wasn't built with OpenBLAS")
    threads, set_threads = function(blas.GET_THREADS), function(blas.SET_THREADS, ctypes.c_int)
    args = np.arange(512) % 4, np.ones((4, 256, 256), "f"), np.ones((512, 256), "f")
    step = jax.jit(lambda ids, *data: route(ids, jnp.dot, *data))
    assert "multiply_each_group" in kernels_in(step.lower(*args))
    before = threads()
    set_threads(3)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert set(pool.map(lambda _: float(step(*args).min()), range(40))) == {256}
        assert threads() == 3
    finally:
        set_threads(before)
