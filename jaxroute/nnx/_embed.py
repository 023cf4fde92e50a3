"""NNX modules that own an embedding table."""

from typing import Any

import jax
from flax import nnx

import jaxroute
from jaxroute._core.arrays import ArrayInput
from jaxroute._ops.embed_bag import Mode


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


class EmbedBag(EmbedID):
    """A table, as in `EmbedID`, that is read with `jaxroute.embed_bag`."""

    def __init__(
        self,
        num_embeddings: int,
        features: int,
        *,
        mode: Mode = "mean",
        include_last_offset: bool = False,
        ignore_label: int | None = None,
        rngs: nnx.Rngs,
        **embed_options: Any,
    ) -> None:
        super().__init__(
            num_embeddings, features, ignore_label=ignore_label, rngs=rngs, **embed_options
        )
        self.mode: Mode = mode
        self.include_last_offset = include_last_offset

    def __call__(  # pyright: ignore[reportIncompatibleMethodOverride]
        self,
        ids: ArrayInput,
        *,
        weights: ArrayInput | None = None,
        offsets: ArrayInput | None = None,
    ) -> jax.Array:
        """Looks up each bag and reduces it."""
        table = self.embedding[...]
        # Flax fills a missing dtype in with the table's, in which a sum of integers may not fit.
        dtype = None if self.dtype == table.dtype else self.dtype
        bags = jaxroute.embed_bag(
            ids,
            table,
            mode=self.mode,
            weights=weights,
            offsets=offsets,
            include_last_offset=self.include_last_offset,
            ignore_label=self.ignore_label,
            dtype=dtype,
        )
        return self.promote_dtype((bags,), dtype=bags.dtype, inexact=False)[0]
