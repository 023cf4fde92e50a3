"""What ops need to know of Explicit mesh axes and of `shard_map`."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from jaxroute._core.arrays import PyTree

AxisNames = tuple[str, ...]


def axes_of(x: Any) -> tuple[AxisNames, ...]:
    """The Explicit mesh axes that each array axis of `x` is split over."""
    spec = [*jax.typeof(x).sharding.spec.partitions, *[None] * x.ndim][: x.ndim]
    return tuple(names if isinstance(names, tuple) else (names,) if names else () for names in spec)


def may_be_split(tree: PyTree) -> bool:
    """Whether any leaf lives on a mesh with several devices that `shard_map` hasn't taken apart."""
    meshes = [jax.typeof(x).sharding.mesh for x in jax.tree.leaves(tree)]
    return any(
        mesh.shape[name] > 1
        for mesh in (jax.sharding.get_abstract_mesh(), *meshes)
        for name in (*mesh.auto_axes, *mesh.explicit_axes)
    )


def shard_count(x: Any, axis: int) -> int:
    """Into how many pieces Explicit mesh axes split that axis of `x`."""
    return math.prod(jax.typeof(x).sharding.mesh.shape[name] for name in axes_of(x)[axis])


def sharding_for(axes: tuple[AxisNames, ...], *operands: Any) -> NamedSharding | None:
    """The sharding with these axes on the operands' mesh, or None if it has no Explicit axes.

    A mesh axis can split only one array axis, so it stays with the first that names it.
    """
    meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(operands))
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None:
        return None
    spec, used = [], set()
    for names in axes:
        spec.append(tuple(name for name in names if name not in used) or None)
        used.update(names)
    return NamedSharding(mesh, PartitionSpec(*spec))


def partitioned(fn: Callable[..., Any], axes: tuple[AxisNames, ...], *operands: Any) -> Any:
    """Returns `fn(*operands)` split along `axes`, and leaves the communication to the compiler.

    Gathers, scatters and slices of split axes have no Explicit typing that survives transposition.
    """
    sharding = sharding_for(axes, *operands)
    is_split = any(any(axes_of(x)) for x in jax.tree.leaves(operands))
    # JAX can't transpose `auto_axes` inside a `shard_map`, so there it is used only if needed.
    if sharding is None or (sharding.mesh.manual_axes and not is_split):
        return fn(*operands)
    explicit = sharding.mesh.explicit_axes
    return jax.sharding.auto_axes(fn, axes=explicit, out_sharding=sharding)(*operands)


def zeros_like(x: Any, dtype: Any = None) -> jax.Array:
    """`jnp.zeros_like` that keeps the sharding even where no mesh is set."""
    zeros = jnp.zeros(x.shape, dtype or x.dtype, out_sharding=sharding_for(axes_of(x), x))
    return vary_together((zeros, x))[0]


def shard_as(x: Any, axes: tuple[AxisNames, ...], *operands: Any) -> Any:
    """Reshards `x` if it is split in another way. `operands` supply the mesh if `x` has none."""
    if axes_of(x) == axes:
        return x
    return jax.sharding.reshard(x, sharding_for(axes, x, *operands))


def shard_like(x: Any, like: Any) -> Any:
    """Splits `x` as `like` is split."""
    return shard_as(x, axes_of(like), like)


def replicate(tree: PyTree) -> PyTree:
    """Gathers every leaf that Explicit axes split."""
    return jax.tree.map(lambda x: shard_as(x, ((),) * x.ndim), tree)


def varying_axes(tree: PyTree) -> frozenset[str]:
    """The `shard_map` axes along which any leaf differs between devices."""
    return frozenset().union(
        *(jax.typeof(x).manual_axis_type.varying for x in jax.tree.leaves(tree))
    )


def vary_together(tree: PyTree) -> PyTree:
    """Inside `shard_map`, marks every leaf as varying wherever another one does.

    The cast transposes to the `psum` that a replicated argument's gradient needs, which JAX
    can't add on its own inside a custom rule.
    """
    axes = varying_axes(tree)

    def vary(x: Any) -> Any:
        missing = tuple(sorted(axes - varying_axes(x)))
        return lax.pcast(x, missing, to="varying") if missing else x

    return jax.tree.map(vary, tree) if axes else tree
