"""jaxroute's ops as Flax NNX modules."""

from jaxroute._core.flax_extra import require_flax

require_flax("nnx")

from jaxroute.nnx._embed import EmbedBag, EmbedID
from jaxroute.nnx._experts import Experts
from jaxroute.nnx._masked_rnn import MaskedRNN
from jaxroute.nnx._sparse import sparse_value_and_grad
from jaxroute.nnx._stateless import Masking, Multiplex, SelectTable, Unstack

__all__ = [
    "EmbedBag",
    "EmbedID",
    "Experts",
    "MaskedRNN",
    "Masking",
    "Multiplex",
    "SelectTable",
    "Unstack",
    "sparse_value_and_grad",
]
