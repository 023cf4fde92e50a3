import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

pytest.importorskip("flax")

import orbax.checkpoint as ocp
from flax import linen, nnx
from flax.training.train_state import TrainState

import jaxroute.linen
import jaxroute.nnx
from jaxroute import sparse
from tests.helpers import assert_close, assert_same, densified, spec

pytestmark = pytest.mark.usefixtures("standard_promotion")

ROWWISE_ON_TABLES = optax.multi_transform(
    {True: sparse.rowwise_adagrad(0.1, 0.1), False: optax.sgd(0.1)},
    lambda params: jax.tree.map_with_path(lambda path, _: "embedding" in str(path), params),
)
IDS = np.array([[0, 4], [4, 2], [7, 7]])


class NnxModel(nnx.Module):
    def __init__(self, rows=9):
        rngs = nnx.Rngs(0)
        self.tables = nnx.List(
            [jaxroute.nnx.EmbedID(rows, 4, rngs=rngs), nnx.Embed(rows, 4, rngs=rngs)]
        )
        self.bag = jaxroute.nnx.EmbedBag(rows, 4, mode="sum", ignore_label=7, rngs=rngs)
        self.constant = nnx.Embed(1, 4, rngs=rngs)
        self.norm = nnx.BatchNorm(4, rngs=rngs)
        self.dropout = nnx.Dropout(0.2, rngs=rngs)

    def __call__(self, ids):
        x = self.tables[0](ids[:, 0]) * self.tables[1](ids[:, 1]) + self.bag(ids)
        return jnp.sin(self.dropout(self.norm(x)) + self.constant(ids[:, 0] * 0)).sum()


class LinenModel(linen.Module):
    rows: int = 9

    @linen.compact
    def __call__(self, ids):
        x = jaxroute.linen.EmbedID(self.rows, 4)(ids[:, 0]) * linen.Embed(self.rows, 4)(ids[:, 1])
        x += jaxroute.linen.EmbedBag(self.rows, 4, mode="sum", ignore_label=7)(ids)
        x = linen.BatchNorm(use_running_average=False)(x)
        return jnp.sin(linen.Dropout(0.2, deterministic=False)(x)).sum()


def nnx_step(value_and_grad, model, optimizer, ids):
    loss, grads = value_and_grad(lambda model: model(ids))(model)
    optimizer.update(model, grads)
    return loss


def linen_step(value_and_grad, state, stats, ids):
    def loss(params):
        rngs = {"dropout": jax.random.key(state.step)}
        return state.apply_fn({"params": params, **stats}, ids, rngs=rngs, mutable="batch_stats")

    (_, stats), grads = value_and_grad(loss, has_aux=True)(state.params)
    return state.apply_gradients(grads=grads), stats


SPARSE_NNX_STEP = functools.partial(nnx_step, jaxroute.nnx.sparse_value_and_grad)
SPARSE_LINEN_STEP = functools.partial(linen_step, sparse.value_and_grad)


def nnx_start(tx, rows=9):
    model = NnxModel(rows)
    return model, nnx.Optimizer(model, tx, wrt=nnx.Param)


def linen_start(tx, rows=9):
    stats = LinenModel(rows).init(jax.random.key(0), IDS)
    return TrainState.create(
        apply_fn=LinenModel(rows).apply, params=stats.pop("params"), tx=tx
    ), stats


def arrays(tree):
    is_key = lambda x: jnp.issubdtype(jnp.asarray(x).dtype, jax.dtypes.prng_key)  # noqa: E731
    return [jax.random.key_data(x) if is_key(x) else x for x in jax.tree.leaves(tree)]


