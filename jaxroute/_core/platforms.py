"""Choosing between a tactic that suits one CPU and the form that suits everything else."""

from collections.abc import Callable
from typing import Any

from jax import lax

from jaxroute._core.sharding import may_be_split


def on_one_cpu(tactic: Callable[..., Any], otherwise: Callable[..., Any], *operands: Any) -> Any:
    """Runs `tactic` where the program is compiled for a CPU that holds all the operands.

    The tactics are sequential loops. An accelerator pays a launch for each turn, and the
    partitioner would gather a split operand before looping over it.
    """
    if may_be_split(operands):
        return otherwise(*operands)
    return lax.platform_dependent(*operands, cpu=tactic, default=otherwise)
