"""Id checking: an error for bad concrete ids, and a NaN row for bad traced ones."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.core
import jax.numpy as jnp
import numpy as np

from jaxroute._core.arrays import as_array, per_row, refuse_masked
from jaxroute._core.options import static_int

NOWHERE = -1
"""An index that names no row, so that a scatter drops it."""


class Selection(NamedTuple):
    """Where each position reads from. A position that is neither selected nor ignored is bad."""

    target: jax.Array
    """int32, and within range exactly where `selected`."""
    selected: jax.Array
    ignored: jax.Array

    def blank_unselected(self, rows: jax.Array) -> jax.Array:
        """Replaces ignored rows by zero and bad ones by NaN."""
        return blank_rows(rows, self.selected, self.ignored)


def blank_rows(rows: jax.Array, selected: jax.Array, ignored: jax.Array | np.bool_) -> jax.Array:
    """Keeps the selected rows. Of the others, ignored ones become zero and the rest NaN."""
    blank = bad_value_where(~(selected | ignored), rows.dtype)
    return jnp.where(per_row(selected, rows), rows, per_row(blank, rows))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Ids:
    """Ids in the caller's dtype. Ops classify them inside their jit, which costs no dispatch."""

    values: Any
    ignore_label: int | None = dataclasses.field(default=None, metadata={"static": True})
    from_end: bool = dataclasses.field(default=False, metadata={"static": True})

    def classify(self, size: int) -> Selection:
        """Classifies the ids against `size` rows."""
        values = jnp.asarray(self.values)
        limits = jnp.iinfo(values.dtype)
        target = values.astype(jnp.int32)
        fits = jnp.ones_like(values, bool)
        if limits.max > np.iinfo(np.int32).max:
            fits = (values >> 31) == 0
            if limits.min < 0:
                fits |= (values >> 31) == -1
        if self.from_end:
            target = jnp.where(target < 0, target + size, target)
        # A label that the dtype can't hold equals no id, although the cast of it might.
        if self.ignore_label is not None and limits.min <= self.ignore_label <= limits.max:
            ignored = values == np.asarray(self.ignore_label, values.dtype)
        else:
            ignored = jnp.zeros_like(values, bool)
        target = jnp.where(fits & ~ignored, target, NOWHERE)
        return Selection(target, (target >= 0) & (target < size), ignored)

    def row_index(self, size: int) -> jax.Array:
        """The ids as int32, with NOWHERE for ignored ones and a huge index for bad ones."""
        target, selected, ignored = self.classify(size)
        return jnp.where(selected | ignored, target, np.iinfo(np.int32).max)


def bad_value_where(bad: Any, dtype: np.dtype) -> jax.Array:
    """Zero, or where `bad`, NaN. A dtype without NaN gets `jnp.take`'s fill value."""
    if jnp.issubdtype(dtype, jnp.inexact):
        # Chosen as bits, no NaN exists unless an id is bad, so jax_debug_nans stays quiet.
        bits = jnp.where(bad, np.float32("nan").view(np.int32), np.int32(0))
        return jax.lax.bitcast_convert_type(bits, jnp.float32).astype(dtype)
    if jnp.issubdtype(dtype, jnp.integer):
        limits = jnp.iinfo(dtype)
        return jnp.where(bad, np.asarray(limits.min or limits.max, dtype), np.zeros((), dtype))
    return jnp.where(bad, jnp.ones((), dtype), jnp.zeros((), dtype))


def as_integers(op: str, name: str, ids: Any) -> Any:
    """Returns a JAX array or, with nothing narrowed yet, a NumPy array."""
    if not isinstance(ids, jax.Array) and type(ids) is not np.ndarray:
        refuse_masked(op, name, ids)
        ids = _from_python(op, name, ids)
    if jnp.issubdtype(ids.dtype, jnp.integer):
        return ids
    if isinstance(ids, np.ndarray) and (
        ids.size == 0 or (ids.dtype == object and all(map(_is_integer, ids.flat)))
    ):
        return ids if ids.size else ids.astype(np.int32)
    raise TypeError(
        f"{op}: {name} must have an integer dtype, got {ids.dtype}. "
        "Check the order of the arguments, and cast whole numbers with .astype(int)."
    )


