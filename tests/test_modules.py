import jax
import jax.numpy as jnp
import numpy as np
import pytest

pytest.importorskip("flax")

import orbax.checkpoint as ocp
from flax import linen, nnx

import jaxroute.linen
import jaxroute.nnx
from tests.helpers import W, assert_same

pytestmark = pytest.mark.usefixtures("standard_promotion")

IDS = np.array([[0, 4], [4, 2]])
OPTIONS = [{}, {"dtype": jnp.bfloat16}, {"param_dtype": jnp.float16}]


@pytest.mark.parametrize("options", OPTIONS)
def test_nnx_embed_id_drops_in(options):
    ours, theirs = (
        cls(5, 3, rngs=nnx.Rngs(1), **options) for cls in (jaxroute.nnx.EmbedID, nnx.Embed)
    )
    assert_same(nnx.state(ours), nnx.state(theirs))
    assert_same(ours(IDS), theirs(IDS))
    assert ours(IDS).dtype == theirs(IDS).dtype
    assert_same(ours.attend(jnp.ones(3)), theirs.attend(jnp.ones(3)))
    grad = nnx.jit(nnx.grad(lambda model: model(IDS).sum()))
    assert_same(grad(ours), grad(theirs))


@pytest.mark.parametrize("options", OPTIONS)
def test_linen_embed_id_drops_in(options):
    ours, theirs = jaxroute.linen.EmbedID(5, 3, **options), linen.Embed(5, 3, **options)
    params = ours.init(jax.random.key(1), IDS)
    assert_same(params, theirs.init(jax.random.key(1), IDS))
    assert_same(ours.apply(params, IDS), theirs.apply(params, IDS))
    assert ours.apply(params, IDS).dtype == theirs.apply(params, IDS).dtype
    assert_same(*(m.apply(params, jnp.ones(3), method="attend") for m in (ours, theirs)))


def test_unnamed_linen_embed_id_keeps_its_place_in_the_parameters():
    def parameters(embed):
        class Model(linen.Module):
            @linen.compact
            def __call__(self, ids):
                return embed(5, 3)(ids) + linen.Embed(5, 3)(ids) + embed(5, 3)(ids)

        return Model().init(jax.random.key(0), IDS)

    assert_same(parameters(jaxroute.linen.EmbedID), parameters(linen.Embed))


@pytest.mark.parametrize("step", [1, -1], ids=["to_flax", "from_flax"])
def test_checkpoints_load_either_way(tmp_path, step):
    saver, loader = (jaxroute.nnx.EmbedID, nnx.Embed)[::step]
    saved, loaded = saver(5, 3, rngs=nnx.Rngs(0)), loader(5, 3, rngs=nnx.Rngs(1))
    linen_saver, linen_loader = (jaxroute.linen.EmbedID(5, 3), linen.Embed(5, 3))[::step]
    params = linen_saver.init(jax.random.key(0), IDS)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", (nnx.state(saved), params))
        checkpointer.wait_until_finished()
        like = nnx.state(loaded), linen_loader.init(jax.random.key(1), IDS)
        state, restored = checkpointer.restore(tmp_path / "run", like)
    nnx.update(loaded, state)
    assert_same(loaded(IDS), saved(IDS))
    assert_same(linen_loader.apply(restored, IDS), linen_saver.apply(params, IDS))


def test_ignore_label():
    init = {"embedding_init": lambda *_: jnp.asarray(W), "ignore_label": -1}
    out, _ = jaxroute.linen.EmbedID(3, 2, **init).init_with_output(jax.random.key(0), [2, -1])
    assert_same(out, [[5, 6], [0, 0]])
    assert_same(jaxroute.nnx.EmbedID(3, 2, rngs=nnx.Rngs(0), **init)([2, -1]), out)


@pytest.mark.parametrize(
    ("name", "options", "args", "expected"),
    [
        ("Masking", {"mask_value": 3, "axis": ()}, (W,), [[1, 2], [0, 4], [5, 6]]),
        ("SelectTable", {"index": "b"}, ({"a": -W, "b": W},), W),
        ("Unstack", {"stack_size": 2, "index": -1, "axis": 1}, (W,), [[2], [4], [6]]),
        ("Multiplex", {"ignore_label": 9}, (np.array([1, 9, 0]), [W, -W]), W * [[-1], [0], [1]]),
    ],
)
def test_stateless_modules(name, options, args, expected):
    module = getattr(jaxroute.nnx, name)(**options)
    assert_same(nnx.jit(lambda module, *args: module(*args))(module, *args), expected)
    assert_same(getattr(jaxroute.linen, name)(**options).apply({}, *args), expected)


def test_masking_by_nan_traces_once():
    traces = []

    @nnx.jit
    def mask_of(module, x):
        traces.append(x)
        return module.compute_mask(x)

    for _ in range(2):
        mask = mask_of(jaxroute.nnx.Masking(float("nan")), np.float32([[[1], [np.nan]]]))
        assert_same(mask, [[True, False]])
    assert len(traces) == 1


def test_both_apis_have_the_same_modules():
    assert set(jaxroute.linen.__all__) == {n for n in jaxroute.nnx.__all__ if n[0].isupper()}


def test_embed_bag_uses_promote_dtype(standard_promotion):
    def doubled(*arrays, **_):
        return [2 * x for x in jax.tree.leaves(arrays)]

    options = {"embedding_init": jax.nn.initializers.ones, "promote_dtype": doubled}
    assert_same(jaxroute.nnx.EmbedBag(3, 1, rngs=nnx.Rngs(0), **options)([0, 1]), [2])
    out, _ = jaxroute.linen.EmbedBag(3, 1, **options).init_with_output(jax.random.key(0), [0, 1])
    assert_same(out, [2])


def test_embed_bag_sums_narrow_integers_in_int32(standard_promotion):
    options = {"embedding_init": jax.nn.initializers.constant(100), "param_dtype": jnp.int8}
    assert_same(
        jaxroute.nnx.EmbedBag(3, 1, mode="sum", rngs=nnx.Rngs(0), **options)([0] * 3), [300]
    )


def test_masked_rnn_takes_integer_masks_and_rbg_keys(standard_promotion):
    class Noise(nnx.RNNCellBase):
        num_feature_axes = 1

        def __init__(self):
            self.rngs = nnx.Rngs(jax.random.key(0, impl="rbg"))

        def __call__(self, carry, x):
            return carry, self.rngs.uniform(x.shape)

    mask = np.int64([[1, 0, 0, 0], [1, 1, 1, 1]])
    noise = jaxroute.nnx.MaskedRNN(Noise())(
        np.ones((2, 4, 1), "f"), mask=mask, initial_carry=[0, 0]
    )
    assert_same(noise[..., 0] != 0, mask)
    assert len(np.unique(noise[mask != 0])) == mask.sum()
