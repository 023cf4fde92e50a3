import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

pytest.importorskip("flax")

from flax import linen, nnx
from jax.sharding import PartitionSpec as P

import jaxroute.linen
import jaxroute.nnx
from jaxroute import sparse
from tests.helpers import assert_close
from tests.meshes import both_axis_types, cpu_mesh

pytestmark = pytest.mark.usefixtures("standard_promotion")

IDS = np.random.default_rng(0).integers(-1, 8, (4, 3))


class NnxModel(nnx.Module):
    def __init__(self, sharded):
        def init(*names):
            plain = nnx.initializers.normal(1.0)
            return nnx.with_partitioning(plain, names) if sharded else plain

        rngs = nnx.Rngs(0)
        table = {"ignore_label": -1, "embedding_init": init("model", None), "rngs": rngs}
        self.words, self.bag = (
            jaxroute.nnx.EmbedID(8, 4, **table),
            jaxroute.nnx.EmbedBag(8, 4, **table),
        )
        self.rnn = jaxroute.nnx.MaskedRNN(
            nnx.SimpleCell(4, 4, kernel_init=init("data", None), rngs=rngs)
        )
        self.experts = jaxroute.nnx.Experts(
            lambda rngs: nnx.Linear(4, 4, kernel_init=init(None, "model"), rngs=rngs),
            2,
            transform_metadata={nnx.PARTITION_NAME: "data"},
            rngs=rngs,
        )

    def __call__(self, ids):
        x = self.rnn(self.words(ids), mask=ids >= 0).sum(1) + self.bag(ids)
        return jnp.sin(self.experts(ids[:, 0] % 2, x)).sum()


@both_axis_types
@pytest.mark.thorough
def test_nnx_model_with_sharding_metadata(axis_type):
    @nnx.jit
    def step(model, optimizer, ids):
        loss, grads = jaxroute.nnx.sparse_value_and_grad(NnxModel.__call__)(model, ids)
        optimizer.update(model, grads)
        return loss

    def train(sharded, ids):
        model = NnxModel(sharded)
        optimizer = nnx.Optimizer(model, sparse.rowwise_adagrad(0.1, 0.1), wrt=nnx.Param)
        return step(model, optimizer, ids), model

    with jax.set_mesh(cpu_mesh(axis_type)):
        loss, model = train(True, jax.device_put(IDS, P("data")))
    expected_loss, expected = train(False, IDS)
    assert_close(loss, expected_loss)
    assert_close(*(jax.tree.leaves(nnx.state(m, nnx.Param)) for m in (model, expected)))
    assert model.words.embedding[...].sharding.spec[0] == "model"
    assert model.experts.experts.kernel[...].sharding.spec == P("data", None, "model")


class LinenModel(linen.Module):
    @linen.compact
    def __call__(self, ids):
        def init(*names):
            return linen.with_partitioning(linen.initializers.normal(1.0), names)

        table = {"ignore_label": -1, "embedding_init": init("model", None)}
        x = jaxroute.linen.MaskedRNN(linen.SimpleCell(4))(
            jaxroute.linen.EmbedID(8, 4, **table)(ids), mask=ids >= 0
        )
        x = x.sum(1) + jaxroute.linen.EmbedBag(8, 4, **table)(ids)
        experts = jaxroute.linen.Experts(
            lambda: linen.Dense(4, kernel_init=init(None, "model")),
            2,
            metadata_params={linen.PARTITION_NAME: "data"},
        )
        return jnp.sin(experts(ids[:, 0] % 2, x)).sum()


@both_axis_types
@pytest.mark.thorough
def test_linen_model_with_sharding_metadata(axis_type):
    tx = sparse.lazy(optax.sgd(0.1, momentum=0.9))

    @jax.jit
    def step(variables, ids):
        grads = sparse.grad(LinenModel().apply)(variables, ids)
        return optax.apply_updates(variables, tx.update(grads, tx.init(variables))[0])

    variables = LinenModel().init(jax.random.key(0), IDS)
    specs = linen.get_partition_spec(variables)
    assert specs["params"]["Experts_0"]["experts"]["kernel"] == P("data", None, "model")
    mesh = cpu_mesh(axis_type)
    with jax.set_mesh(mesh):
        placed = jax.device_put(variables, linen.get_sharding(variables, mesh))
        new = step(placed, jax.device_put(IDS, P("data")))
    assert_close(new, step(variables, IDS))


def test_dropout_inside_shard_map_is_that_of_one_device():
    experts = jaxroute.linen.Experts(lambda: linen.Dropout(0.5, deterministic=False), 2)
    args, key = (IDS[:, 0] % 2, np.ones((4, 16), np.float32)), jax.random.key(0)
    variables = experts.init(key, *args)

    def apply(ids, x):
        return experts.apply(variables, ids, x, rngs={"dropout": key})

    mesh = cpu_mesh(jax.sharding.AxisType.Auto)
    split = jax.shard_map(apply, mesh=mesh, in_specs=P("data"), out_specs=P("data"))
    assert_close(jax.jit(split)(*args), jax.jit(apply)(*args))
