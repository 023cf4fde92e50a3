"""Selecting one entry of a list, tuple or dict."""

from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.core
import numpy as np

from jaxroute._core.arrays import PyTree, as_array, check_alike, refuse_masked
from jaxroute._core.ids import Ids, check_index
from jaxroute._ops.multiplex import choose


class MissingKeyError(KeyError, IndexError):
    """A bad index to jaxroute, and a missing key to Python."""

    __str__ = IndexError.__str__


def select_table(
    table: Sequence[PyTree] | Mapping[Any, PyTree], index: Hashable | jax.Array | np.ndarray
) -> PyTree:
    """Returns `table[index]`, itself any pytree. Every other entry gets zero gradients.

    With a static index the op compiles to nothing, the code behind other entries is never
    differentiated, and leaves that aren't arrays pass through. A traced index needs a list or
    tuple whose entries share structure, shapes and dtypes; out of range, it gives NaN.

    Args:
      table: A list, tuple or dict of pytrees.
      index: A position from 0, negative from the end, or a dict key.

    Example:
      >>> select_table({"image": 1.0, "text": (2.0, "en")}, "text")
      (2.0, 'en')
    """
    if isinstance(table, Mapping):
        key = _check_key(table, index)
    elif isinstance(table, Sequence) and not isinstance(table, str):
        key = check_index("select_table", index, len(table), of="entries")
    else:
        raise TypeError(
            f"select_table: table must be a list, tuple or dict, got {type(table).__name__}. "
            "To take rows of an array, use jaxroute.embed_id."
        )
    if not isinstance(key, Ids):
        # No rule can improve on this. JAX already leaves the other gradients as symbolic zeros, and
        # a rule would return a copy, in which a Flax module's state updates get lost.
        return table[key]
    if not table:
        raise ValueError("select_table: table is empty, so no index can select from it.")
    entries = jax.tree.map(partial(as_array, "select_table", "each leaf of table"), list(table))
    return _select_traced(key, entries)


def _check_key(table: Mapping[Any, PyTree], key: Any) -> Any:
    if isinstance(key, jax.core.Tracer):
        raise TypeError(
            "select_table: a dict needs a static key, but index is traced. "
            "Make index static, or put the entries in a list."
        )
    if isinstance(key, jax.Array | np.ndarray) and key.ndim == 0:
        refuse_masked("select_table", "index", key)
        key = key.item()
    if type(key).__hash__ is None or key not in table:
        raise MissingKeyError(f"select_table: index is {key!r}, but the keys are {list(table)}.")
    return key


@jax.jit
@jax.named_scope("select_table")
def _select_traced(index: Ids, entries: list[PyTree]) -> PyTree:
    check_alike("select_table", "table", entries)
    return jax.tree.map(partial(choose, index), *entries)
