"""Code that was traced for a mesh, as one device runs it on its own rows.

A loop whose length differs between devices must hold no collective. But JAX sums the gradient of
a shared parameter over the devices wherever it is used. Here each keeps its own part of that sum.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax import lax
from jax.sharding import AxisType, NamedSharding

from jaxroute._core.jaxprs import Equation, Jaxpr, all_equations, rewrite_bodies, walk
from jaxroute._mesh.sharding import (
    AxisNames,
    axes_of,
    flat_axes,
    mesh_of,
    on_each_device,
    shard_as,
    spec_of,
    vary_along,
)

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
    manual = {*axes, *jax.sharding.get_abstract_mesh().manual_axes}
    return mesh.abstract_mesh.update_axis_types(dict.fromkeys(manual, AxisType.Manual))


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
        primitive = eqn.primitive
        params: dict[str, Any] = {
            name: _local_sharding(param, axes) if isinstance(param, NamedSharding) else param
            for name, param in eqn.params.items()
        }
        if primitive.name in _CHANGES_OF_VARIATION:
            params["axes"] = tuple(name for name in params["axes"] if name not in axes)
            if not params["axes"]:
                return vary_along(axes, operands)
        with eqn.ctx.manager:
            mesh = jax.sharding.get_abstract_mesh()
        with jax.sharding.use_abstract_mesh(_local_mesh(mesh, axes)):
            operands = vary_along(axes, operands)
            if primitive.name == "shard_map":
                return jax.shard_map(
                    partial(run, params["jaxpr"]),
                    in_specs=tuple(params["in_specs"]),
                    out_specs=list(params["out_specs"]),
                    axis_names=params["newly_manual_axes"],
                )(*operands)
            params = primitive.get_bind_params(rewrite_bodies(params, retrace))
            results = primitive.bind(*operands, **params)
            return vary_along(axes, list(results) if primitive.multiple_results else [results])

    return lambda *args: run(jaxpr, *args)


def run_lanes_locally(
    run: Callable[..., Any], lanes: tuple[AxisNames, ...], bounds: Any, operands: Any, types: Any
) -> list[jax.Array]:
    """`run(bounds, operands, types)` for each device's own lanes; see `over_groups`."""
    names = frozenset(flat_axes(lanes))

    def own_lanes(x: Any) -> tuple[AxisNames, ...]:
        return tuple(axes if x.shape[k] == bounds.shape[k] else () for k, axes in enumerate(lanes))

    def on_device(bounds: jax.Array, *operands: jax.Array) -> list[jax.Array]:
        local_types = [
            local_type(y, names).update(
                shape=(*map(min, y.shape, bounds.shape[:-1]), *y.shape[len(lanes) :])
            )
            for y in types
        ]
        results = run(*vary_along(names, (bounds, operands)), local_types)
        summed = [tuple(sorted(names - set(flat_axes(own_lanes(y))))) for y in types]
        return list(map(lax.psum, results, summed))

    takes = tuple(spec_of(own_lanes(x)) for x in (bounds, *operands))
    gives = [spec_of(own_lanes(y)) for y in types]
    results = on_each_device(mesh_of(bounds), names, on_device, takes, gives)(bounds, *operands)
    return [shard_as(y, axes_of(like)) for y, like in zip(results, types, strict=True)]
