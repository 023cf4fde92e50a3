"""Code that was traced for a mesh, as one device runs it on its own rows.

A loop whose length differs between devices must hold no collective. But JAX sums the gradient of
a shared parameter over the devices wherever it is used. Here each keeps its own part of that sum.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import AxisType, NamedSharding

from jaxroute._core.jaxprs import Equation, Jaxpr, all_equations, rewrite_bodies, walk
from jaxroute._mesh.sharding import vary_along

_CHANGES_OF_VARIATION = {"pvary", "psum_invariant"}


def collective_axes(jaxpr: Jaxpr) -> frozenset[Any]:
    """The named axes along which the code itself communicates."""
    names = [
        eqn.params.get("axis_name", eqn.params.get("axes"))
        for eqn in all_equations(jaxpr)
        if eqn.primitive.name not in ("pvary", "axis_index")
    ]
    return frozenset(name for name in jax.tree.leaves(names) if not isinstance(name, int))


def needs_its_caller(jaxpr: Jaxpr) -> bool:
    """Whether it reads a Ref or names an axis of vmap, which a primitive's lowering can't reach."""
    names = {getattr(effect, "name", None) for effect in jaxpr.effects} | collective_axes(jaxpr)
    is_ref = (hasattr(var.aval, "inner_aval") for var in jaxpr.invars)
    return any(is_ref) or bool(names - {None, *jax.sharding.get_abstract_mesh().manual_axes})


def _local_mesh(mesh: Any, axes: frozenset[str]) -> Any:
    if mesh is None or mesh.empty:
        return jax.sharding.get_abstract_mesh()
    return mesh.abstract_mesh.update_axis_types(dict.fromkeys(axes, AxisType.Manual))


def _local_sharding(sharding: NamedSharding, axes: frozenset[str]) -> NamedSharding:
    def others(names: Any) -> Any:
        if not isinstance(names, tuple | str):
            return names
        return tuple(name for name in jax.tree.leaves(names) if name not in axes) or None

    spec = jax.P(*map(others, sharding.spec.partitions))
    return NamedSharding(_local_mesh(sharding.mesh, axes), spec)


def local_type(aval: Any, axes: frozenset[str]) -> Any:
    """The type of a device's own copy."""
    if not axes or not hasattr(aval, "manual_axis_type"):
        return aval
    variation = aval.manual_axis_type.update(varying=aval.manual_axis_type.varying | axes)
    return aval.update(sharding=_local_sharding(aval.sharding, axes), manual_axis_type=variation)


def run_locally(jaxpr: Jaxpr, axes: frozenset[str]) -> Callable[..., list[Any]]:
    """The jaxpr as a function of values that all vary along `axes`. It has no derivative."""
    if not axes:
        return lambda *args: walk(jaxpr, args)

    def run(jaxpr: Jaxpr, *args: Any) -> list[Any]:
        return vary_along(axes, walk(jaxpr, args, apply))

    def retrace(body: Jaxpr) -> Jaxpr:
        types = [local_type(var.aval, axes) for var in body.invars]
        return jax.make_jaxpr(lambda *args: run(body, *args))(*types)

    def apply(eqn: Equation, operands: list[Any]) -> list[Any]:
        operands, primitive = vary_along(axes, operands), eqn.primitive
        params: dict[str, Any] = {
            name: _local_sharding(param, axes) if isinstance(param, NamedSharding) else param
            for name, param in eqn.params.items()
        }
        if primitive.name in _CHANGES_OF_VARIATION:
            params["axes"] = tuple(name for name in params["axes"] if name not in axes)
            if not params["axes"]:
                return operands
        with eqn.ctx.manager:
            mesh = jax.sharding.get_abstract_mesh()
        with jax.sharding.use_abstract_mesh(_local_mesh(mesh, axes)):
            params = primitive.get_bind_params(rewrite_bodies(params, retrace))
            results = primitive.bind(*operands, **params)
        return list(results) if primitive.multiple_results else [results]

    return lambda *args: run(jaxpr, *args)
