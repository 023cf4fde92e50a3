"""JAX ops that move data by index and send gradients back along the same route."""

from jaxroute._ops.embed_id import embed_id
from jaxroute._ops.masking import compute_mask, masking
from jaxroute._ops.multiplex import multiplex
from jaxroute._ops.select_table import select_table
from jaxroute._ops.stack import stack
from jaxroute._ops.unstack import unstack

__all__ = [
    "compute_mask",
    "embed_id",
    "masking",
    "multiplex",
    "select_table",
    "stack",
    "unstack",
]
