"""Choosing one candidate for each row."""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from jaxroute._core.arrays import (
    ArrayInput,
    PyTree,
    as_array,
    as_trees,
    check_alike,
    keep_rows,
    per_row,
)
from jaxroute._core.derivatives import with_rule
from jaxroute._core.ids import Ids, Selection, check_ids
from jaxroute._primitives.pick_rows import for_each_value, pick_rows


def multiplex(
    ids: ArrayInput,
    candidates: Sequence[PyTree] | jax.Array | np.ndarray,
    *,
    ignore_label: int | None = None,
) -> PyTree:
    """Takes each row from the candidate that its id names: `out[i] = candidates[ids[i]][i]`.

    A candidate's gradient is the cotangent on its own rows and zero elsewhere. Code that computed
    an unselected row can still turn that zero into NaN; `switch_rows` never runs such code. A bad
    id raises `IndexError` if it is concrete; traced, it gives a row of NaN and no gradient.

    Args:
      ids: Integers of shape `[batch]`, `[batch, 1]` or any longer prefix of a candidate's shape,
        or a scalar.
      candidates: Two or more arrays or pytrees that share structure, shapes and dtypes, or one
        array `[K, batch, ...]`. A sequence is never stacked.
      ignore_label: Any integer. Its rows are zero and send no gradient.

    Example:
      >>> multiplex([1, 0], [jnp.array([1, 2]), jnp.array([10, 20])]).tolist()
      [10, 2]
    """
    if isinstance(candidates, Sequence):
        candidates = as_trees("multiplex", "candidates", candidates)
        count, run = len(candidates), _multiplex_sequence
    else:
        candidates = as_array("multiplex", "candidates", candidates)
        count, run = candidates.shape[0] if candidates.ndim else 0, _multiplex_stacked
    if isinstance(count, int) and count < 2:
        raise ValueError(
            f"multiplex: got {count} candidates. Pass a sequence of two or more, "
            "or one array of shape [K, batch, ...] with K >= 2."
        )
    return run(check_ids("multiplex", ids, count, ignore_label, of="candidates"), candidates)


def _selection_for(ids: Ids, count: int, shape: tuple[int, ...]) -> Selection:
    selection, ids_shape = ids.classify(count), ids.values.shape
    if ids_shape == shape[: len(ids_shape)]:
        return selection
    if shape and ids_shape == (shape[0], 1):
        return Selection(*(part[:, 0] for part in selection))
    raise ValueError(
        f"multiplex: ids has shape {ids_shape}, but a candidate has shape {shape}. "
        "Give one id per row: ids must be [batch], [batch, 1] or a prefix of a candidate's shape."
    )


@jax.jit
@jax.named_scope("multiplex")
def _multiplex_sequence(ids: Ids, candidates: list[PyTree]) -> PyTree:
    check_alike("multiplex", "candidates", candidates)
    return jax.tree.map(partial(choose, ids), *candidates)


@jax.jit
def choose(ids: Ids, *candidates: jax.Array) -> jax.Array:
    """Multiplexes like arrays. The jit lets leaves of one shape share a trace."""
    selection = _selection_for(ids, len(candidates), candidates[0].shape)
    return with_rule(_forward, _backward, selection, candidates)


def _forward(selection: Selection, candidates: tuple[jax.Array, ...]) -> jax.Array:
    return selection.blank_unselected(pick_rows(selection.target, candidates))


def _backward(
    selection: Selection, candidates: tuple[jax.Array, ...], cotangent: jax.Array
) -> tuple[jax.Array, ...]:
    # Compared at full size, the ids fuse into each select instead of making K small kernels.
    target, cotangent = jnp.broadcast_arrays(for_each_value(selection.target, cotangent), cotangent)
    return tuple(keep_rows(target == k, cotangent) for k in range(len(candidates)))


@jax.jit
@jax.named_scope("multiplex")
def _multiplex_stacked(ids: Ids, candidates: jax.Array) -> jax.Array:
    selection = _selection_for(ids, candidates.shape[0], candidates.shape[1:])
    return with_rule(_stacked_forward, _stacked_backward, selection, candidates)


def _stacked_forward(selection: Selection, candidates: jax.Array) -> jax.Array:
    which = per_row(selection.target[None], candidates)
    rows = jnp.take_along_axis(candidates, which, axis=0, mode="clip")[0]
    return selection.blank_unselected(rows)


def _stacked_backward(
    selection: Selection, candidates: jax.Array, cotangent: jax.Array
) -> jax.Array:
    which = selection.target[None]
    own_rows = which == per_row(jnp.arange(candidates.shape[0], dtype=which.dtype), which)
    return keep_rows(own_rows, cotangent[None])
