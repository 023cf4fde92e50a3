"""Moving a run's optimizer state to another layout, or to larger tables."""

from collections.abc import Mapping
from typing import Any, NoReturn

import jax
import jax.core
import jax.numpy as jnp
import optax
from jax.tree_util import keystr

from jaxroute._core.arrays import PyTree
from jaxroute._mesh.sharding import axes_of, partitioned
from jaxroute.sparse._state import DecayClock, LazyState, Product, own_parts
from jaxroute.sparse._tables import is_box

Path = tuple[str, ...]


def carry_over(tx: optax.GradientTransformation, params: PyTree, state: PyTree) -> PyTree:
    """Returns `tx.init(params)`, with all that `state` knows copied in.

    It moves a run from dense to sparse training and back, opens a checkpoint of an earlier format,
    and follows a table that gained rows at its end, whose new rows start fresh. A state with
    other fields or shapes, as another optimizer's has, is refused.

    Args:
      tx: The optimizer to go on with: `lazy(inner)`, `inner` itself or `rowwise_adagrad(...)`.
      params: The parameters as they are now.
      state: The old state, or the nested dicts and lists that Orbax restores it as.

    Example:
      >>> old = optax.adagrad(0.1, 5.0).init({"embedding": jnp.ones(2)})
      >>> new = carry_over(lazy(optax.adagrad(0.1, 1.0)), {"embedding": jnp.ones(3)}, old)
      >>> new[0].sum_of_squares["embedding"].tolist()
      [5.0, 5.0, 1.0]
    """
    return _carry(tx.init(params), state, ())


def _children(node: Any) -> tuple[dict[str, Any], Any]:
    """A node's children by name, whether they are keys, fields or positions."""
    pairs, structure = jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node)
    return {keystr(path, simple=True): child for path, child in pairs if path}, structure


def _is_empty(node: Any) -> bool:
    return not jax.tree.leaves(node)


def _refuse(path: Path, problem: str) -> NoReturn:
    raise ValueError(
        f"sparse.carry_over: {'/'.join(('state', *path))} {problem}. It must come from the same "
        "optimizer and parameters; only lazy, dtypes and rows at the end of a table may differ."
    )


def _carry(fresh: Any, old: Any, path: Path) -> Any:
    parts, _ = _children(old)
    # NNX leaves out an `inner_state` that holds no arrays.
    is_whole = "inner_state" in parts or _is_empty(own_parts(fresh).inner_state)
    if is_whole and {"inner_state"} < parts.keys() | {"inner_state"} <= set(LazyState._fields):
        old = parts.get("inner_state", {})
    else:
        parts = {}
    if isinstance(fresh, LazyState):
        step = fresh.rounding_step
        if step is not None and not _is_empty(parts.get("rounding_step")):
            step = _carry(step, parts["rounding_step"], (*path, "rounding_step"))
        decay = _carry_clocks(fresh.decay, parts.get("decay"), (*path, "decay"))
        return LazyState(_carry(fresh.inner_state, old, path), step, decay)
    if is_box(fresh) or jax.tree_util.all_leaves([fresh]):
        return jax.tree.map(lambda leaf: _carry_array(leaf, old, path), fresh)

    (children, structure), (old_children, _) = _children(fresh), _children(old)
    # Restored without a target, named tuples are dicts, and some leave their empty entries out.
    if hasattr(old, "_fields") and type(old).__name__ != type(fresh).__name__:
        _refuse(
            path, f"is a {type(old).__name__}, where this optimizer has a {type(fresh).__name__}"
        )
    for name in sorted(children.keys() ^ old_children.keys()):
        if not isinstance(old, Mapping) or not _is_empty((children | old_children)[name]):
            _refuse((*path, name), "is missing" if name in children else "has no place to go")
    if not old_children and not _is_empty(old):
        _refuse(path, "has no place to go")
    return structure.unflatten(
        _carry(child, old_children.get(name, {}), (*path, name)) for name, child in children.items()
    )


def _carry_clocks(fresh: Any, old: Any, path: Path) -> Any:
    if _is_empty(fresh) or _is_empty(old):
        return fresh
    (children, structure), (old_children, _) = _children(fresh), _children(old)
    if not isinstance(fresh, DecayClock):
        return structure.unflatten(
            _carry_clocks(child, old_children.get(name), (*path, name))
            for name, child in children.items()
        )
    # New rows owe nothing, so they start at the present.
    now = _carry(fresh.now, old_children.get("now"), (*path, "now"))
    stamps = Product(*map(jnp.full_like, fresh.at_last_touch, now))
    return _carry(DecayClock(now, stamps), old, path)


def _carry_array(fresh: Any, old: Any, path: Path) -> Any:
    # A Flax box is a node with one child, which a checkpoint calls "value".
    old = _children(old)[0].get("value", old)
    if not jax.tree_util.all_leaves([old]):
        _refuse(path, "is not one array")
    shape, wanted = jnp.shape(old), jnp.shape(fresh)
    if len(shape) != len(wanted) or shape[1:] != wanted[1:] or shape[:1] > wanted[:1]:
        _refuse(path, f"has shape {shape}, where this optimizer has {wanted}")
    if not isinstance(fresh, jax.Array):
        return old
    is_key = jnp.issubdtype(fresh.dtype, jax.dtypes.prng_key)
    # A copy, so that donating the new state leaves the old one alone.
    new = jnp.copy(old) if is_key else jnp.array(old, fresh.dtype)
    if shape != wanted:
        new = partitioned(lambda x, rows: x.at[: len(rows)].set(rows), axes_of(fresh), fresh, new)
    is_placed = not isinstance(fresh, jax.core.Tracer) and fresh.committed
    return jax.device_put(new, fresh.sharding) if is_placed else new
