"""One of two processes that train a row-sharded table, with a restart from Orbax halfway."""

import sys
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from jax.experimental import multihost_utils
from jax.sharding import PartitionSpec as P

from jaxroute import embed_id
from tests.test_sharded_training import ADAM, lookup_loss, start, stepper

BATCHES = np.random.default_rng(2).integers(-1, 16, (4, 8, 3)).astype(np.int32)


def main(address, folder, rank):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
    jax.set_mesh(jax.make_mesh((4,), ("devices",)))
    step = jax.jit(stepper(ADAM, lookup_loss), donate_argnums=(0, 1))

    def fresh():
        params = jax.device_put(start(), {"embedding": P("devices"), "w": P()})
        return params, jax.jit(ADAM.init)(params)

    def train(state, batches):
        for ids in batches:
            ids = jax.make_array_from_process_local_data(P("devices"), np.split(ids, 2)[rank])
            state = step(*state, ids)[:2]
        return state

    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "halfway", train(fresh(), BATCHES[:2]))
        checkpointer.wait_until_finished()
        params, _ = train(checkpointer.restore(folder / "halfway", fresh()), BATCHES[2:])
    assert not params["embedding"].is_fully_addressable

    # Both processes must raise, although only the second holds the bad id.
    with pytest.raises(IndexError, match=r"ids\[3\] is 99"):
        embed_id(jax.device_put(np.int32([0, 1, 2, 99]), P("devices")), params["embedding"])
    table = multihost_utils.process_allgather(params["embedding"], tiled=True)
    if rank == 0:
        np.save(folder / "table.npy", table)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))
