"""jaxroute's ops as Flax Linen modules."""

from jaxroute._core.flax_extra import require_flax

require_flax("linen")

from jaxroute.linen._embed import EmbedBag, EmbedID
from jaxroute.linen._experts import Experts
from jaxroute.linen._masked_rnn import MaskedRNN
from jaxroute.linen._stateless import Masking, Multiplex, SelectTable, Unstack

__all__ = [
    "EmbedBag",
    "EmbedID",
    "Experts",
    "MaskedRNN",
    "Masking",
    "Multiplex",
    "SelectTable",
    "Unstack",
]
