"""What ops need to know of Explicit mesh axes and of `shard_map`."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from jaxroute._core.arrays import PyTree

AxisNames = tuple[str, ...]


def _type_of(x: Any) -> Any:
    return x if isinstance(x, jax.core.ShapedArray) else jax.typeof(x)


def mesh_of(x: Any) -> Any:
    """The abstract mesh that `x` lives on."""
    return _type_of(x).sharding.mesh


def flat_axes(axes: Iterable[AxisNames]) -> AxisNames:
    """All the names, in order."""
    return tuple(name for names in axes for name in names)


def spec_of(axes: Iterable[AxisNames]) -> PartitionSpec:
    """With these names for each array axis."""
    return PartitionSpec(*(names or None for names in axes))


def on_each_device(
    mesh: Any, names: Iterable[str], fn: Callable[..., Any], takes: tuple[Any, ...], gives: Any
) -> Callable[..., Any]:
    """`shard_map` along the named axes, which first splits each argument as its spec says.

    Splits along other Explicit axes stay.
    """
    names = frozenset(names)

    def placed(spec: PartitionSpec, x: Any) -> Any:
        wanted = zip(_padded_axes(spec, x.ndim), axes_of(x), strict=True)
        axes = [
            (*(n for n in new if n in mesh.explicit_axes), *(n for n in old if n not in names))
            for new, old in wanted
        ]
        return jax.sharding.reshard(x, NamedSharding(mesh, spec_of(axes)))

    def run(*args: Any) -> Any:
        if not names.isdisjoint(mesh.explicit_axes):
            args = tuple(
                jax.tree.map(partial(placed, s), x) for s, x in zip(takes, args, strict=True)
            )
        return jax.shard_map(fn, mesh=mesh, in_specs=takes, out_specs=gives, axis_names=names)(
            *args
        )

    return run


def _padded_axes(spec: PartitionSpec, rank: int) -> tuple[AxisNames, ...]:
    padded = [*spec.partitions, *[None] * rank][:rank]
    return tuple(
        names if isinstance(names, tuple) else (names,) if names else () for names in padded
    )


def axes_of(x: Any) -> tuple[AxisNames, ...]:
    """The Explicit mesh axes that each array axis of `x` is split over."""
    return _padded_axes(_type_of(x).sharding.spec, x.ndim)


def most_split(arrays: Iterable[Any]) -> Any:
    """The first of those that the most Explicit axes split."""
    return max(arrays, key=lambda x: len(flat_axes(axes_of(x))))


def leading_axes(tree: PyTree, rank: int) -> tuple[AxisNames, ...]:
    """The split of the first `rank` axes, of the leaf that has them split the most."""
    splits = (axes_of(x)[:rank] for x in jax.tree.leaves(tree))
    return max(splits, key=lambda axes: len(flat_axes(axes)), default=((),) * rank)


def may_be_split(tree: PyTree) -> bool:
    """Whether any leaf lives on a mesh with several devices that `shard_map` hasn't taken apart."""
    meshes = [mesh_of(x) for x in jax.tree.leaves(tree)]
    return any(
        mesh.shape[name] > 1
        for mesh in (jax.sharding.get_abstract_mesh(), *meshes)
        for name in (*mesh.auto_axes, *mesh.explicit_axes)
    )


def device_count(mesh: Any, axes: Iterable[str]) -> int:
    """The number of devices along these axes."""
    return math.prod(mesh.shape[name] for name in axes)


def shard_count(x: Any, axis: int) -> int:
    """Into how many pieces Explicit mesh axes split that axis of `x`."""
    return device_count(mesh_of(x), axes_of(x)[axis])


def sharding_for(axes: tuple[AxisNames, ...], *operands: Any) -> NamedSharding | None:
    """The sharding with these axes on the operands' mesh, or None if it has no Explicit axes.

    A mesh axis can split only one array axis, so it stays with the first that names it.
    """
    meshes = (mesh_of(x) for x in jax.tree.leaves(operands))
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


def zeros_like(x: Any, dtype: Any = None, shape: Any = None) -> jax.Array:
    """`jnp.zeros_like` that keeps the sharding even where no mesh is set."""
    shape = x.shape if shape is None else shape
    axes = (*axes_of(x), *[()] * len(shape))[: len(shape)]
    zeros = jnp.zeros(shape, dtype or x.dtype, out_sharding=sharding_for(axes, x))
    return vary_together((zeros, x))[0]


