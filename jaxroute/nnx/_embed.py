"""NNX modules that own an embedding table."""

from typing import Any

import jax
from flax import nnx

import jaxroute
from jaxroute._core.arrays import ArrayInput


class EmbedID(nnx.Embed):
    """`nnx.Embed` with `jaxroute.embed_id` as its lookup.

    It takes the same arguments plus `ignore_label`, draws the same initial values and loads the
    same checkpoints. Negative ids don't wrap.
    """

    def __init__(
        self,
        num_embeddings: int,
        features: int,
        *,
        ignore_label: int | None = None,
        rngs: nnx.Rngs,
        **embed_options: Any,
    ) -> None:
        super().__init__(num_embeddings, features, rngs=rngs, **embed_options)
        self.ignore_label = nnx.static(ignore_label)

    def __call__(self, inputs: ArrayInput, out_sharding: Any = None) -> jax.Array:
        """Looks up the ids in `inputs`."""
        rows = jaxroute.embed_id(
            inputs, self.embedding[...], ignore_label=self.ignore_label, dtype=self.dtype
        )
        (rows,) = self.promote_dtype((rows,), dtype=self.dtype, inexact=False)
        return rows if out_sharding is None else jax.sharding.reshard(rows, out_sharding)
