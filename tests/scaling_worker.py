"""Prints what programs compiled for many devices move and store: `python -m tests.scaling_worker`.

Each device's batch and share of the parameters are the same for any number of devices.
"""

import json
import math
import sys

import jax
import jax.numpy as jnp
import optax
from jax.sharding import AxisType

from jaxroute import embed_bag, embed_id, masked_scan, route, sparse, switch_rows
from jaxroute._primitives.forms import named_form
from tests.helpers import spec
from tests.meshes import collective_bytes

IDS, WIDTH, TABLE_ROWS = 4096, 64, 2**18
TOKENS, MODEL, HIDDEN, EXPERTS, CHOICES = 1024, 128, 512, 4, 2


def sparse_step(tx, lookup, ids, devices):
    def step(params, state, ids):
        grads = sparse.grad(lambda p: jnp.sin(lookup(ids, p["embedding"])).sum())(params)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    params = {"embedding": spec((TABLE_ROWS * devices, WIDTH))}
    return step, (params, jax.eval_shape(tx.init, params), spec(ids, jnp.int32)), (0, 1)


def adam(devices):
    return sparse_step(sparse.lazy(optax.adam(0.1)), embed_id, (IDS * devices,), devices)


def mlp(params, x):
    return jnp.tanh(x @ params[0]) @ params[1]


def gradient(op, params, *rows):
    def step(params, x, *others):
        return jax.value_and_grad(lambda *d: jnp.sin(op(*d, *others)).sum(), (0, 1))(params, x)

    return step, (params, *rows), ()


def experts(devices):
    count, tokens = EXPERTS * devices, TOKENS * devices
    return gradient(
        lambda params, x, ids, weights: route(ids, mlp, params, x, weights=weights),
        [spec((count, MODEL, HIDDEN)), spec((count, HIDDEN, MODEL))],
        spec((tokens, MODEL)),
        spec((tokens, CHOICES), jnp.int32),
        spec((tokens, CHOICES)),
    )


def branches(devices):
    def op(params, x, ids):
        return switch_rows(ids, [lambda row: mlp([p[0] for p in params], row), jnp.sin], x)

    params = [spec((1, MODEL, HIDDEN)), spec((1, HIDDEN, MODEL))]
    return gradient(op, params, spec((TOKENS * devices, MODEL)), spec((TOKENS * devices,), "i"))


def scan(devices):
    def op(w, x, mask, segment_ids):
        step = lambda carry, x: (jnp.tanh(carry @ w[0] + x),) * 2  # noqa: E731
        return masked_scan(step, x[:, 0], x, mask, segment_ids=segment_ids, masked_output="hold")[1]

    steps = 64 * devices, 32
    rows = spec((*steps, MODEL)), spec(steps, bool), spec(steps, jnp.int32)
    return gradient(op, spec((1, MODEL, MODEL)), *rows)


WORK = {
    "adam": adam,
    "adam_without_kernels": adam,
    "bags": lambda n: sparse_step(sparse.rowwise_adagrad(0.1), embed_bag, (512 * n, 50), n),
    "dense": lambda n: gradient(
        lambda t, x, ids: x * embed_id(ids, t),
        spec((TABLE_ROWS * n, WIDTH)),
        spec((IDS * n, WIDTH)),
        spec((IDS * n,), "i"),
    ),
    "experts": experts,
    "branches": branches,
    "scan": scan,
}


def measure(name, axis_type, devices):
    mesh = jax.make_mesh(
        (devices,), ("x",), (AxisType[axis_type],), devices=jax.devices()[:devices]
    )
    step, args, donated = WORK[name](devices)

    def placed(x):
        layout = jax.P("x") if math.prod(x.shape[:1]) > 1 else jax.P()
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=jax.NamedSharding(mesh, layout))

    with jax.set_mesh(mesh), named_form("portable" if "without_kernels" in name else None):
        compiled = (
            jax.jit(step, donate_argnums=donated).lower(*jax.tree.map(placed, args)).compile()
        )
    memory = compiled.memory_analysis()
    return {
        "moved": collective_bytes(compiled),
        "temporaries": memory.temp_size_in_bytes,
        "arguments": memory.argument_size_in_bytes,
        "flops": compiled.cost_analysis()["flops"],
    }


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 32)
    for task in sys.argv[1:]:
        name, axis_type, devices = task.split(",")
        print(json.dumps(measure(name, axis_type, int(devices))), flush=True)