def _is_integer(x: Any) -> bool:
    return isinstance(x, int | np.integer) and not isinstance(x, bool)


def _from_python(op: str, name: str, ids: Any) -> Any:
    leaves = jax.tree.leaves(ids)
    if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):

        def widen(leaf: Any) -> jax.Array:
            # In a narrow traced id's dtype, its concrete neighbours might not fit.
            leaf = as_integers(op, name, as_array(op, name, leaf))
            return leaf.astype(jnp.int32) if leaf.dtype.itemsize < 4 else leaf

        return as_array(op, name, jax.tree.map(widen, ids))
    try:
        host = np.asarray(ids)
    except ValueError:
        raise ValueError(
            f"{op}: the lists in {name} differ in length. Pad them to one length."
        ) from None
    # NumPy turns a mix of negative and very large integers into floats.
    if host.dtype.kind == "f" and all(map(_is_integer, leaves)):
        return np.asarray(ids, object)
    return host


def on_host(values: Any) -> np.ndarray:
    """Fetches concrete values, from other processes too, so that all raise the same error."""
    if isinstance(values, jax.Array) and not values.is_fully_addressable:
        from jax.experimental import multihost_utils

        return multihost_utils.process_allgather(values, tiled=True)
    return np.asarray(values)


def check_ids(
    op: str, ids: Any, size: int, ignore_label: Any = None, *, of: str, used: Any = True
) -> Ids:
    """Checks ids against `size` of the things named by `of`, as far as their values are known.

    Only where `used` is true does a bad id raise; elsewhere it is left to the traced rule.
    """
    if ignore_label is not None:
        ignore_label = static_int(op, "ignore_label", ignore_label)
    ids = as_integers(op, "ids", ids)
    if isinstance(size, int) and size > np.iinfo(np.int32).max:
        raise ValueError(f"{op}: {size} {of} are too many. The limit is 2**31 - 1.")
    if isinstance(ids, jax.core.Tracer):
        return Ids(ids, ignore_label)

    host = on_host(ids)
    # A symbolic size is only known at run time, where the traced rule takes over.
    limit = size if isinstance(size, int) else np.iinfo(np.int32).max
    ignored = np.zeros((), bool) if ignore_label is None else host == ignore_label
    outside = (host < 0) | (host >= limit)
    bad = np.asarray(outside & np.logical_not(ignored) & used)
    if bad.any():
        position = tuple(int(i) for i in np.unravel_index(bad.argmax(), bad.shape))
        where = f"ids[{', '.join(map(str, position))}]" if position else "ids"
        fix = (
            "If it marks padding, pass it as ignore_label."
            if ignore_label is None
            else f"Only ignore_label={ignore_label} may lie outside."
        )
        raise IndexError(
            f"{op}: {where} is {host[position]}, outside the range [0, {size}) "
            f"of the {size} {of}. {fix}"
        )
    if isinstance(ids, jax.Array):
        return Ids(ids, ignore_label)
    # jit would narrow a 64-bit label into a real id, so ignored ids get a label that fits.
    narrow = np.full(host.shape, np.iinfo(np.int32).max, np.int32)
    np.copyto(narrow, host, casting="unsafe", where=np.logical_not(outside))
    np.copyto(narrow, NOWHERE, where=ignored)
    return Ids(narrow, None if ignore_label is None else NOWHERE)


def check_index(op: str, index: Any, size: int, *, of: str) -> int | Ids:
    """Checks one Python-style index. A concrete one comes back as an int counted from the front."""
    if isinstance(index, jax.core.Tracer):
        if index.ndim:
            raise ValueError(
                f"{op}: index must be a scalar, got shape {index.shape}. "
                "To choose for each row, use jaxroute.multiplex."
            )
        return Ids(as_integers(op, "index", index), from_end=True)
    index = static_int(op, "index", index)
    if not -size <= index < size:
        raise IndexError(
            f"{op}: index is {index}, outside the range [{-size}, {size}) of the {size} {of}."
        )
    return index % size
