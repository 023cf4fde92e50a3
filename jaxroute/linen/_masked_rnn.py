"""A Linen recurrent layer for any mask."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import linen

from jaxroute._core.arrays import ArrayInput, PyTree, as_array
from jaxroute._layers.rnn import run_rnn
from jaxroute._mesh.sharding import replicate
from jaxroute.linen._row_module import row_module


class MaskedRNN(linen.Module):
    """`linen.RNN` on `jaxroute.masked_scan`: any mask works, and outputs are always in time order.

    Dropout in the cell is fresh for each row, step and call. Other changes of state, such as
    BatchNorm's, are refused.
    """

    cell: linen.RNNCellBase
    time_major: bool = False
    return_carry: bool = False
    reverse: bool = False
    masked_output: Literal["zero", "hold"] = "zero"

    def __call__(
        self,
        inputs: ArrayInput,
        *,
        mask: ArrayInput | None = None,
        seq_lengths: ArrayInput | None = None,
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
        apply, variables = row_module(self, cell), replicate(linen.meta.unbox(variables))
        carry, outputs = run_rnn(
            lambda number, carry, x: apply(variables, [number], carry, x),
            lambda shape: self.cell.initialize_carry(key, shape),
            feature_axes,
            inputs,
            mask=mask,
            seq_lengths=seq_lengths,
            initial_carry=initial_carry,
            time_major=self.time_major if time_major is None else time_major,
            keep_order=keep_order,
            reverse=self.reverse if reverse is None else reverse,
            masked_output=self.masked_output,
        )
        return (
            (carry, outputs)
            if (self.return_carry if return_carry is None else return_carry)
            else outputs
        )
