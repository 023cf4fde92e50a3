"""A move as a JAX primitive, which picks its form when it is lowered.

Each move has a portable form in plain XLA, and a form that calls kernels on a CPU. Only the
lowering knows the platform, whether the program is for export, and whether a mesh that was
invisible while tracing splits the operands.
"""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.interpreters import partial_eval as pe

from jaxroute._core.arrays import PyTree, is_static
from jaxroute._mesh.sharding import axes_of, may_be_split, vary_together

KERNEL_FLOATS = frozenset(map(np.dtype, (jnp.float32, jnp.bfloat16, jnp.float16)))

named_form = jax.make_user_context(None)
"""`with named_form(name)` overrides the choice by size, for tests. jit's caches are keyed on it.

The names are "inline" (as for small inputs), "portable" (as on GPUs) and "kernel". Routing also has
"ragged" (as on TPUs) and "tiled" (as for heavy branches).
"""


def may_use_kernel(operands: PyTree, is_worthwhile: Callable[[], bool]) -> bool:
    """Whether to leave the choice to the lowering, rather than trace the portable form now."""
    leaves = jax.tree.leaves(operands)
    sizes = [size for x in leaves for size in x.shape]
    if not is_static(*sizes) or not all(0 < size < 2**31 for size in sizes):
        return False
    if may_be_split(leaves) or any(any(axes_of(x)) for x in leaves):
        return False
    return counts_as_large(is_worthwhile())


def counts_as_large(by_size: bool) -> bool:
    """`by_size`, unless a form has been named."""
    return by_size if named_form.value is None else named_form.value != "inline"


def tile_rows(by_size: int) -> int:
    """`by_size`, or if a form has been named so few that a test's rows take several tiles."""
    return by_size if named_form.value is None else min(by_size, 3)


def _can_call_kernels(context: Any) -> bool:
    """Whether this process will run the program, and XLA won't partition this part of it."""
    module, axes = context.module_context, context.module_context.axis_context
    if module.lowering_parameters.for_export or named_form.value == "portable":
        return False
    if hasattr(axes, "manual_axes"):
        is_whole = all(n == 1 or name in axes.manual_axes for name, n in axes.mesh.shape.items())
    else:
        is_whole = axes.num_devices == 1
    if not is_whole:
        return False
    from jaxroute._cpu.compiling import has_kernels

    return has_kernels()


def run_by_compiling(primitive: Primitive) -> None:
    """Gives a primitive its eager rule."""
    jitted = jax.jit(lambda params, *xs: primitive.bind(*xs, **dict(params)), static_argnums=0)

    def run_eagerly(*xs: Any, **params: Any) -> Any:
        with jax.disable_jit(False):
            return jitted(tuple(params.items()), *xs)

    primitive.def_impl(run_eagerly)


def _replacing(fn: Callable[..., Any], xs: Sequence[Any], values: dict[int, Any]) -> Any:
    return fn(*(values.get(k, x) for k, x in enumerate(xs)))


def batch_by_running(flat_fn: Callable[..., Any], xs: Sequence[Any], axes: Sequence[Any]) -> Any:
    """A batching rule that vmaps plain code."""
    # vmap refuses an unmapped argument that is split along the mesh axis of its own lanes.
    own = {k: x for k, x in enumerate(xs) if axes[k] is not None}
    results = jax.vmap(partial(_replacing, flat_fn, xs), ({k: axes[k] for k in own},))(own)
    return results, [0] * len(results)


