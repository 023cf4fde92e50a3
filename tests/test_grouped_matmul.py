"""Every form of the grouped product and of its transposes, against a NumPy loop."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

from jaxroute._primitives.forms import named_form
from jaxroute._primitives.grouped_matmul import grouped_matmul, head_and_tile, head_pays
from tests.helpers import assert_same, kernels_in, normal, value_and_pullback, whole_numbers

pytestmark = pytest.mark.usefixtures("standard_promotion")


def loop(rows, matrices, bounds, cotangent):
    out = np.zeros_like(cotangent)
    grads = np.zeros_like(rows), np.zeros_like(matrices)
    for group, own in enumerate(itertools.starmap(slice, itertools.pairwise(bounds))):
        out[own] = rows[own] @ matrices[group]
        grads[0][own] = cotangent[own] @ matrices[group].T
        grads[1][group] = rows[own].T @ cotangent[own]
    return out, grads


def check(rng, count, sizes, all_loads, dtype, transposed, kernels):
    """Small whole numbers add up exactly, so a result is rounded once or it is wrong."""

    @jax.jit
    def step(bounds, data, cotangent):
        def product(data):
            matrices = data[1].mT if transposed else data[1]
            return grouped_matmul(data[0], matrices, bounds, dtype, transposed=transposed)

        return value_and_pullback(product, data, cotangent)

    for loads in all_loads:
        bounds = np.cumsum([0, *loads], dtype=np.int32)
        rows, cotangent = (whole_numbers(rng, count, size) for size in sizes)
        matrices = whole_numbers(rng, len(loads), *sizes)
        matrices[np.equal(loads, 0)], rows[bounds[-1] :] = np.nan, np.nan
        cotangent[bounds[-1] :] = np.inf
        expected = jax.tree.map(lambda x: x.astype(dtype), loop(rows, matrices, bounds, cotangent))
        args = bounds, *jax.tree.map(lambda x: x.astype(dtype), ((rows, matrices), cotangent))
        assert_same(step(*args), expected)
    assert bool(kernels_in(step.lower(*args))) == kernels


@pytest.mark.parametrize("form", ["kernel", "portable", "ragged"])
@pytest.mark.parametrize(("dtype", "transposed"), [(jnp.float32, False), (jnp.bfloat16, True)])
def test_any_load(form, dtype, transposed):
    rng = np.random.default_rng(0)
    loads = [[10] * 4, [0] * 4, [40, 0, 0, 0], [0, 0, 0, 39], [3, 1, 30, 3]]
    loads += [rng.multinomial(40, rng.dirichlet([0.5] * 5))[:4] for _ in range(10)]
    if form == "ragged":
        # On a CPU, JAX emulates that instruction with masks, through which a matrix's NaN passes.
        loads = [np.maximum(each, 1) for each in loads if sum(each) <= 36] + loads[:1]
    with named_form(form), jax.default_device(jax.devices("cpu")[0]):
        check(rng, 40, (5, 7), loads, dtype, transposed, kernels=form == "kernel")


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.thorough
def test_a_kernel_cuts_large_products_into_blocks(dtype, transposed):
    loads = [[1, 1400, 0, 90], [375] * 4]
    with jax.default_device(jax.devices("cpu")[0]):
        check(np.random.default_rng(0), 1500, (701, 1283), loads, dtype, transposed, kernels=True)


def test_second_order_in_both_modes(x64):
    rng, bounds = np.random.default_rng(0), np.int32([0, 4, 4, 9])
    data = normal(rng, 11, 2, dtype=float), normal(rng, 3, 2, 3, dtype=float)
    with named_form("portable"):
        product = jax.jit(lambda *data: jnp.sin(grouped_matmul(*data, bounds, jnp.float64)))
        check_grads(product, data, order=2, eps=1e-6)


def rows_multiplied(loads, count):
    head, tile = head_and_tile(count, len(loads))
    first = head * bool(head_pays(jnp.asarray(loads, jnp.int32), head, tile))
    return first * len(loads) + tile * np.ceil(np.maximum(loads - first, 0) / tile).sum()


@pytest.mark.parametrize(("groups", "count"), [(8, 16384), (128, 65536), (64, 16384)])
def test_the_portable_form_multiplies_few_spare_rows(groups, count):
    rng, (head, tile) = np.random.default_rng(0), head_and_tile(count, groups)
    for _ in range(20):
        assert rows_multiplied(rng.multinomial(count, [1 / groups] * groups), count) <= 1.15 * count
    hard = [
        rng.multinomial(count, rng.dirichlet([c] * groups)) for c in np.geomspace(0.01, 30, 100)
    ]
    # A load just over a whole number of tiles wastes the most, and one group takes what is left.
    for load, busy in itertools.product((1, tile + 1, head + 1), range(1, groups)):
        loads = np.where(np.arange(groups) < busy, load, 1)
        loads[-1] += count - loads.sum()
        hard += [loads] if loads[-1] >= 0 else []
    assert max(rows_multiplied(loads, count) for loads in hard) <= 2 * count
