"""Choosing between a tactic that suits one CPU and the form that suits everything else."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxroute._mesh.sharding import may_be_split


def on_one_cpu(tactic: Callable[..., Any], otherwise: Callable[..., Any], *operands: Any) -> Any:
    """Runs `tactic` where the program is compiled for a CPU that holds all the operands.

    The tactics are sequential loops. An accelerator pays a launch for each turn, and the
    partitioner would gather a split operand before looping over it.
    """
    if may_be_split(operands):
        return otherwise(*operands)
    return lax.platform_dependent(*operands, cpu=tactic, default=otherwise)


def any_along(flags: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    """`flags.any(axes)`, in the form that is fastest for the platform."""

    def folded(flags: jax.Array) -> jax.Array:
        # XLA:CPU vectorizes an element-wise `or` much better than a reduction of booleans.
        return functools.reduce(jnp.logical_or, jnp.split(flags, 8, axis=-1)).any(axes)

    width = flags.shape[-1] if flags.ndim - 1 in axes else None
    if isinstance(width, int) and width >= 96 and width % 8 == 0:
        return on_one_cpu(folded, lambda flags: flags.any(axes), flags)
    return flags.any(axes)
