"""Experts and MaskedRNN, in both Flax APIs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

pytest.importorskip("flax")

from flax import linen, nnx

import jaxroute.linen
import jaxroute.nnx
from tests import loops
from tests.helpers import assert_close, assert_same, normal

pytestmark = pytest.mark.usefixtures("standard_promotion")

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
X, LENGTHS = normal(RNG, 3, 4, 2), np.array([4, 1, 2])
MASK = np.arange(4) < LENGTHS[:, None]
IDS, WEIGHTS = np.array([[0, 2], [-1, 1], [2, 2]]), normal(RNG, 3, 2)


def expected_mixture(params):
    assert len(np.unique(params["kernel"][:, 0, 0])) == 3
    experts = list(zip(params["kernel"], params["bias"], strict=True))
    return loops.route(IDS, lambda p, x: x @ p[0] + p[1], experts, X[:, 0], WEIGHTS)


def test_nnx_experts():
    experts = jaxroute.nnx.Experts(
        lambda r: nnx.Linear(2, 5, rngs=r), 3, ignore_label=-1, rngs=nnx.Rngs(0)
    )
    params = nnx.to_pure_dict(nnx.state(experts))["experts"]
    assert_close(
        nnx.jit(lambda m: m(IDS, X[:, 0], weights=WEIGHTS))(experts), expected_mixture(params)
    )
    grads = nnx.grad(lambda m: m(IDS[:, 0], X[:, 0]).sum())(experts)
    assert_same(grads["experts"]["bias"][:, 0], [1, 0, 1])


def test_linen_experts():
    experts = jaxroute.linen.Experts(lambda: linen.Dense(5), 3, ignore_label=-1)
    variables = experts.init(KEY, IDS, X[:, 0], weights=WEIGHTS)
    out = experts.apply(variables, IDS, X[:, 0], weights=WEIGHTS)
    assert_close(out, expected_mixture(variables["params"]["experts"]))


def assert_all_differ(*results):
    rows = np.concatenate([np.reshape(result, (-1, 64)) for result in results])
    assert len(np.unique(rows, axis=0)) == len(rows)


ONES, BOTH_EXPERTS = np.ones((4, 64), np.float32), np.tile([0, 1], (4, 1))


class NnxDropoutCell(nnx.RNNCellBase):
    num_feature_axes = 1

    def __init__(self, layer):
        self.layer = layer

    def __call__(self, carry, x):
        return carry, self.layer(x)

    def initialize_carry(self, shape, rngs):
        return jnp.zeros(shape)


class LinenCell(linen.RNNCellBase):
    layer: linen.Module
    num_feature_axes = 1

    def __call__(self, carry, x):
        return carry, self.layer(x)

    @linen.nowrap
    def initialize_carry(self, key, shape):
        return jnp.zeros(shape)


def test_nnx_dropout(every_form):
    experts = jaxroute.nnx.Experts(lambda r: nnx.Dropout(0.5, rngs=r), 2, rngs=nnx.Rngs(0))
    rnn = jaxroute.nnx.MaskedRNN(NnxDropoutCell(nnx.Dropout(0.5, rngs=nnx.Rngs(1))))

    @nnx.jit
    def run(experts, rnn):
        return experts(BOTH_EXPERTS, ONES, weights=ONES[:, :2] / 2), rnn(ONES.reshape(2, 2, 64))

    first = run(experts, rnn)
    assert_all_differ(*first, *run(experts, rnn))
    assert set(np.unique(first[0])) == {0, 1, 2}
    experts.eval(), rnn.eval()
    assert_same(jax.jit(lambda: rnn(ONES))(), ONES)
    assert_same(run(experts, rnn)[0], ONES)


def test_linen_dropout():
    experts = jaxroute.linen.Experts(lambda: linen.Dropout(0.5), 2)
    rnn = jaxroute.linen.MaskedRNN(LinenCell(linen.Dropout(0.5, deterministic=False)))

    def twice(experts):
        return [
            experts(BOTH_EXPERTS, ONES, weights=ONES[:, :2] / 2, deterministic=False) for _ in "ab"
        ]

    variables, rngs = experts.init(KEY, [0], ONES[:1], deterministic=True), {"dropout": KEY}
    mixed = experts.apply(variables, rngs=rngs, method=twice)
    assert set(np.unique(mixed[0])) == {0, 1, 2}
    assert_all_differ(*mixed, *rnn.apply({}, rngs=rngs, method=lambda m: [m(ONES), m(ONES)]))
    assert_same(experts.apply(variables, [0] * 4, ONES, deterministic=True), ONES)


@pytest.mark.parametrize(
    "call",
    [
        lambda: jaxroute.nnx.Experts(lambda r: nnx.BatchNorm(64, rngs=r), 2, rngs=nnx.Rngs(0))(
            [0] * 4, ONES
        ),
        lambda: jaxroute.nnx.MaskedRNN(NnxDropoutCell(nnx.BatchNorm(64, rngs=nnx.Rngs(0))))(ONES),
        lambda: jaxroute.linen.Experts(lambda: linen.BatchNorm(False), 2).init(KEY, [0] * 4, ONES),
        lambda: jaxroute.linen.MaskedRNN(LinenCell(linen.BatchNorm(False))).init(KEY, ONES),
    ],
)
def test_batch_norm_is_refused(call):
    with pytest.raises(ValueError, match="has mutable state"):
        call()


@pytest.mark.parametrize("cell", [nnx.GRUCell, nnx.LSTMCell])
def test_nnx_bidirectional_matches_flax(cell):
    def layer(rnn):
        cells = [cell(2, 3, rngs=nnx.Rngs(seed)) for seed in (0, 1)]
        return nnx.Bidirectional(*map(rnn, cells), return_carry=True)

    carry, out = layer(nnx.RNN)(X, seq_lengths=LENGTHS)
    expected = carry, loops.keep_steps(MASK, np.asarray(out))
    ours = layer(jaxroute.nnx.MaskedRNN)
    assert_close(ours(X, seq_lengths=LENGTHS), expected)
    left_padded = ours.backward_rnn(X[:, ::-1], mask=MASK[:, ::-1])
    assert_close(left_padded[:, ::-1], expected[1][..., 3:])


@pytest.mark.parametrize(
    ("cell", "x"),
    [(linen.OptimizedLSTMCell(3), X), (linen.ConvLSTMCell(2, (2,)), normal(RNG, 3, 4, 3, 2))],
    ids=["lstm", "convolutional"],
)
def test_linen_matches_flax_and_shares_its_parameters(cell, x):
    ours, theirs = jaxroute.linen.MaskedRNN(cell), linen.RNN(cell)
    variables = ours.init(KEY, x)
    assert_same(variables, theirs.init(KEY, x))
    options = {"reverse": True, "keep_order": True, "return_carry": True}
    carry, out = theirs.apply(variables, x, seq_lengths=LENGTHS, **options)
    assert_close(
        ours.apply(variables, x, mask=MASK, **options),
        (carry, loops.keep_steps(MASK, np.asarray(out))),
    )


def test_time_major_and_other_batch_ranks():
    rnn = jaxroute.nnx.MaskedRNN(nnx.GRUCell(2, 3, rngs=nnx.Rngs(0)), masked_output="hold")
    expected = rnn(X, mask=MASK)
    assert_same(expected[1, 0], expected[1, 3])
    assert_close(rnn(X.swapaxes(0, 1), mask=MASK.T, time_major=True), expected.swapaxes(0, 1))
    assert_close(rnn(X[1], mask=MASK[1]), expected[1])
    assert_close(rnn(X[None], seq_lengths=LENGTHS[None]), expected[None])
    with pytest.raises(ValueError, match="mask has shape"):
        rnn(X, mask=MASK.T)


def test_options_of_the_constructor_match_flax():
    options = {"reverse": True, "keep_order": False, "unroll": 2}
    cell = nnx.GRUCell(2, 3, rngs=nnx.Rngs(0))
    expected = loops.keep_steps(MASK, np.asarray(nnx.RNN(cell, **options)(X, seq_lengths=LENGTHS)))
    ours = jaxroute.nnx.MaskedRNN(cell, **options)
    assert_close(ours(X, seq_lengths=LENGTHS), expected)
    left_padded = ours(np.roll(X[2:], 2, 1), mask=MASK[2:, ::-1])
    assert_close(left_padded, np.roll(expected[2:], 2, 1))

    ours, theirs = (
        rnn(linen.GRUCell(3), **options) for rnn in (jaxroute.linen.MaskedRNN, linen.RNN)
    )
    variables = theirs.init(KEY, X)
    expected = loops.keep_steps(MASK, np.asarray(theirs.apply(variables, X, seq_lengths=LENGTHS)))
    assert_close(ours.apply(variables, X, mask=MASK), expected)


@pytest.mark.parametrize("reverse", [False, True])
def test_packed_sequences(reverse):
    in_nnx = jaxroute.nnx.MaskedRNN(nnx.GRUCell(2, 3, rngs=nnx.Rngs(0)), reverse=reverse)
    in_linen = jaxroute.linen.MaskedRNN(linen.GRUCell(3), reverse=reverse)
    for rnn in (in_nnx, in_linen.bind(in_linen.init(KEY, X))):
        packed = rnn(X.reshape(12, 1, 2), segment_ids=np.arange(12)[:, None] // 4, time_major=True)
        assert_close(packed.reshape(3, 4, 3), rnn(X))


def test_one_dropout_mask_for_all_steps_of_a_sequence():
    def in_nnx(name):
        cell = NnxDropoutCell(nnx.Dropout(0.5, rngs=nnx.Rngs(dropout=1)))
        rnn = jaxroute.nnx.MaskedRNN(cell, broadcast_rngs=name)
        return [rnn(x, segment_ids=ids) for _ in "ab"]

    def in_linen(name):
        cell = LinenCell(linen.Dropout(0.5, deterministic=False))
        rnn = jaxroute.linen.MaskedRNN(cell, split_rngs={"params": False, name: False})
        twice = lambda rnn: [rnn(x, segment_ids=ids) for _ in "ab"]  # noqa: E731
        return rnn.apply({}, rngs={"dropout": KEY}, method=twice)

    x, ids = np.ones((2, 4, 64), np.float32), [[0, 0, 1, 1]] * 2
    for run in (in_nnx, in_linen):
        out = np.array(run("dropout"))
        assert_same(out[:, :, ::2], out[:, :, 1::2])
        assert_all_differ(out[:, :, ::2])
        assert_all_differ(*run("another"))
