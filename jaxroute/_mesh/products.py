"""Grouped products with matrices that Explicit axes split, which stay where they are."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
from jax import lax

from jaxroute._core.arrays import accumulator_dtype
from jaxroute._mesh.sharding import axes_of, in_parts, replicate, shard_as
from jaxroute._primitives.grouped_matmul import grouped_matmul


def ready_to_merge(x: jax.Array, first_axes: Sequence[int]) -> jax.Array:
    """Of axes that are about to become one, only the first can stay split."""
    return shard_as(x, tuple(own if k in first_axes else () for k, own in enumerate(axes_of(x))))


def product_of_split_matrices(
    rows: jax.Array, matrices: jax.Array, bounds: jax.Array, dtype: Any, **options: Any
) -> jax.Array:
    """`grouped_matmul`, where each device multiplies by its own part. The result is whole."""
    inner, outer = (2, 1) if options["transposed"] else (1, 2)
    multiply = partial(product_of_split_matrices, bounds=bounds, **options)
    if axes_of(matrices)[outer]:
        each = jax.vmap(partial(multiply, rows, dtype=dtype), outer)(in_parts(matrices, outer))
        return lax.collapse(replicate(each).swapaxes(0, 1), 1, 3)
    if names := axes_of(matrices)[inner]:
        parts = in_parts(shard_as(rows, ((), names), matrices), 1), in_parts(matrices, inner)
        each = jax.vmap(partial(multiply, dtype=accumulator_dtype(dtype)), (1, inner))(*parts)
        return each.sum(0).astype(dtype)
    return grouped_matmul(rows, matrices, bounds, dtype, **options)
