"""Every op under every transform, against its NumPy loop."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export
from jax.experimental import checkify
from jax.flatten_util import ravel_pytree
from jax.test_util import check_grads

import jaxroute
from jaxroute._core import derivatives
from jaxroute._core.jaxprs import all_equations
from jaxroute._primitives.forms import named_form
from tests.cases import BATCH, CASES, every_case, every_float64_case, inputs, loop_gradient, loss_of
from tests.helpers import assert_close, spec


def stacked(trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def cast(data, dtype):
    return jax.tree.map(lambda x: jnp.asarray(x, dtype), data)


@every_case
def test_eager_and_jit_match_the_loop(case):
    ids, data = inputs(case)
    expected, gradient = case.loop(ids, *data), loop_gradient(case, ids, data)
    for wrap in (lambda f: f, jax.jit):
        assert_close(wrap(case.op)(ids, *data), expected)
        assert_close(wrap(jax.grad(loss_of(case), 1))(ids, data), gradient)


@every_float64_case
@pytest.mark.thorough
def test_second_order_in_both_modes(case, x64):
    ids, data = inputs(case)
    fn = jax.jit(lambda data: jax.tree.map(jnp.sin, case.op(ids, *data)))
    check_grads(fn, (cast(data, jnp.float64),), order=2, modes=("fwd", "rev"), eps=1e-6)


@every_float64_case
@pytest.mark.thorough
def test_jacfwd_and_hessian(case, x64):
    ids, data = inputs(case)
    flat, unflatten = ravel_pytree(cast(data, jnp.float64))

    def loss(flat):
        return loss_of(case)(ids, unflatten(flat))

    def slope(flat):
        return ravel_pytree(loop_gradient(case, ids, unflatten(flat)))[0]

    assert_close(jax.jit(jax.jacfwd(loss))(flat), slope(flat))
    direction, step = np.random.default_rng(0).normal(size=flat.shape), 1e-3
    curvature = (slope(flat + step * direction) - slope(flat - step * direction)) / (2 * step)
    # A difference of differences is only good to about step**2 times the fourth derivative.
    assert_close(jax.jit(jax.hessian(loss))(flat) @ direction, curvature, 1e-3)


@every_case
@pytest.mark.parametrize("in_axes", [(0, None), (None, 0), (0, 0)], ids=["ids", "data", "both"])
@pytest.mark.thorough
def test_vmap_inside_and_outside_grad(case, in_axes):
    first, second = inputs(case, 0), inputs(case, 1)
    second = tuple(b if axis == 0 else a for a, b, axis in zip(first, second, in_axes, strict=True))
    args = [
        stacked([a, b]) if ax == 0 else a for a, b, ax in zip(first, second, in_axes, strict=True)
    ]

    def vmap(fn):
        return jax.vmap(fn, in_axes, axis_size=2)

    out, each, total = jax.jit(
        lambda ids, data: (
            vmap(lambda ids, data: case.op(ids, *data))(ids, data),
            vmap(jax.grad(loss_of(case), 1))(ids, data),
            jax.grad(lambda data: vmap(loss_of(case))(ids, data).sum())(data),
        )
    )(*args)
    assert_close(out, stacked([case.loop(ids, *data) for ids, data in (first, second)]))
    gradients = stacked([loop_gradient(case, *example) for example in (first, second)])
    assert_close(each, gradients)
    assert_close(total, gradients if in_axes[1] == 0 else jax.tree.map(sum, gradients))


@every_case
def test_scan_and_remat(case):
    (first, data), (second, _) = inputs(case, 0), inputs(case, 1)

    def loss(data):
        body = jax.checkpoint(lambda total, ids: (total + loss_of(case)(ids, data), None))
        return jax.lax.scan(body, 0.0, stacked([first, second]), length=2)[0]

    gradients = [loop_gradient(case, ids, data) for ids in (first, second)]
    assert_close(jax.jit(jax.grad(loss))(data), jax.tree.map(np.add, *gradients))


@every_case
@pytest.mark.thorough
def test_second_derivative_through_a_scan(case):
    ids, data = inputs(case)

    def scanned(data):
        def body(total, ids):
            return total + loss_of(case)(ids, data), None

        return jax.lax.scan(body, 0.0, stacked([ids, ids]), length=2)[0]

    def curvature(loss):
        return jax.jit(lambda data: jax.jvp(jax.grad(loss), (data,), (data,))[1])(data)

    assert_close(curvature(scanned), curvature(lambda data: 2 * loss_of(case)(ids, data)))


@pytest.mark.parametrize("case", [CASES["embed_id_kernel"], CASES["embed_bag_kernel"]])
def test_kernels_have_the_derivatives_that_xla_has(case):
    ids, data = inputs(case)

    def derivatives(data):
        loss = functools.partial(loss_of(case), ids)
        return jax.jacfwd(loss)(data), jax.hessian(loss)(data), jax.jacrev(jax.grad(loss))(data)

    with_kernels = jax.jit(derivatives)(data)
    with named_form("inline"):
        assert_close(with_kernels, jax.jit(derivatives)(data))


@every_case
def test_checkify_finds_nothing_in_good_input(case, standard_promotion):
    ids, data = inputs(case)
    checks = checkify.index_checks | checkify.float_checks
    error, out = jax.jit(checkify.checkify(case.op, checks))(ids, *data)
    assert error.get() is None
    assert_close(out, case.loop(ids, *data))


@every_case
def test_export_for_every_platform(case):
    ids, data = inputs(case)
    step = jax.jit(jax.value_and_grad(loss_of(case), 1))
    exported = export.export(step, platforms=("cpu", "cuda", "tpu"))(ids, data)
    _, gradient = export.deserialize(exported.serialize()).call(ids, data)
    assert_close(gradient, loop_gradient(case, ids, data))


@every_case
def test_export_with_a_symbolic_batch(case):
    ids, (rows, params) = inputs(case)
    (batch,) = export.symbolic_shape("batch")
    any_ids, any_rows = jax.tree.map(
        lambda x: spec((batch, *x.shape[1:]) if x.ndim else (), x.dtype), (ids, rows)
    )
    step = jax.jit(jax.value_and_grad(loss_of(case), 1))
    exported = export.export(step, platforms=("cpu", "cuda", "tpu"))(any_ids, (any_rows, params))
    ids, rows = jax.tree.map(lambda x: x[: BATCH - 3] if x.ndim else x, (ids, rows))
    assert_close(exported.call(ids, (rows, params))[1], loop_gradient(case, ids, (rows, params)))


@every_case
@pytest.mark.parametrize("disable_jit", [False, True])
@pytest.mark.thorough
def test_debug_nans_is_quiet_on_good_input(case, disable_jit):
    ids, data = inputs(case)
    with jax.debug_nans(True), jax.disable_jit(disable_jit):
        gradient = jax.grad(loss_of(case), 1)(ids, data)
    assert_close(gradient, loop_gradient(case, ids, data))


def test_debug_nans_blames_a_real_nan_on_its_own_line():
    case = CASES["embed_id"]
    ids, data = inputs(case)
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="encountered in log"):
        jax.jit(lambda ids: jnp.log(-abs(case.op(ids, *data)) - 1))(ids)


@every_case
def test_ops_name_their_scope(case, request):
    name = re.search("|".join(sorted(jaxroute.__all__, reverse=True)), request.node.callspec.id)[0]
    ids, data = inputs(case)
    equations = all_equations(jax.make_jaxpr(case.op)(ids, *data))
    scopes = {part for eqn in equations for part in str(eqn.source_info.name_stack).split("/")}
    assert (name in scopes) != (case is CASES["select_table_static"])


@every_case
def test_no_tracer_leaks(case):
    ids, data = inputs(case)
    with jax.checking_leaks():
        gradient = jax.eval_shape(jax.grad(loss_of(case), 1), ids, data)
    assert jax.tree.map(np.shape, gradient) == jax.tree.map(np.shape, data)


@every_case
def test_masked_arrays_are_refused(case):
    ids, data = inputs(case)
    if case in (CASES["select_table_static"], CASES["select_table_traced"]):
        pytest.skip("with a concrete index, the entry is returned as it is")
    if case is CASES["masking"]:
        case = case._replace(op=lambda _, x, __: jaxroute.masking(x))
    if case is CASES["multiplex_stacked"]:
        case = case._replace(op=lambda ids, x, _: jaxroute.multiplex(0, x))
    with pytest.raises(TypeError, match=r"masked array.*\.filled"):
        case.op(ids, *jax.tree.map(lambda x: np.ma.array(x, mask=True), data))


@every_case
def test_new_values_do_not_compile_again(case, caplog):
    ids, data = inputs(case, 0)
    step = jax.jit(jax.grad(loss_of(case), 1))
    with jax.log_compiles():
        step(ids, data)
        assert "Compiling" in caplog.text
        caplog.clear()
        step(*inputs(case, 1))
    assert "Compiling" not in caplog.text
    assert "callback" not in step.lower(ids, data).as_text()


@every_case
@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
@pytest.mark.thorough
def test_results_and_gradients_keep_the_dtype(case, dtype):
    ids, data = inputs(case)
    out, gradient = jax.jit(
        lambda ids, data: (case.op(ids, *data), jax.grad(loss_of(case), 1)(ids, data))
    )(ids, cast(data, dtype))
    assert {leaf.dtype for leaf in jax.tree.leaves((out, gradient))} == {jnp.dtype(dtype)}


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.core])
@pytest.mark.parametrize("dtype", [np.complex64, np.int8, np.bool_])
def test_data_that_is_not_real(name, dtype):
    case = CASES[name]
    ids, data = inputs(case)
    data = jax.tree.map(
        lambda x: (x * (3 + 1j if dtype is np.complex64 else 3)).astype(dtype), data
    )
    if name in ("masking", "stack") and (dtype is np.bool_ or (dtype, name) == (np.int8, "stack")):
        with pytest.raises(ValueError, match="cannot be held"):
            case.op(ids, *data)
        return
    out = jax.jit(case.op)(ids, *data)
    assert_close(out, case.loop(ids, *data))
    assert jax.tree.leaves(out)[0].dtype == dtype
    if dtype is np.complex64:
        check_grads(lambda data: case.op(ids, *data), (cast(data, dtype),), order=1, eps=0.25)


@every_case
def test_empty_batch(case):
    ids, (rows, params) = inputs(case)
    ids, rows = jax.tree.map(lambda x: x[:0] if x.ndim else x, (ids, rows))
    out, gradient = jax.jit(
        lambda ids, data: (case.op(ids, *data), jax.grad(loss_of(case), 1)(ids, data))
    )(ids, (rows, params))
    assert all(len(leaf) == 0 for leaf in jax.tree.leaves(out))
    assert_close(gradient, jax.tree.map(np.zeros_like, (rows, params)))


@pytest.mark.parametrize(
    "name", [name for name, case in CASES.items() if case.core and name != "select_table_static"]
)
def test_reverse_mode_runs_the_hand_written_rule(name, monkeypatch):
    """Doubling what each backward rule returns must double the gradient."""
    case = CASES[name]
    ids, data = inputs(case)
    monkeypatch.setattr(derivatives, "shard_like", lambda x, _: 2 * x)
    # Without jit, the altered rule neither comes from a cache nor stays in one.
    with jax.disable_jit():
        gradient = jax.grad(jax.checkpoint(loss_of(case)), 1)(ids, data)
    assert_close(gradient, jax.tree.map(lambda x: 2 * x, loop_gradient(case, ids, data)))


@pytest.mark.parametrize("name", [name for name in CASES if not name.startswith("switch_rows")])
def test_no_cpu_loop_is_compiled_for_a_tpu(name):
    case = CASES[name]
    ids, data = inputs(case)
    with named_form("kernel" if name == "route" else case.form):
        exported = export.export(jax.jit(jax.grad(loss_of(case), 1)), platforms=["tpu"])(ids, data)
    # masked_scan keeps its loop over time, forward and backward.
    assert exported.mlir_module().count("stablehlo.while") == 2 * (name == "masked_scan")
    assert ("ragged_dot" in exported.mlir_module()) == name.startswith("route")