def new_primitive(name: str, flat_fn: Callable[..., Sequence[Any]]) -> Primitive:
    """A primitive that does what `flat_fn` does, under every transform."""
    primitive = Primitive(name)
    primitive.multiple_results = True

    def batch(xs: Any, axes: Any, **params: Any) -> Any:
        return batch_by_running(partial(flat_fn, **params), xs, axes)

    def differentiate(xs: Any, tangents: Any, **params: Any) -> Any:
        moving = {k: t for k, t in enumerate(tangents) if not isinstance(t, ad.Zero)}
        of_moving = partial(_replacing, partial(flat_fn, **params), xs)
        return jax.jvp(of_moving, ({k: xs[k] for k in moving},), (moving,))

    run_by_compiling(primitive)
    mlir.register_lowering(primitive, mlir.lower_fun(flat_fn))
    batching.primitive_batchers[primitive] = batch
    ad.primitive_jvps[primitive] = differentiate
    return primitive


def prune_with(primitive: Primitive, rule: Callable[[list[bool], Any], Any]) -> None:
    """Where only some results are read, `rule(is_read, eqn)` gives (inputs needed, new eqn)."""

    def prune(is_read: list[bool], *arguments: Any) -> Any:
        # JAX releases differ in what they pass before the equation.
        eqn = arguments[-1]
        return rule(is_read, eqn) if any(is_read) else ([False] * len(eqn.invars), None)

    pe.dce_rules[primitive] = prune


@dataclasses.dataclass(frozen=True)
class Call:
    """The static part of one use of a move. A result that nothing reads has the type None."""

    operands: Any
    results: Any
    result_types: tuple[jax.ShapeDtypeStruct | None, ...]
    options: tuple[tuple[str, Any], ...]

    def run(self, form: Callable[..., PyTree], leaves: Sequence[Any]) -> list[Any]:
        """Runs a form on flat operands, and returns the results that are read."""
        types = self.results.unflatten(self.result_types)
        results = form(*self.operands.unflatten(leaves), result_types=types, **dict(self.options))
        pairs = zip(self.results.flatten_up_to(results), self.result_types, strict=True)
        return [result for result, wanted in pairs if wanted is not None]


class Move:
    """A primitive with two forms, each a `form(*operands, result_types, **options)` of pytrees.

    `on_mesh` is for operands that Explicit axes split, on any platform. vmap and most derivatives
    turn a move into its portable form.
    """

    def __init__(
        self,
        name: str,
        portable: Callable[..., PyTree],
        on_cpu: Callable[..., PyTree] | None = None,
        on_mesh: Callable[..., PyTree] | None = None,
    ) -> None:
        self.primitive = new_primitive(name, lambda *xs, call: call.run(portable, xs))

        def lower(context: Any, *xs: Any, call: Call) -> Any:
            form = on_mesh or (on_cpu if on_cpu and _can_call_kernels(context) else portable)
            return mlir.lower_fun(lambda *xs: call.run(form, xs))(context, *xs)

        self.primitive.def_abstract_eval(_result_types)
        mlir.register_lowering(self.primitive, lower, platform=None if on_mesh else "cpu")
        prune_with(self.primitive, _drop_unread_results)

    def __call__(self, *operands: PyTree, result_types: PyTree, **options: Any) -> PyTree:
        leaves, structure = jax.tree.flatten(vary_together(operands))
        types, results = jax.tree.flatten(result_types)
        call = Call(structure, results, tuple(types), tuple(options.items()))
        return results.unflatten(self.primitive.bind(*leaves, call=call))


def _result_types(like: Any, *_: Any, call: Call) -> list[Any]:
    unsplit = like.sharding.update(spec=jax.P())
    return [
        like.update(
            shape=result.shape,
            dtype=result.dtype,
            weak_type=False,
            sharding=result.sharding or unsplit,
        )
        for result in call.result_types
        if result is not None
    ]


def _drop_unread_results(is_read: list[bool], eqn: Any) -> tuple[list[bool], Any]:
    call, flags = eqn.params["call"], iter(is_read)
    types = tuple(t if t is not None and next(flags) else None for t in call.result_types)
    return [True] * len(eqn.invars), eqn.replace(
        outvars=[var for var, read in zip(eqn.outvars, is_read, strict=True) if read],
        params={"call": dataclasses.replace(call, result_types=types)},
    )
