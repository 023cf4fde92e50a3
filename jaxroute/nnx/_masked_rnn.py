"""An NNX recurrent layer for any mask."""

from functools import partial
from typing import Any, Literal

from flax import nnx

from jaxroute._core.arrays import ArrayInput, PyTree
from jaxroute._layers.rnn import run_rnn
from jaxroute._mesh.sharding import replicate
from jaxroute.nnx._row_module import RowModule


class MaskedRNN(nnx.Module):
    """`nnx.RNN` on `jaxroute.masked_scan`: any mask works, and outputs are always in time order.

    Dropout in the cell is fresh for each row, step and call. Other changes of state, such as
    BatchNorm's, are refused.
    """

    def __init__(
        self,
        cell: nnx.RNNCellBase,
        *,
        time_major: bool = False,
        return_carry: bool = False,
        reverse: bool = False,
        masked_output: Literal["zero", "hold"] = "zero",
    ) -> None:
        self.cell = cell
        self.time_major = time_major
        self.return_carry = return_carry
        self.reverse = reverse
        self.masked_output = masked_output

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
        rngs: nnx.Rngs | nnx.RngStream | None = None,
    ) -> Any:
        """Returns the outputs, or `(carry, outputs)`. `rngs` is for the cell's initial carry."""
        cell = RowModule("MaskedRNN", self.cell)
        carry, outputs = run_rnn(
            partial(cell, replicate(cell.state)),
            lambda shape: self.cell.initialize_carry(shape, nnx.Rngs(0) if rngs is None else rngs),
            self.cell.num_feature_axes,
            inputs,
            mask=mask,
            seq_lengths=seq_lengths,
            initial_carry=initial_carry,
            time_major=self.time_major if time_major is None else time_major,
            keep_order=keep_order,
            reverse=self.reverse if reverse is None else reverse,
            masked_output=self.masked_output,
        )
        cell.advance_streams()
        return (
            (carry, outputs)
            if (self.return_carry if return_carry is None else return_carry)
            else outputs
        )
