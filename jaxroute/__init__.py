"""JAX ops that move data by index and send gradients back along the same route."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from jaxroute._ops.embed_bag import embed_bag
from jaxroute._ops.embed_id import embed_id
from jaxroute._ops.masked_scan import masked_scan
from jaxroute._ops.masking import compute_mask, masking
from jaxroute._ops.multiplex import multiplex
from jaxroute._ops.route import route
from jaxroute._ops.select_table import select_table
from jaxroute._ops.stack import stack
from jaxroute._ops.switch_rows import switch_rows
from jaxroute._ops.unstack import unstack

__all__ = [
    "compute_mask",
    "embed_bag",
    "embed_id",
    "masked_scan",
    "masking",
    "multiplex",
    "route",
    "select_table",
    "stack",
    "switch_rows",
    "unstack",
]

if TYPE_CHECKING:
    from jaxroute import linen as linen
    from jaxroute import nnx as nnx
    from jaxroute import sparse as sparse
else:

    def __getattr__(name: str) -> ModuleType:
        # These load optax or Flax, so they wait until they are used.
        if name in ("linen", "nnx", "sparse"):
            return importlib.import_module(f"jaxroute.{name}")
        raise AttributeError(f"module 'jaxroute' has no attribute {name!r}")
