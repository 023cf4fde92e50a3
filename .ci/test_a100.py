"""Compiles for an A100 on a machine without one, and reads the programs. Nothing runs.

It needs jax-cuda12-pjrt and jax-cuda12-plugin in jaxlib's version, and nvidia-cuda-nvcc-cu12.
"""

import os
import re

import nvidia.cuda_nvcc

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["XLA_FLAGS"] = (
    f"--xla_gpu_cuda_data_dir={nvidia.cuda_nvcc.__path__[0]} --xla_gpu_autotune_level=0"
)

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.experimental import topologies

from jaxroute import embed_bag, embed_id, route, sparse, switch_rows

CARD = {
    "cuda_compute_capability": "{major: 8}",
    "core_count": 108,
    "fpus_per_core": 64,
    "clock_rate_ghz": 1.41,
    "device_memory_size": 80 * 2**30,
    "memory_bandwidth": 1_555_200_000_000,
    "l2_cache_size": 40 * 2**20,
    "device_address_bits": 64,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 163 * 2**10,
    "shared_memory_per_core": 164 * 2**10,
    **{"block_dim_limit_x": 2**31 - 1, "block_dim_limit_y": 65535, "block_dim_limit_z": 65535},
    **{"thread_dim_limit_x": 1024, "thread_dim_limit_y": 1024, "thread_dim_limit_z": 64},
    **{"driver_version": '"13.0.0"', "runtime_version": '"12.8.0"', "dnn_version": '"9.10.0"'},
    **{"compile_time_toolkit_version": '"12.8.0"', "cub_version": '"3.1.2"'},
}
MB, ROWS, WIDTH, BAGS, LENGTH = 10**6, 10**6, 128, 4096, 100
spec = jax.ShapeDtypeStruct
both_dtypes = pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])


@pytest.fixture(scope="module")
def compiled():
    fields = " ".join(f"{name}: {value}" for name, value in CARD.items())
    config = (
        f'gpu_device_info {{{fields}}} platform_name: "CUDA" device_description_str: "A100" '
        "dnn_version_info {major: 9 minor: 10}"
    )
    jax.devices()
    topology = topologies.get_topology_desc(platform="cuda", target_config=config, topology="1x1x1")
    card = jax.sharding.make_single_device_sharding(topology.devices[0])

    def compiled(fn, *args, **jit_options):
        on_card = jax.tree.map(lambda x: spec(x.shape, x.dtype, sharding=card), args)
        program = jax.jit(fn, **jit_options).lower(*on_card).compile()
        temporaries = program.memory_analysis().temp_size_in_bytes
        print(f"{temporaries / MB:.1f} MB of temporaries")
        return temporaries, program.as_text()

    return compiled


@both_dtypes
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("flat", [False, True], ids=["padded", "offsets"])
def test_bags_store_no_rows(flat, mode, dtype, compiled):
    def bags(table, ids, weights, offsets):
        return embed_bag(ids, table, mode=mode, weights=weights, offsets=offsets, ignore_label=-1)

    shape = (BAGS * LENGTH,) if flat else (BAGS, LENGTH)
    weights = None if mode == "max" else spec(shape, jnp.float32)
    offsets = spec((BAGS,), jnp.int32) if flat else None
    args = spec((ROWS, WIDTH), dtype), spec(shape, jnp.int32), weights, offsets
    assert compiled(bags, *args)[0] < 12 * MB


def test_the_dense_gradient_of_weighted_bags_stores_no_rows(compiled):
    def loss(table, weights, ids):
        return jnp.sin(embed_bag(ids, table, weights=weights, ignore_label=-1)).sum()

    args = spec((ROWS, WIDTH), "f"), spec((BAGS, LENGTH), "f"), spec((BAGS, LENGTH), jnp.int32)
    assert compiled(jax.grad(loss, (0, 1)), *args)[0] < 12 * MB


