"""NNX modules that hold only an op's configuration."""

from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx

import jaxroute
from jaxroute._core.arrays import ArrayInput, PyTree


class Masking(nnx.Module):
    """`jaxroute.masking` with a fixed value and axes."""

    def __init__(self, mask_value: float = 0.0, *, axis: int | Sequence[int] | None = None) -> None:
        # NaN differs from itself, so as a plain attribute it would retrace every jitted call.
        is_nan = isinstance(mask_value, float | np.floating) and np.isnan(mask_value)
        self.mask_value: Any = "nan" if is_nan else mask_value
        self.axis = tuple(axis) if isinstance(axis, Sequence) else axis

    def _value(self) -> Any:
        return (
            np.nan
            if isinstance(self.mask_value, str) and self.mask_value == "nan"
            else self.mask_value
        )

    def __call__(self, x: ArrayInput) -> jax.Array:
        """Zeroes the masked steps of `x`."""
        return jaxroute.masking(x, self._value(), axis=self.axis)

    def compute_mask(self, x: ArrayInput) -> jax.Array:
        """Returns True for each kept step of `x`."""
        return jaxroute.compute_mask(x, self._value(), axis=self.axis)


class SelectTable(nnx.Module):
    """`jaxroute.select_table` with a fixed index."""

    def __init__(self, index: Hashable) -> None:
        self.index = index

    def __call__(self, table: Any) -> PyTree:
        """Returns the entry of `table`."""
        return jaxroute.select_table(table, self.index)


class Unstack(nnx.Module):
    """`jaxroute.unstack` with fixed options."""

    def __init__(self, stack_size: int, *, index: int | None = None, axis: int = 0) -> None:
        self.stack_size = stack_size
        self.index = index
        self.axis = axis

    def __call__(self, x: PyTree) -> PyTree:
        """Returns the parts of `x`, or the one at `index`."""
        return jaxroute.unstack(x, self.stack_size, index=self.index, axis=self.axis)


class Multiplex(nnx.Module):
    """`jaxroute.multiplex` with a fixed ignore label."""

    def __init__(self, *, ignore_label: int | None = None) -> None:
        self.ignore_label = ignore_label

    def __call__(self, ids: ArrayInput, candidates: Any) -> PyTree:
        """Takes each row from the candidate that its id names."""
        return jaxroute.multiplex(ids, candidates, ignore_label=self.ignore_label)
