"""Every form of every primitive, against a NumPy loop."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxroute._primitives.forms import named_form
from jaxroute._primitives.group import group, sorted_by
from jaxroute._primitives.runs import Runs
from jaxroute._primitives.sum_runs import spread_runs, sum_runs
from jaxroute._primitives.update_rows import RowSums, update_rows
from tests import loops
from tests.helpers import assert_close, assert_same, kernels_in, whole_numbers

pytestmark = pytest.mark.usefixtures("standard_promotion")

ROWS = 23
BAD = 2**31 - 1


@pytest.fixture(params=["inline", "portable", "kernel"])
def run(request):
    """Runs a function in one form, and checks that it was that form."""

    def run(fn, *args, kernels):
        lowered = jax.jit(fn).lower(*args)
        assert kernels_in(lowered) == (kernels if request.param == "kernel" else [])
        return lowered.compile()(*args)

    with named_form(request.param), jax.default_device(jax.devices("cpu")[0]):
        yield run


def draw_runs(rng, layout, weighted):
    shape = {"alone": (3, 7, 1), "padded": (7, 19), "bounded": (90,)}[layout]
    index = rng.integers(-1, ROWS, shape, dtype=np.int32)
    index.reshape(-1)[[5, 20]] = BAD, ROWS
    weights = whole_numbers(rng, *shape) / 2 if weighted else None
    if layout != "bounded":
        index[-1] = -1
        return Runs(index, weights)
    bounds = np.int32([0, 0, 1, 9, 9, 19, 50, 51, 85])
    return Runs(index, weights, bounds, np.arange(8) == 6)


# Small whole numbers add up exactly, in any order.
@pytest.mark.parametrize(
    ("layout", "weighted", "reduction", "mark_bad", "row_shape", "dtype"),
    [
        ("alone", False, "add", True, (3,), jnp.bfloat16),
        ("padded", False, "add", True, (5, 8), jnp.float32),
        ("padded", True, "add", True, (), jnp.float32),
        ("padded", False, "add", False, (5, 8), jnp.float32),
        ("bounded", True, "add", True, (131,), jnp.float16),
        ("bounded", False, "max", True, (13,), jnp.float32),
    ],
)
def test_sum_runs(layout, weighted, reduction, mark_bad, row_shape, dtype, run):
    rng = np.random.default_rng(0)
    runs, rows = draw_runs(rng, layout, weighted), whole_numbers(rng, ROWS, *row_shape)
    rows[7] = np.nan

    def fn(runs, rows):
        return sum_runs(runs, rows, np.dtype(dtype), reduction=reduction, mark_bad=mark_bad)

    out = run(fn, runs, rows.astype(dtype), kernels=["sum_each_run"])
    assert out.dtype == dtype
    assert_same(out, loops.sum_runs(runs, rows, reduction, mark_bad))


def test_a_plain_lookup_keeps_every_bit(run):
    rows = np.float32([[-0.0, 1e-30, np.inf]]).astype(jnp.bfloat16)

    def fn(rows):
        return sum_runs(Runs(jnp.int32([[0]])), rows, rows.dtype, mark_bad=True)

    assert np.asarray(run(fn, rows, kernels=["sum_each_run"])).tobytes() == rows.tobytes()


@pytest.mark.parametrize(
    ("layout", "weighted", "width", "dtype"),
    [
        ("alone", False, 9, jnp.float32),
        ("padded", False, 9, jnp.float32),
        ("bounded", True, 260, jnp.bfloat16),
    ],
)
def test_spread_runs(layout, weighted, width, dtype, run):
    rng = np.random.default_rng(0)
    runs, like = draw_runs(rng, layout, weighted), jnp.zeros((ROWS, width), dtype)
    per_run = whole_numbers(rng, *runs.shape, width)
    out = run(
        spread_runs, runs, per_run.astype(dtype), like, kernels=["sort_each_table", "sum_each_row"]
    )
    assert out.dtype == dtype
    assert_same(out, loops.spread_runs(runs, per_run, ROWS).astype(dtype))


@pytest.mark.parametrize("sizes", [[1, 5, 2**11, 2**11 + 1, 2**22 + 1], [BAD, 9, BAD]])
def test_group(sizes, run):
    rng = np.random.default_rng(0)
    ids = [
        rng.choice([-BAD, -1, 0, size - 1, size, *rng.integers(0, size, 30)], 70 + k)
        for k, size in enumerate(sizes)
    ]
    labels = [rng.integers(-BAD, BAD, len(each)) for each in ids]
    results = run(lambda *args: group(*args, sizes), ids, labels, kernels=["sort_each_table"])
    for groups, own_ids, own_labels, size in zip(
        jax.device_get(results), ids, labels, sizes, strict=True
    ):
        distinct = sorted({id_ for id_ in own_ids if 0 <= id_ < size})
        assert groups.ids.tolist() == distinct + [-1] * (len(groups.ids) - len(distinct))
        assert groups.bounds[0] == 0
        for id_, start, end in zip(groups.ids, groups.bounds, groups.bounds[1:], strict=False):
            assert_same(groups.labels[start:end], own_labels[(own_ids == id_) & (id_ >= 0)])


@pytest.mark.parametrize("size", [1, 2, 5000])
def test_sorted_by(size, run):
    keys = np.random.default_rng(0).integers(0, size + 1, 300)
    order, bounds = run(lambda keys: sorted_by(keys, size), keys, kernels=["sort_each_table"])
    assert_same(order, np.argsort(keys, kind="stable"))
    assert_same(bounds, np.searchsorted(np.sort(keys), np.arange(size + 1)))


def test_one_sort_serves_all_tables():
    ids = [jnp.zeros(9 + k, jnp.int32) for k in range(5)]
    with named_form("portable"):
        assert (
            jax.jit(lambda: group(ids, ids, [7] * 5)).lower().as_text().count("stablehlo.sort") == 1
        )


def with_reductions(id_, total, rows, shared):
    (table, counts, _, scales), (factor, columns) = rows, shared
    step = total * factor / (1 + abs(total).max() + (total * table).sum() ** 2) + columns * scales
    return [table + step, counts + id_, total, step, step.min()]


def untranslatable(id_, total, rows, shared):
    return with_reductions(id_, jnp.flip(total), rows, shared)


@pytest.mark.parametrize(
    ("rule", "row_shape", "dtype", "kernels"),
    [
        (with_reductions, (21,), jnp.float32, ["update_each_row"]),
        (with_reductions, (), jnp.bfloat16, ["update_each_row"]),
        (untranslatable, (2, 4), jnp.float32, ["sum_each_run"] * 2 + ["update_each_row"] * 2),
    ],
)
def test_update_rows(rule, row_shape, dtype, kernels, run):
    rng = np.random.default_rng(0)
    values = whole_numbers(rng, 5, *row_shape) + 5
    values[1], values[2] = -values[0], 0
    # Sums that cancel, that are all zeros, whose weight is zero, and a slot in between with no id.
    ids, bounds = np.int32([4, 9, 0, 2, -1, 22, -1]), np.int32([0, 2, 3, 4, 7, 8, 9, 9])
    runs = Runs(
        np.int32([0, 1, 2, 3, 3, 4, 4, 0, 4]), np.float32([1, 1, 1, 0, 2, 1, 1, 1, 1]), bounds
    )
    table = whole_numbers(rng, ROWS, *row_shape)
    tables = [table, np.arange(ROWS, dtype=np.int32), table.astype(dtype), whole_numbers(rng, ROWS)]
    shared = [np.float32(0.5), whole_numbers(rng, *row_shape)]

    def fn(sums, tables, shared, skip_all):
        writes = ["set", "set", "add"]
        return update_rows(rule, sums, tables, writes, shared, skip_all=skip_all, skip_zeros=True)

    expected = [table.copy() for table in tables[:3]]
    per_slot = [np.zeros((len(ids), *shape), "f") for shape in (row_shape, ())]
    totals = loops.sum_runs(runs, values, "add", False)
    for slot in (0, 3, 5):
        id_ = ids[slot]
        results = rule(id_, totals[slot], [table[id_] for table in tables], shared)
        expected[0][id_], expected[1][id_], step, per_slot[0][slot], per_slot[1][slot] = results
        expected[2][id_] += np.asarray(step, dtype)
    args = RowSums(ids, runs, values), tables, shared
    done = run(fn, *args, False, kernels=kernels)
    assert_close((done.tables, done.per_slot), (expected, per_slot))
    assert_same(done.ids, [4, -1, -1, 2, -1, 22, -1])
    skipped = run(fn, *args, True, kernels=kernels)
    assert_same((skipped.tables, skipped.ids), (tables[:3], np.full(7, -1)))


def every_operation(id_, x, rows, shared):
    (y,), n = rows, lax.bitcast_convert_type(x, jnp.uint32)
    signed, column = n.astype(jnp.int32), jnp.arange(x.size, dtype=jnp.uint32)
    exact = [
        *(x + y, x - y, x * y, -x, abs(x), jnp.sign(x), jnp.floor(x), jnp.ceil(x), jnp.square(x)),
        *(jnp.maximum(x, y), jnp.minimum(x, y), lax.clamp(-1.0, x, 2.0), jnp.isfinite(x), x**0),
        *(
            x == y,
            x != y,
            x < y,
            x <= y,
            x > y,
            x >= y,
            (x > 0) ^ (y > 0),
            ~(x > 0),
            x.astype(bool),
        ),
        *(n + column, n * n, -n, n >> column * 3, n << column * 3, n & column, n | 5, n ^ 7, ~n),
        *(n < 2**30, signed < 9, jnp.maximum(n, 9), jnp.minimum(signed, id_), signed - id_),
        *(
            x.astype(jnp.int32),
            x.astype(jnp.uint32),
            n.astype(jnp.float32),
            signed.astype(jnp.float32),
        ),
        *(x.astype(jnp.bfloat16), x.astype(jnp.float16), (x > 0).astype(jnp.float32)),
        lax.select_n((column & 1).astype(jnp.int32) * 2, x, -x, y),
        *(
            x.max(),
            y.min(),
            (x > 2).any(),
            (y > -9).all(),
            (y > 3).max(),
            n.sum(),
            jnp.full_like(x, y.max()),
        ),
    ]
    one = abs(y).max() / 4
    rounded = [x / y, x / one, x**3, x**-2, jnp.sqrt(x), lax.rsqrt(x), y.sum(), y.prod()]
    return (
        exact
        + rounded
        + [f(one) for f in (jnp.exp, jnp.exp2, jnp.log, jnp.sin, jnp.cos)]
        + [one**one]
    )


def test_kernels_compute_what_xla_does():
    special = [
        np.nan,
        np.inf,
        -np.inf,
        0,
        1,
        -1,
        2.5,
        -2.5,
        3e9,
        -3e9,
        1.00390625,
        1.01171875,
        1e-7,
    ]
    x = np.float32([special, np.linspace(-2, 2, 13)])
    args = RowSums(np.int32([1, 0]), None, x), [whole_numbers(np.random.default_rng(0), 2, 13)]

    def fn(*args):
        return update_rows(every_operation, *args, [], skip_all=jnp.array(False), skip_zeros=False)

    results = {}
    for form in ("inline", "kernel"):
        with named_form(form), jax.default_device(jax.devices("cpu")[0]):
            lowered = jax.jit(fn).lower(*args)
            results[form] = lowered.compile()(*args).per_slot
    assert kernels_in(lowered) == ["update_each_row"]
    assert_same(results["kernel"][:-14], results["inline"][:-14])
    assert_close(results["kernel"][-14:], results["inline"][-14:])