@pytest.mark.parametrize(
    ("dense_tx", "sparse_tx"),
    [
        (optax.adagrad(0.1), sparse.lazy(optax.adagrad(0.1))),
        (ROWWISE_ON_TABLES, sparse.lazy(ROWWISE_ON_TABLES)),
    ],
    ids=["lazy", "rowwise"],
)
def test_training_matches_dense_adagrad(dense_tx, sparse_tx):
    def train_nnx(step, tx):
        nodes, step = nnx_start(tx), nnx.jit(step, donate_argnums=(0, 1))
        return [step(*nodes, ids) for ids in (IDS, IDS + 1)], arrays(nnx.state(nodes))

    def train_linen(step, tx):
        step = jax.jit(step, donate_argnums=0)
        return arrays(step(*step(*linen_start(tx), IDS), IDS + 1))

    dense = train_nnx(functools.partial(nnx_step, nnx.value_and_grad), dense_tx)
    assert_close(train_nnx(SPARSE_NNX_STEP, sparse_tx), dense)
    dense = train_linen(functools.partial(linen_step, jax.value_and_grad), dense_tx)
    assert_close(train_linen(SPARSE_LINEN_STEP, sparse_tx), dense)


@pytest.mark.parametrize(
    ("tables", "count"),
    [
        ("embedding", 4),
        (nnx.PathContains("bag"), 1),
        ([nnx.PathContains("bag"), nnx.PathContains(1)], 2),
        (lambda path, variable: variable.shape == (9, 4) and path[0] == "tables", 2),
    ],
)
def test_nnx_filters_aux_and_state_of_other_arguments(tables, count):
    def loss(ids, model, rngs):
        model.sow(nnx.Intermediate, "ids", ids)
        return model(ids) * rngs.normal(), ids.sum()

    def run(value_and_grad, **options):
        nodes = NnxModel(), nnx.Rngs(3)
        value, grads = nnx.jit(value_and_grad(loss, argnums=1, has_aux=True, **options))(
            IDS, *nodes
        )
        return value, grads, arrays(nnx.state(nodes))

    value, grads, state = run(jaxroute.nnx.sparse_value_and_grad, tables=tables)
    assert_close((value, densified(grads), state), run(nnx.value_and_grad))
    assert (
        sum(isinstance(v.get_value(), sparse.RowGrad) for _, v in nnx.to_flat_state(grads)) == count
    )


def test_tied_weights_are_refused():
    model = nnx.Dict(words=nnx.Embed(9, 4, rngs=nnx.Rngs(0)))
    with pytest.raises(ValueError, match="words/embedding is used other than"):
        jaxroute.nnx.sparse_value_and_grad(lambda m: m.words.attend(m.words(IDS)).sum())(model)


def test_checkpoint_resumes_exactly_and_moves_between_dense_and_sparse(tmp_path):
    dense_tx = optax.adam(0.1)
    dense_step = nnx.jit(functools.partial(nnx_step, nnx.value_and_grad))
    sparse_tx, sparse_step = sparse.lazy(dense_tx), nnx.jit(SPARSE_NNX_STEP)

    def reloaded(nodes, tx, name):
        fresh = nnx_start(tx)
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(tmp_path / name, nnx.state(nodes))
            checkpointer.wait_until_finished()
            nnx.update(fresh, checkpointer.restore(tmp_path / name, nnx.state(fresh)))
        assert_same(arrays(nnx.state(fresh)), arrays(nnx.state(nodes)))
        return fresh

    nodes = nnx_start(dense_tx)
    dense_step(*nodes, IDS)
    nodes = reloaded(nodes, sparse_tx, "dense")
    sparse_step(*nodes, IDS + 1)
    resumed = reloaded(nodes, sparse_tx, "sparse")
    assert sparse_step(*nodes, IDS) == sparse_step(*resumed, IDS)
    assert_same(arrays(nnx.state(resumed)), arrays(nnx.state(nodes)))
    assert dense_step(*reloaded(nodes, dense_tx, "back"), IDS) == sparse_step(*nodes, IDS)


def test_temporaries_do_not_grow_with_the_table():
    tx, ids = sparse.lazy(optax.adam(0.1)), spec(IDS.shape, jnp.int32)

    def used(rows):
        steps = [
            nnx.jit(SPARSE_NNX_STEP, donate_argnums=(0, 1)).lower(
                *nnx.eval_shape(lambda: nnx_start(tx, rows)), ids
            ),
            jax.jit(SPARSE_LINEN_STEP, donate_argnums=0).lower(
                *jax.eval_shape(lambda: linen_start(tx, rows)), ids
            ),
        ]
        return [step.compile().memory_analysis().temp_size_in_bytes for step in steps]

    assert used(10**4) == used(10**7)
