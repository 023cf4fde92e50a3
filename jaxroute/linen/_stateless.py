"""Linen modules that hold only an op's configuration."""

from collections.abc import Hashable, Sequence
from typing import Any

import jax
from flax import linen

import jaxroute
from jaxroute._core.arrays import ArrayInput, PyTree


class Masking(linen.Module):
    """`jaxroute.masking` with a fixed value and axes."""

    mask_value: float = 0.0
    axis: int | Sequence[int] | None = None

    def __call__(self, x: ArrayInput) -> jax.Array:
        """Zeroes the masked steps of `x`."""
        return jaxroute.masking(x, self.mask_value, axis=self.axis)

    def compute_mask(self, x: ArrayInput) -> jax.Array:
        """Returns True for each kept step of `x`."""
        return jaxroute.compute_mask(x, self.mask_value, axis=self.axis)


class SelectTable(linen.Module):
    """`jaxroute.select_table` with a fixed index."""

    index: Hashable

    def __call__(self, table: Any) -> PyTree:
        """Returns the entry of `table`."""
        return jaxroute.select_table(table, self.index)


class Unstack(linen.Module):
    """`jaxroute.unstack` with fixed options."""

    stack_size: int
    index: int | None = None
    axis: int = 0

    def __call__(self, x: PyTree) -> PyTree:
        """Returns the parts of `x`, or the one at `index`."""
        return jaxroute.unstack(x, self.stack_size, index=self.index, axis=self.axis)


class Multiplex(linen.Module):
    """`jaxroute.multiplex` with a fixed ignore label."""

    ignore_label: int | None = None

    def __call__(self, ids: ArrayInput, candidates: Any) -> PyTree:
        """Takes each row from the candidate that its id names."""
        return jaxroute.multiplex(ids, candidates, ignore_label=self.ignore_label)
