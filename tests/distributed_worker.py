"""One of two processes that train a split table and split experts, with a restart halfway."""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from jax.experimental import multihost_utils
from jax.sharding import PartitionSpec as P

from jaxroute import embed_id, route, sparse
from tests.helpers import normal
from tests.test_sharded_training import stepper

# Below its `eps`, Adam would blow up the rounding errors of a gradient that nearly cancels.
ADAM = sparse.lazy(optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.1, eps=1e-3)))
# Every other batch lies in one shard and goes to one expert, which takes several rounds.
BATCHES = np.random.default_rng(2).integers(-1, [[[2048]], [[512]]] * 2, (4, 128, 3), np.int32)


def start():
    rng = np.random.default_rng(1)
    return {"embedding": normal(rng, 2048, 8), "experts": normal(rng, 4, 8, 8) / 4}


def loss(params, ids):
    x = embed_id(ids, params["embedding"], ignore_label=-1)
    return route(
        ids // 512, lambda w, x: jnp.exp(x @ w), params["experts"], x, ignore_label=-1
    ).mean()


step = jax.jit(stepper(ADAM, loss), donate_argnums=(0, 1))


def fresh():
    params = jax.device_put(start(), P("devices"))
    return params, jax.jit(ADAM.init)(params)


def train(state, batches):
    for ids in batches:
        state = step(*state, ids)[:2]
    return state


def split(batches):
    for ids in batches:
        own = np.split(ids, jax.process_count())[jax.process_index()]
        yield jax.make_array_from_process_local_data(P("devices"), own)


def resume(path):
    """On whatever devices the present mesh has."""
    with ocp.StandardCheckpointer() as checkpointer:
        return train(checkpointer.restore(path, fresh()), split(BATCHES[2:]))


def main(address, folder, rank):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
    jax.set_mesh(jax.make_mesh((4,), ("devices",)))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "halfway", train(fresh(), split(BATCHES[:2])))
    params, _ = resume(folder / "halfway")
    assert not any(leaf.is_fully_addressable for leaf in params.values())

    # Both processes must raise, although only the second holds the bad id.
    with pytest.raises(IndexError, match=r"ids\[3\] is 9999"):
        embed_id(jax.device_put(np.int32([0, 1, 2, 9999]), P("devices")), params["embedding"])
    params = multihost_utils.process_allgather(params, tiled=True)
    if rank == 0:
        np.savez(folder / "params.npz", **params)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))
