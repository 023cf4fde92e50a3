"""Derivative wiring: one hand-written backward rule serves reverse and forward mode."""

from collections.abc import Callable
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from jaxroute._core.arrays import PyTree, accumulator_dtype, is_inexact, select_rows
from jaxroute._mesh.sharding import shard_like, vary_together

Forward = Callable[[Any, Any], Any]
Backward = Callable[[Any, Any, Any], Any]


def with_rule(forward: Forward, backward: Backward, indices: PyTree, data: PyTree) -> Any:
    """Returns `forward(indices, data)`, with `backward(indices, data, cotangent)` as its VJP.

    `indices` holds ids and masks, which have no gradient. `backward` must be linear in the
    cotangent and pass it through no `while_loop`, because forward mode runs its transpose.
    """
    indices, data = vary_together((indices, data))
    if not any(map(is_inexact, jax.tree.leaves(data))):
        return forward(indices, data)

    def save_inputs(*inputs: PyTree) -> tuple[Any, Any]:
        # A higher derivative of the result uses the rule too. But JAX 0.10 strips a custom JVP when
        # it differentiates a scan, so what lies underneath must be plain code.
        return with_jvp(lambda indices, data: forward(indices, data))(*inputs), inputs

    def pull_back(inputs: tuple[PyTree, PyTree], cotangent: Any) -> tuple[None, PyTree]:
        gradient = backward(*inputs, cotangent)
        return None, jax.tree.map(shard_like, gradient, inputs[1])

    reverse_only = jax.custom_vjp(lambda indices, data: forward(indices, data))
    reverse_only.defvjp(save_inputs, pull_back)

    # A bare custom_vjp refuses forward mode, and under vmap it builds one gradient per example.
    # As a JVP, the transposed rule is batched first; reverse mode then transposes it back.
    def push_forward(primals: tuple[Any, Any], tangents: tuple[Any, Any]) -> tuple[Any, Any]:
        indices, data = primals
        leaves, structure = jax.tree.flatten(data)
        # Constant leaves stay out, since a zero tangent times an infinite value would be NaN.
        moving = {
            position: tangent
            for position, tangent in enumerate(jax.tree.leaves(tangents[1]))
            if not isinstance(tangent, SymbolicZero) and is_inexact(leaves[position])
        }

        def of_moving(values: dict[int, jax.Array]) -> Any:
            merged = [values.get(position, leaf) for position, leaf in enumerate(leaves)]
            return reverse_only(indices, jax.tree.unflatten(structure, merged))

        out, pullback = jax.vjp(of_moving, {position: leaves[position] for position in moving})
        (out_tangent,) = jax.linear_transpose(pullback, out)((moving,))
        return out, out_tangent

    def with_jvp(fn: Forward) -> Forward:
        op = jax.custom_jvp(fn)
        op.defjvp(push_forward, symbolic_zeros=True)
        return op

    return with_jvp(lambda indices, data: reverse_only(indices, data))(indices, data)


def stop_gradient_unless(is_real: jax.Array, x: jax.Array) -> jax.Array:
    """The same values, which get a gradient only if, or in the rows where, `is_real`."""
    is_moving = isinstance(x, jax.core.Tracer) and is_inexact(x) and not isinstance(x, jax.Ref)
    return select_rows(is_real, x, jax.lax.stop_gradient(x)) if is_moving else x


def recomputed(fn: Callable[..., Any], policy: Any = None) -> Callable[..., Any]:
    """`jax.checkpoint` for the body of a loop or branch, where nothing can merge the two passes."""
    # Without the jit, checkify fails on a gather inside a checkpoint.
    return jax.checkpoint(jax.jit(fn), prevent_cse=False, policy=policy)


def needs_widening(x: Any) -> bool:
    """Whether sums in the dtype of `x` would stall, as 256 + 1 does in bfloat16."""
    return is_inexact(x) and x.dtype != accumulator_dtype(x.dtype)


def widened(parameter: jax.Array) -> jax.Array:
    """A parameter in the dtype in which a loop should add up its gradient."""
    return parameter.astype(jnp.float32) if needs_widening(parameter) else parameter


def cast_back(wide: jax.Array, like: Any) -> jax.Array:
    """Undoes `widened`, for an array that had the dtype of `like`."""
    return wide.astype(like.dtype) if needs_widening(like) else wide


@jax.custom_jvp
def narrowed(wide: jax.Array, parameter: jax.Array) -> jax.Array:
    """The parameter itself, with its gradient sent to `wide`, which is `widened(parameter)`."""
    return parameter


@narrowed.defjvp
def _narrow_tangent(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return narrowed(*primals), tangents[0].astype(primals[1].dtype)
