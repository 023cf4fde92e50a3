"""An NNX recurrent layer for any mask."""

from functools import partial
from typing import Any, Literal

from flax import nnx

from jaxroute._core.arrays import ArrayInput, PyTree
from jaxroute._layers.rnn import run_rnn
from jaxroute._mesh.sharding import replicate
from jaxroute.nnx._row_module import RowModule


class MaskedRNN(nnx.Module):
    """`nnx.RNN` on `jaxroute.masked_scan`: any mask works, and `keep_order` defaults to True.

    Dropout in the cell is fresh for each row, step and call. A sequence keeps one mask over all its
    steps in the streams that `broadcast_rngs` names. Other changes of state, such as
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
        keep_order: bool = True,
        unroll: int | bool = 1,
        broadcast_rngs: nnx.filterlib.Filter = None,
    ) -> None:
        self.cell = cell
        self.time_major = time_major
        self.return_carry = return_carry
        self.reverse = reverse
        self.masked_output = masked_output
        self.keep_order = keep_order
        self.unroll = unroll
        self.broadcast_rngs = broadcast_rngs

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
        rngs: nnx.Rngs | nnx.RngStream | None = None,
    ) -> Any:
        """Returns the outputs, or `(carry, outputs)`. `rngs` is for the cell's initial carry."""
        cell = RowModule("MaskedRNN", self.cell, self.broadcast_rngs)
        carry, outputs = run_rnn(
            partial(cell, replicate(cell.state)),
            lambda shape: self.cell.initialize_carry(shape, nnx.Rngs(0) if rngs is None else rngs),
            self.cell.num_feature_axes,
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
        cell.advance_streams()
        return (
            (carry, outputs)
            if (self.return_carry if return_carry is None else return_carry)
            else outputs
        )
