"""A Linen recurrent layer for any mask."""

from collections.abc import Mapping
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import linen
from flax.core import FrozenDict

from jaxroute._core.arrays import ArrayInput, PyTree, as_array
from jaxroute._layers.rnn import run_rnn
from jaxroute._mesh.sharding import replicate
from jaxroute.linen._row_module import row_module


class MaskedRNN(linen.Module):
    """`linen.RNN` on `jaxroute.masked_scan`: any mask works, and `keep_order` defaults to True.

    Dropout in the cell is fresh for each row, step and call. A sequence keeps one mask over all its
    steps in the streams that `split_rngs` maps to False. Other changes of state, such as
    BatchNorm's, are refused.
    """

    cell: linen.RNNCellBase
    time_major: bool = False
    return_carry: bool = False
    reverse: bool = False
    masked_output: Literal["zero", "hold"] = "zero"
    keep_order: bool = True
    unroll: int | bool = 1
    split_rngs: Mapping[Any, bool] = FrozenDict()

    def __call__(
        self,
        inputs: ArrayInput,
        *,
        mask: ArrayInput | None = None,
        seq_lengths: ArrayInput | None = None,
        segment_ids: ArrayInput | None = None,
        initial_carry: PyTree = None,
        return_carry: bool | None = None,
        time_major: bool | None = None,
        reverse: bool | None = None,
        keep_order: bool | None = None,
        init_key: jax.Array | None = None,
    ) -> Any:
        """Returns the outputs, or `(carry, outputs)`. `init_key` is for the initial carry."""
        key, feature_axes = (
            jax.random.key(0) if init_key is None else init_key,
            self.cell.num_feature_axes,
        )
        if self.is_initializing():
            # A cell makes its parameters when first called, which can't be inside a scan.
            x = as_array("MaskedRNN", "inputs", inputs)
            row = jnp.zeros(x.shape[x.ndim - feature_axes :], x.dtype)
            self.cell(self.cell.initialize_carry(key, row.shape), row)  # pyright: ignore[reportCallIssue]
        cell, variables = self.cell.unbind()
        carry, outputs = run_rnn(
            partial(
                row_module(self, cell, self.split_rngs), replicate(linen.meta.unbox(variables))
            ),
            lambda shape: self.cell.initialize_carry(key, shape),
            feature_axes,
            inputs,
            mask=mask,
            seq_lengths=seq_lengths,
            segment_ids=segment_ids,
            initial_carry=initial_carry,
            time_major=self.time_major if time_major is None else time_major,
            keep_order=self.keep_order if keep_order is None else keep_order,
            reverse=self.reverse if reverse is None else reverse,
            masked_output=self.masked_output,
            unroll=self.unroll,
        )
        return (
            (carry, outputs)
            if (self.return_carry if return_carry is None else return_carry)
            else outputs
        )
