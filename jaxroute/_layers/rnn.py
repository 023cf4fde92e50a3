"""The calling convention of Flax's RNN, on top of `masked_scan`."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxroute._core.arrays import ArrayInput, PyTree, as_array, as_tree
from jaxroute._core.ids import as_integers
from jaxroute._core.row_functions import check_leading_axes
from jaxroute._layers.row_state import Numbers, number_rows
from jaxroute._mesh.devices import Devices
from jaxroute._ops.embed_id import embed_id
from jaxroute._ops.masked_scan import as_mask, as_segment_ids, masked_scan


def run_rnn(
    cell: Callable[[Numbers, PyTree, jax.Array], tuple[PyTree, PyTree]],
    initialize_carry: Callable[[tuple[int, ...]], PyTree],
    feature_axes: int,
    inputs: ArrayInput,
    *,
    mask: ArrayInput | None,
    seq_lengths: ArrayInput | None,
    segment_ids: ArrayInput | None,
    initial_carry: PyTree,
    time_major: bool,
    reverse: bool,
    keep_order: bool,
    **scan_options: Any,
) -> tuple[PyTree, PyTree]:
    """Returns `(carry, outputs)` of `cell(numbers, carry, x)`."""
    x = as_array("MaskedRNN", "inputs", inputs)
    steps = x.shape[: max(x.ndim - feature_axes, 0)]
    if not steps:
        raise ValueError(
            f"MaskedRNN: inputs has shape {x.shape}, but needs [*batch, time, *features]."
        )
    kept = jnp.ones(steps, bool) if mask is None else as_mask("MaskedRNN", mask)
    if kept.shape != steps:
        raise ValueError(
            f"MaskedRNN: mask has shape {kept.shape}, but the steps of inputs are {steps}."
        )
    segments = None if segment_ids is None else as_segment_ids("MaskedRNN", segment_ids, steps)
    rank = len(steps) - 1
    if time_major:
        x, kept, segments = jax.tree.map(lambda a: jnp.moveaxis(a, 0, rank), (x, kept, segments))
    batch = kept.shape[:-1]
    if seq_lengths is not None:
        kept &= _within_lengths(seq_lengths, kept.shape)
    if initial_carry is None:
        initial_carry = initialize_carry((*batch, *x.shape[rank + 1 :]))
    carry = as_tree("MaskedRNN", "initial_carry", initial_carry)
    check_leading_axes("MaskedRNN", "initial_carry", carry, batch, "the batch shape of inputs")

    carry, x, kept, segments = jax.tree.map(
        lambda a: a.reshape(math.prod(batch), *a.shape[rank:]), (carry, x, kept, segments)
    )
    carry, ys = masked_scan(
        lambda carry, step: cell(step[0], carry, step[1]),
        carry,
        (_number_steps(kept.shape, x, segments), x),
        kept,
        segment_ids=segments,
        reverse=reverse,
        **scan_options,
    )
    ys = _in_processing_order(ys, kept) if reverse and not keep_order and kept.size else ys
    carry, ys = jax.tree.map(lambda a: a.reshape(*batch, *a.shape[1:]), (carry, ys))
    return carry, jax.tree.map(lambda y: jnp.moveaxis(y, rank, 0), ys) if time_major else ys


def _within_lengths(seq_lengths: ArrayInput, steps: tuple[int, ...]) -> jax.Array:
    lengths = as_integers("MaskedRNN", "seq_lengths", seq_lengths)
    lengths = as_array("MaskedRNN", "seq_lengths", lengths).astype(jnp.int32)
    if lengths.shape != steps[:-1]:
        raise ValueError(
            f"MaskedRNN: seq_lengths has shape {lengths.shape}, but needs {list(steps[:-1])}."
        )
    return lax.broadcasted_iota(jnp.int32, steps, len(steps) - 1) < lengths[..., None]


def _number_steps(shape: tuple[int, ...], x: jax.Array, segments: jax.Array | None) -> Numbers:
    row = jnp.broadcast_to(number_rows(shape[:1], x)[:, None], shape)
    sequence = [row] if segments is None else [row, segments.astype(jnp.uint32)]
    return Numbers([number_rows(shape, x)], sequence)


@jax.jit
def _in_processing_order(ys: PyTree, kept: jax.Array) -> PyTree:
    """Mirrors each row from its first kept step to its last, so that padding stays in place."""

    def mirror(ys: PyTree, kept: jax.Array) -> PyTree:
        step = jnp.arange(kept.size, dtype=jnp.int32).reshape(kept.shape)
        first = step.min(1, keepdims=True, where=kept, initial=kept.size)
        last = step.max(1, keepdims=True, where=kept, initial=-1)
        source = jnp.where((first <= step) & (step <= last), first + last - step, step)
        return jax.tree.map(lambda y: embed_id(source, lax.collapse(y, 0, 2)), ys)

    devices = Devices.holding((ys, kept))
    return devices.on_each_device(mirror, *devices.place((ys, kept)))