@both_dtypes
@pytest.mark.parametrize(
    ("tx", "lookup"),
    [
        (sparse.rowwise_adagrad(0.1), embed_bag),
        (sparse.lazy(optax.chain(optax.clip_by_global_norm(1), optax.adamw(0.1))), embed_id),
        (sparse.lazy(optax.sgd(0.1)), lambda ids, table: table[ids]),
    ],
    ids=["bags", "adamw", "indexing"],
)
def test_donated_steps_are_in_place_and_their_scatters_carry_hints(tx, lookup, dtype, compiled):
    def loss(params, ids):
        users, items = (lookup(ids, each["embedding"]) for each in params)
        return jnp.sin((users * items).astype(jnp.float32)).sum()

    def step(params, state, ids):
        value, grads = sparse.value_and_grad(loss)(params, ids)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    params, count = [{"embedding": spec((10 * ROWS, WIDTH), dtype)}] * 2, 8192
    args = params, jax.eval_shape(tx.init, params), spec((count // 8, 8), jnp.int32)
    temporaries, text = compiled(step, *args, donate_argnums=(0, 1))
    # For each of two tables: a gradient, its sums, an update and two moments, and one to spare.
    assert temporaries < 2 * 6 * count * WIDTH * 4
    scatters = re.findall(r"= \w+\[(\d+)[^=]* scatter\((.*)", text)
    into_tables = [options for rows, options in scatters if int(rows) == 10 * ROWS]
    assert into_tables
    assert all("unique_indices=true" in options for options in into_tables)
    assert all(re.search("(unique_indices|indices_are_sorted)=true", x) for _, x in scatters)
    assert " while(" not in text


def swiglu(params, x):
    gate, up, down = (w.astype(x.dtype) for w in params)
    return (jax.nn.silu(x @ gate) * (x @ up)) @ down


def mixture(params, x, weights, ids):
    return route(ids, swiglu, params, x, weights=weights, ignore_label=-1)


def mixture_args(experts, width, hidden, k, tokens, dtype=jnp.bfloat16):
    shapes = [(width, hidden), (width, hidden), (hidden, width)]
    return (
        [spec((experts, *shape), dtype) for shape in shapes],
        spec((tokens, width), jnp.bfloat16),
        spec((tokens, k), jnp.bfloat16),
        spec((tokens, k), jnp.int32),
    )


MIXTRAL, FINE_GRAINED = (8, 4096, 14336, 2), (128, 2048, 768, 8)


@pytest.mark.parametrize(("sizes", "most"), [(MIXTRAL, 4500 * MB), (FINE_GRAINED, 2800 * MB)])
def test_training_experts_copies_no_weights(sizes, most, compiled):
    def step(params, x, weights, ids, cotangent):
        out, pullback = jax.vjp(lambda *data: mixture(*data, ids), params, x, weights)
        return out, pullback(cotangent)

    args = mixture_args(*sizes, 8192)
    assert compiled(step, *args, args[1])[0] < most


@pytest.mark.parametrize("sizes", [MIXTRAL, FINE_GRAINED])
def test_decoding_copies_no_weights(sizes, compiled):
    assert compiled(mixture, *mixture_args(*sizes, 32))[0] < 150 * MB


def test_a_loss_over_a_large_vocabulary_stores_one_tile_of_logits(compiled):
    def loss(table, hidden, labels):
        def branch(row):
            logits = jnp.dot(table, row[0], preferred_element_type=jnp.float32)
            return optax.softmax_cross_entropy_with_integer_labels(logits, row[1])

        ids = jnp.minimum(labels, 0)
        return switch_rows(ids, [branch], (hidden, labels), ignore_label=-1).sum()

    args = [spec((rows, 1024), jnp.bfloat16) for rows in (128_000, 32_768)]
    # All the logits would take 16.8 GB.
    assert compiled(jax.value_and_grad(loss, (0, 1)), *args, spec((32_768,), "i"))[0] < 2000 * MB
