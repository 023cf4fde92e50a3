"""jaxroute's ops as Flax NNX modules."""

from jaxroute._core.flax_extra import require_flax

require_flax("nnx")

from jaxroute.nnx._embed import EmbedID
from jaxroute.nnx._stateless import Masking, Multiplex, SelectTable, Unstack

__all__ = ["EmbedID", "Masking", "Multiplex", "SelectTable", "Unstack"]
