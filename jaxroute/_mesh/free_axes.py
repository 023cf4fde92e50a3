"""The mesh axes that an op may use for a split of its own."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import find_top_trace

from jaxroute._core.arrays import PyTree
from jaxroute._core.jaxprs import Jaxpr, all_equations
from jaxroute._mesh.sharding import AxisNames, device_count, mesh_of


def present_mesh(arrays: PyTree) -> Any:
    """The mesh that is set, or else that of the arrays. It may be empty."""
    meshes = [jax.sharding.get_abstract_mesh(), *map(mesh_of, jax.tree.leaves(arrays))]
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def free_explicit_axes(mesh: Any) -> AxisNames:
    """Those along which no vmap of the caller's is split."""
    taken = _axes_of_vmaps("explicit_mesh_axis")
    return tuple(name for name in mesh.explicit_axes if name not in taken)


def free_auto_axes(mesh: Any, jaxprs: Sequence[Jaxpr]) -> AxisNames:
    """Those that the row functions don't split along. None if the caller divides the work.

    Types don't say how arrays are split along Auto axes, but any split gives the right result.
    """
    if mesh.manual_axes or not mesh.auto_axes or _axes_of_vmaps("spmd_name"):
        return ()
    taken = set(jax.tree.leaves([list(_named_in(jaxpr)) for jaxpr in jaxprs]))
    return tuple(name for name in mesh.auto_axes if mesh.shape[name] > 1 and name not in taken)


def dividing(mesh: Any, names: Iterable[str], size: int) -> AxisNames:
    """As many of these axes as split `size` evenly, of which the first ones come first."""
    axes: AxisNames = ()
    for name in names:
        if size % device_count(mesh, (*axes, name)) == 0:
            axes = *axes, name
    return axes


def _axes_of_vmaps(kind: str) -> set[str]:
    # JAX refuses a second use of such an axis, and documents no way to ask for it.
    trace, names = find_top_trace(()), set()
    while trace is not None:
        names.update(getattr(getattr(trace, "axis_data", None), kind, None) or ())
        trace = getattr(trace, "parent_trace", None)
    return names


def _named_in(jaxpr: Jaxpr) -> Iterator[Any]:
    for eqn in all_equations(jaxpr):
        if eqn.primitive.name == "sharding_constraint":
            spec = getattr(eqn.params["sharding"], "spec", ())
            yield [names for names in spec if names is not jax.P.UNCONSTRAINED]
        elif eqn.primitive.name == "shard_map":
            yield list(eqn.params["newly_manual_axes"])
