"""Linen modules that own an embedding table."""

from typing import cast

import jax
from flax import linen

import jaxroute
from jaxroute._core.arrays import ArrayInput
from jaxroute._ops.embed_bag import Mode


class EmbedID(linen.Embed):
    """`linen.Embed` with `jaxroute.embed_id` as its lookup.

    It takes the same arguments plus `ignore_label`, draws the same initial values and loads the
    same checkpoints. Negative ids don't wrap.
    """

    ignore_label: int | None = None

    def __call__(self, inputs: ArrayInput) -> jax.Array:
        """Looks up the ids in `inputs`."""
        rows = jaxroute.embed_id(
            inputs, self.embedding, ignore_label=self.ignore_label, dtype=self.dtype
        )
        return cast(jax.Array, self.promote_dtype(rows, dtype=self.dtype, inexact=False)[0])


# Linen names an unnamed submodule after its class, and derives its initial values from that name.
# As "Embed_0" it keeps the place that Flax's own layer has in a model and its checkpoints.
EmbedID.__name__ = linen.Embed.__name__


class EmbedBag(EmbedID):
    """A table, as in `EmbedID`, that is read with `jaxroute.embed_bag`."""

    mode: Mode = "mean"
    include_last_offset: bool = False

    def __call__(  # pyright: ignore[reportIncompatibleMethodOverride]
        self,
        ids: ArrayInput,
        *,
        weights: ArrayInput | None = None,
        offsets: ArrayInput | None = None,
    ) -> jax.Array:
        """Looks up each bag and reduces it."""
        bags = jaxroute.embed_bag(
            ids,
            self.embedding,
            mode=self.mode,
            weights=weights,
            offsets=offsets,
            include_last_offset=self.include_last_offset,
            ignore_label=self.ignore_label,
            dtype=self.dtype,
        )
        return cast(jax.Array, self.promote_dtype(bags, dtype=self.dtype, inexact=False)[0])
