"""How a step on whole tables is done on one row of them, for the steps where it can be."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxroute._core.jaxprs import COPIES, bind
from jaxroute.sparse._optimizers.graph import Step

ELEMENT_WISE = {
    *COPIES,
    *["add", "add_any", "sub", "mul", "div", "rem", "neg", "abs", "sign", "max", "min", "clamp"],
    *["pow", "integer_pow", "square", "sqrt", "rsqrt", "cbrt", "exp", "exp2", "expm1", "log"],
    *["log1p", "logistic", "sin", "cos", "tanh", "atan2", "erf", "erf_inv", "nextafter"],
    *["floor", "ceil", "round", "eq", "ne", "lt", "le", "gt", "ge", "is_finite", "select_n"],
    *["and", "or", "xor", "not", "shift_left", "shift_right_logical", "shift_right_arithmetic"],
    *["real", "imag", "conj", "complex", "convert_element_type", "reduce_precision"],
}
REDUCTIONS = {
    "reduce_sum": lax.reduce_sum,
    "reduce_prod": lax.reduce_prod,
    "reduce_max": lax.reduce_max,
    "reduce_min": lax.reduce_min,
    "reduce_and": lax.reduce_and,
    "reduce_or": lax.reduce_or,
}

OperandAxes = list[int | None]
"""For each operand, the axis that counts rows, or None if all rows get the whole of it."""


def _is_element_wise(step: Step) -> bool:
    keeps_shape = step.name == "bitcast_convert_type" and (
        step.operands[0].shape == step.results[0].shape
    )
    return keeps_shape or step.name in ELEMENT_WISE


def operand_axes(step: Step, axis: int) -> OperandAxes | None:
    """What entry `r` along that axis of the result is made from, if only from entries `r`."""
    params, shape = step.eqn.params, step.results[0].shape
    if _is_element_wise(step):
        return [axis if x.shape and x.shape[axis] == shape[axis] else None for x in step.operands]
    if step.name in ("iota", "random_bits") and not any(x.shape for x in step.operands):
        return [None for _ in step.operands]
    if len(step.operands) != 1:
        return None
    before = step.operands[0].shape
    if step.name == "broadcast_in_dim":
        kept = enumerate(params["broadcast_dimensions"])
        return [next((k for k, to in kept if to == axis and before[k] == shape[axis]), None)]
    if step.name == "transpose":
        return [params["permutation"][axis]]
    if step.name in REDUCTIONS:
        return [[k for k in range(len(before)) if k not in params["axes"]][axis]]
    if step.name == "squeeze" or (step.name == "reshape" and params["dimensions"] is None):
        # Rows stay whole only along an axis of their length, with as much in front of it as before.
        place = math.prod(shape[:axis]), shape[axis]
        same = [k for k, size in enumerate(before) if (math.prod(before[:k]), size) == place]
        return [same[0]] if same else None
    return None


def without(axis: int | None, axes: Sequence[int]) -> tuple[int, ...]:
    """Renumbers `axes` for an array that has lost `axis`."""
    return tuple(k - (axis is not None and k > axis) for k in axes if k != axis)


def row_shape(shape: Sequence[Any], axis: int) -> tuple[Any, ...]:
    """`shape` without the axis that counts rows."""
    return (*shape[:axis], *shape[axis + 1 :])


def on_one_row(step: Step, axis: int, id_: jax.Array, operands: list[Any]) -> jax.Array:
    """Row `id_` of the result, from the operands' rows; see `operand_axes`."""
    params, result, axes = step.eqn.params, step.results[0], operand_axes(step, axis)
    shape = row_shape(result.shape, axis)
    assert axes is not None
    if step.name in COPIES:
        return operands[0]
    if _is_element_wise(step):
        operands = [
            jnp.squeeze(x, axis) if own is None and jnp.ndim(x) else x
            for x, own in zip(operands, axes, strict=True)
        ]
        return bind(step.eqn, operands, **({"sharding": None} if "sharding" in params else {}))[0]
    if step.name == "iota":
        if params["dimension"] == axis:
            return jnp.full(shape, id_, result.aval.dtype)
        return lax.broadcasted_iota(result.aval.dtype, shape, *without(axis, [params["dimension"]]))
    (x,) = operands
    if step.name == "random_bits":
        return jax.random.bits(jax.random.fold_in(x, id_), shape, result.aval.dtype)
    if step.name == "broadcast_in_dim":
        kept = params["broadcast_dimensions"]
        x = jnp.squeeze(x, kept.index(axis)) if axes[0] is None and axis in kept else x
        return lax.broadcast_in_dim(x, shape, without(axis, kept))
    if step.name == "transpose":
        return lax.transpose(x, without(axes[0], params["permutation"]))
    if step.name in REDUCTIONS:
        return REDUCTIONS[step.name](x, without(axes[0], params["axes"]))
    return lax.reshape(x, shape)
