"""The calling convention of Flax's RNN, on top of `masked_scan`."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxroute._core.arrays import ArrayInput, PyTree, as_array, as_tree
from jaxroute._core.ids import as_integers
from jaxroute._core.row_functions import check_leading_axes
from jaxroute._layers.row_state import number_rows
from jaxroute._ops.masked_scan import as_mask, masked_scan


def run_rnn(
    cell: Callable[[jax.Array, PyTree, jax.Array], tuple[PyTree, PyTree]],
    initialize_carry: Callable[[tuple[int, ...]], PyTree],
    feature_axes: int,
    inputs: ArrayInput,
    *,
    mask: ArrayInput | None,
    seq_lengths: ArrayInput | None,
    initial_carry: PyTree,
    time_major: bool,
    keep_order: bool | None,
    **scan_options: Any,
) -> tuple[PyTree, PyTree]:
    """Returns `(carry, outputs)`. `cell(number, carry, x)` gets a different number at each step."""
    if keep_order is False:
        raise ValueError(
            "MaskedRNN: outputs are always in time order, so keep_order can't be False."
        )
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
    rank = len(steps) - 1
    if time_major:
        x, kept = jnp.moveaxis(x, 0, rank), jnp.moveaxis(kept, 0, rank)
    batch = list(kept.shape[:-1])
    if seq_lengths is not None:
        lengths = as_integers("MaskedRNN", "seq_lengths", seq_lengths)
        lengths = as_array("MaskedRNN", "seq_lengths", lengths).astype(jnp.int32)
        if list(lengths.shape) != batch:
            raise ValueError(
                f"MaskedRNN: seq_lengths has shape {lengths.shape}, but needs {batch}."
            )
        within = jax.lax.broadcasted_iota(jnp.int32, kept.shape, rank) < lengths[..., None]
        kept &= within
    if initial_carry is None:
        initial_carry = initialize_carry((*batch, *x.shape[rank + 1 :]))
    carry = as_tree("MaskedRNN", "initial_carry", initial_carry)
    check_leading_axes(
        "MaskedRNN", "initial_carry", carry, tuple(batch), "the batch shape of inputs"
    )

    carry, x, kept = jax.tree.map(
        lambda a: a.reshape(math.prod(batch), *a.shape[rank:]), (carry, x, kept)
    )
    xs = number_rows(kept.shape, x), x
    result = masked_scan(lambda c, step: cell(step[0], c, step[1]), carry, xs, kept, **scan_options)
    carry, ys = jax.tree.map(lambda a: a.reshape(*batch, *a.shape[1:]), result)
    return carry, jax.tree.map(lambda y: jnp.moveaxis(y, rank, 0), ys) if time_major else ys
