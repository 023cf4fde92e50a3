"""Work that isn't selected isn't done. A callback counts it as it runs, at the default sizes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxroute import masked_scan, route, switch_rows
from jaxroute._primitives import grouped_matmul
from tests.helpers import compiled, grad_of_sum, kernels_in, normal, spec, temporary_bytes

ROWS, WIDTH = 4096, 128


class Meter:
    """Adds up the rows that pass through it, and leaves them as they are."""

    def __init__(self):
        self.counts = []

    def __call__(self, x):
        def count(rows):
            self.counts.append(rows.size)
            return np.ones_like(rows)

        first = jax.lax.stop_gradient(x[..., :1]).astype(jnp.float32)
        return x * jax.pure_callback(count, first, first, vmap_method="expand_dims").astype(x.dtype)

    def rows_in(self, fn, *args):
        self.counts.clear()
        jax.block_until_ready(fn(*args))
        return sum(self.counts)


@pytest.fixture
def meter():
    with jax.default_device(jax.devices("cpu")[0]):
        yield Meter()


def draw_ids(rng, groups, kept):
    return np.where(rng.random(ROWS) < kept, rng.integers(0, groups, ROWS), -1)


@pytest.mark.parametrize("backward", [False, True])
def test_a_branch_runs_on_its_own_rows(backward, meter):
    rng = np.random.default_rng(0)
    w, x = normal(rng, WIDTH, 4 * WIDTH), normal(rng, ROWS, WIDTH)

    def run(ids, x):
        branches = [lambda row: jnp.tanh(meter(row) @ w).sum(), jnp.sum]
        return switch_rows(ids, branches, x, ignore_label=-1)

    step = jax.jit(
        lambda ids: grad_of_sum(functools.partial(run, ids), x) if backward else run(ids, x)
    )
    for kept in (1, 0.3, 0):
        ids = draw_ids(rng, 2, kept)
        own = (ids == 0).sum()
        assert own <= meter.rows_in(step, ids) <= min(2 * own, own + ROWS / 8)


def test_grouped_products_multiply_the_selected_rows(meter, monkeypatch, x64):
    """In float64, a CPU runs the form that GPUs get."""
    dot = grouped_matmul._Bilinear._dot
    monkeypatch.setattr(
        grouped_matmul._Bilinear, "_dot", lambda self, a, *rest: dot(self, meter(a), *rest)
    )
    rng = np.random.default_rng(0)
    data = normal(rng, 8, WIDTH, WIDTH, dtype=float), normal(rng, ROWS, WIDTH, dtype=float)

    @jax.jit
    def step(ids, data):
        return grad_of_sum(lambda d: route(ids, lambda w, x: x @ w, *d, ignore_label=-1), data)

    for groups, kept, most in [
        (8, 1, 1.15),
        (1, 1, 1.15),
        (3, 0.5, 1.4),
        (1, 0.15, 1.4),
        (8, 0, 1),
    ]:
        ids = draw_ids(rng, groups, kept)
        needed = 2 * (ids >= 0).sum()
        assert needed <= meter.rows_in(step, ids, data) <= most * needed


def test_a_scan_runs_few_masked_steps(meter):
    rng = np.random.default_rng(0)
    w, xs = normal(rng, 2 * WIDTH, 2 * WIDTH), normal(rng, 64, 64, 2 * WIDTH)

    def step(carry, x):
        return (jnp.tanh(meter(carry) @ w + x),) * 2

    run = jax.jit(lambda mask: masked_scan(step, xs[:, 0], xs, mask))
    long_tailed = np.arange(64) < rng.exponential(12, (64, 1))
    for mask in (
        long_tailed,
        long_tailed[:, ::-1],
        rng.random((64, 64)) < 0.2,
        long_tailed & False,
    ):
        assert mask.sum() <= meter.rows_in(run, mask) <= 2 * mask.sum()


def mlp(params, x):
    return jnp.tanh(x @ params[0]) @ params[1]


def test_experts_call_blas_and_copy_no_weights(meter):
    params = spec((8, 512, 1024)), spec((8, 1024, 512))
    args = spec((256,), jnp.int32), params, spec((256, 512))
    step = jax.jit(lambda ids, *data: grad_of_sum(lambda d: route(ids, mlp, *d), data))
    assert "multiply_each_group" in kernels_in(step.lower(*args))
    assert "dot_general" not in step.lower(*args).as_text()
    assert compiled(step, *args).memory_analysis().temp_size_in_bytes < 3 * 4 * 512 * 1024


def test_the_program_does_not_grow_with_the_number_of_like_branches(meter):
    def products(count):
        def run(ids, params, x):
            return switch_rows(ids, [functools.partial(mlp, own) for own in params], x)

        args = [(spec((64, 128)), spec((128, 64)))] * count, spec((128 * count, 64))
        step = jax.jit(lambda ids, *data: grad_of_sum(lambda d: run(ids, *d), data))
        return kernels_in(step.lower(spec((128 * count,), jnp.int32), *args))

    assert products(96) == products(8) != []


def test_a_heavy_branch_takes_bounded_memory(meter):
    def used(rows):
        def loss(table, hidden, ids):
            branch = lambda row: jax.nn.logsumexp(table @ row)  # noqa: E731
            return switch_rows(ids, [branch], hidden, ignore_label=-1).sum()

        args = spec((50_000, 16)), spec((rows, 16)), spec((rows,), jnp.int32)
        return temporary_bytes(jax.grad(loss, (0, 1)), *args)

    # All the logits would take 13 GB.
    assert used(65_536) < 300e6