def row_type(
    aval: Any, rank: int, varying: frozenset[str] = frozenset(), *, keeps_split: bool = False
) -> Any:
    """A type without its first `rank` axes, which also varies along the `varying` mesh axes."""
    axes = axes_of(aval)[rank:] if keeps_split else ()
    variation = aval.manual_axis_type.update(varying=aval.manual_axis_type.varying | varying)
    sharding = aval.sharding.update(spec=spec_of(axes))
    return aval.update(shape=aval.shape[rank:], sharding=sharding, manual_axis_type=variation)


def stacked_type(aval: Any, count: Any, like: Any = None) -> Any:
    """A type with a new first axis, which is split as that of `like` is."""
    axes = (() if like is None else axes_of(like)[0], *axes_of(aval))
    sharding = sharding_for(axes, like, aval) or aval.sharding.update(spec=PartitionSpec())
    return aval.update(shape=(count, *aval.shape), sharding=sharding)


def in_parts(x: jax.Array, axis: int) -> jax.Array:
    """With one more axis in front of that one, which counts its devices."""
    count, axes = shard_count(x, axis), axes_of(x)
    shape = (*x.shape[:axis], count, x.shape[axis] // count, *x.shape[axis + 1 :])
    split = (*axes[: axis + 1], (), *axes[axis + 1 :])
    return lax.reshape(x, shape, out_sharding=sharding_for(split, x))


def shard_as(x: Any, axes: tuple[AxisNames, ...], *operands: Any) -> Any:
    """Reshards `x` if it is split in another way. `operands` supply the mesh if `x` has none."""
    if axes_of(x) == axes:
        return x
    return jax.sharding.reshard(x, sharding_for(axes, x, *operands))


def shard_like(x: Any, like: Any) -> Any:
    """Splits `x` as `like` is split."""
    return shard_as(x, axes_of(like), like)


def without_reduced(x: Any) -> Any:
    """Drops a `reduced` marking. JAX's transpose of that leaves the gradient `unreduced`."""
    if not _type_of(x).sharding.spec.reduced:
        return x
    return jax.sharding.reshard(x, sharding_for(axes_of(x), x))


def without_lone_axes(tree: PyTree) -> PyTree:
    """Drops the splits along mesh axes of one device, which vmap takes for real ones."""

    def drop(x: Any) -> Any:
        sizes = mesh_of(x).shape
        return shard_as(x, tuple(tuple(n for n in names if sizes[n] > 1) for names in axes_of(x)))

    return jax.tree.map(drop, tree)


def replicate(tree: PyTree) -> PyTree:
    """Gathers every leaf that Explicit axes split."""
    return jax.tree.map(lambda x: shard_as(x, ((),) * x.ndim), tree)


def gathered(axes: AxisNames, tree: PyTree) -> PyTree:
    """Inside `shard_map`, the leaves of all devices along these axes, one after another."""
    return lax.all_gather(tree, axes, tiled=True, to="invarying") if axes else tree


def varying_axes(tree: PyTree) -> frozenset[str]:
    """The `shard_map` axes along which any leaf differs between devices."""
    return frozenset().union(*(_type_of(x).manual_axis_type.varying for x in jax.tree.leaves(tree)))


def vary_together(tree: PyTree) -> PyTree:
    """Inside `shard_map`, marks every leaf as varying wherever another one does.

    The cast transposes to the `psum` that a replicated argument's gradient needs, which JAX
    can't add on its own inside a custom rule.
    """
    return vary_along(varying_axes(tree), tree)


def vary_along(axes: frozenset[str], tree: PyTree) -> PyTree:
    """Marks every leaf as varying along these `shard_map` axes."""

    def vary(x: Any) -> Any:
        missing = tuple(sorted(axes - varying_axes(x)))
        return lax.pcast(x, missing, to="varying") if missing else x

    return jax.tree.map(vary, tree) if axes else tree


def on_any_device(flag: jax.Array, like: Any) -> jax.Array:
    """Whether `flag` is set on any of the devices that share `like`."""
    axes = tuple(sorted(varying_axes(flag) - varying_axes(like)))
    return lax.pmax(flag.astype(jnp.int32), axes) > 0 if axes else flag
