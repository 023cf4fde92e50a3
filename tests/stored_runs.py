"""Small training runs whose checkpoints are kept as test data; see data/FORMAT.md.

`python -m tests.stored_runs <name>.zip` records them with whichever jaxroute is importable.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import linen, nnx
from flax.training.train_state import TrainState

import jaxroute.linen
import jaxroute.nnx
from jaxroute import embed_id, sparse

BATCHES = np.int32([[0, 3, 3], [5, 1, 3], [0, 2, 5]])
OPTIMIZERS = {
    "adam": (sparse.lazy(optax.adam(0.1)), jnp.float32),
    "adamw": (sparse.lazy(optax.adamw(0.1, weight_decay=0.5)), jnp.float32),
    "adam_bfloat16": (sparse.lazy(optax.adam(0.1)), jnp.bfloat16),
    "rowwise": (sparse.rowwise_adagrad(0.1), jnp.float32),
    "rowwise_bfloat16": (sparse.rowwise_adagrad(0.1), jnp.bfloat16),
}


def loss_of(out):
    return jnp.sin(out.astype(jnp.float32)).sum()


class Plain:
    def __init__(self, tx, dtype):
        table = jax.random.normal(jax.random.key(0), (7, 2), dtype)
        self.tx, self.params = tx, {"embedding": table, "w": jnp.ones(2, dtype)}
        self.opt_state = tx.init(self.params)

    def train(self, ids):
        @jax.jit
        def step(params, state):
            grads = sparse.grad(lambda p: loss_of(embed_id(ids, p["embedding"]) @ p["w"]))(params)
            updates, state = self.tx.update(grads, state, params)
            return optax.apply_updates(params, updates), state

        self.params, self.opt_state = step(self.params, self.opt_state)

    def saved(self):
        return {"params": self.params, "opt_state": self.opt_state}


class Linen:
    def __init__(self, tx, dtype):
        model = linen.Sequential(
            [jaxroute.linen.EmbedID(7, 2, param_dtype=dtype), linen.Dense(1, param_dtype=dtype)]
        )
        params = jax.jit(model.init)(jax.random.key(0), BATCHES[0])
        self.state = TrainState.create(apply_fn=model.apply, params=params, tx=tx)

    @property
    def params(self):
        return self.state.params

    def train(self, ids):
        @jax.jit
        def step(state):
            grads = sparse.grad(lambda p: loss_of(state.apply_fn(p, ids)))(state.params)
            return state.apply_gradients(grads=grads)

        self.state = step(self.state)

    def saved(self):
        return self.state


class Nnx:
    def __init__(self, tx, dtype):
        options = {"param_dtype": dtype, "rngs": nnx.Rngs(0)}
        self.model = nnx.Sequential(
            jaxroute.nnx.EmbedID(7, 2, **options), nnx.Linear(2, 1, **options)
        )
        self.optimizer = nnx.Optimizer(self.model, tx, wrt=nnx.Param)

    @property
    def params(self):
        return nnx.state(self.model, nnx.Param)

    def train(self, ids):
        @nnx.jit
        def step(model, optimizer):
            _, grads = jaxroute.nnx.sparse_value_and_grad(lambda m: loss_of(m(ids)))(model)
            optimizer.update(model, grads)

        step(self.model, self.optimizer)

    def saved(self):
        return {"params": nnx.state(self.model), "optimizer": nnx.state(self.optimizer)}


INTERFACES = {"plain": Plain, "linen": Linen, "nnx": Nnx}


def as_floats(tree):
    return [np.asarray(leaf, np.float32) for leaf in jax.tree.leaves(tree)]


def record(folder):
    for interface, start in INTERFACES.items():
        for name, options in OPTIMIZERS.items():
            run, path = start(*options), folder / f"{interface}_{name}"
            for ids in BATCHES[:-1]:
                run.train(ids)
            with ocp.StandardCheckpointer() as checkpointer:
                checkpointer.save(path, run.saved())
            # Only its presence counts, and its text is the scratch folder's path.
            (path / "commit_success.txt").write_text("")
            np.savez(f"{path}_saved", *as_floats(run.saved()))
            run.train(BATCHES[-1])
            np.savez(f"{path}_next", *as_floats(run.params))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        record(Path(scratch))
        shutil.make_archive(sys.argv[1].removesuffix(".zip"), "zip", scratch)
