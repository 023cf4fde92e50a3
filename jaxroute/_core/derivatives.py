"""Derivative wiring: one hand-written backward rule serves reverse and forward mode."""

from collections.abc import Callable
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero

from jaxroute._core.arrays import PyTree, is_inexact
from jaxroute._core.sharding import shard_like, vary_together

Forward = Callable[[Any, Any], Any]
Backward = Callable[[Any, Any, Any], Any]


def with_rule(forward: Forward, backward: Backward, route: PyTree, data: PyTree) -> Any:
    """Returns `forward(route, data)`, with `backward(route, data, cotangent)` as its VJP.

    `route` holds the indices and masks, which have no gradient. `backward` must be linear in the
    cotangent and pass it through no `while_loop`, because forward mode runs its transpose.
    """
    route, data = vary_together((route, data))
    if not any(map(is_inexact, jax.tree.leaves(data))):
        return forward(route, data)

    def save_inputs(route: PyTree, data: PyTree) -> tuple[Any, Any]:
        # Calling `op` lets a higher derivative of the result use the rule as well.
        return op(route, data), (route, data)

    def pull_back(inputs: tuple[PyTree, PyTree], cotangent: Any) -> tuple[None, PyTree]:
        gradient = backward(*inputs, cotangent)
        return None, jax.tree.map(shard_like, gradient, inputs[1])

    reverse_only = jax.custom_vjp(lambda route, data: forward(route, data))
    reverse_only.defvjp(save_inputs, pull_back)

    # A bare custom_vjp refuses forward mode, and under vmap it builds one gradient per example.
    # As a JVP, the transposed rule is batched first; reverse mode then transposes it back.
    @jax.custom_jvp
    def op(route: PyTree, data: PyTree) -> Any:
        return reverse_only(route, data)

    def push_forward(primals: tuple[Any, Any], tangents: tuple[Any, Any]) -> tuple[Any, Any]:
        route, data = primals
        leaves, structure = jax.tree.flatten(data)
        # Constant leaves stay out, since a zero tangent times an infinite value would be NaN.
        moving = {
            position: tangent
            for position, tangent in enumerate(jax.tree.leaves(tangents[1]))
            if not isinstance(tangent, SymbolicZero) and is_inexact(leaves[position])
        }

        def of_moving(values: dict[int, jax.Array]) -> Any:
            merged = [values.get(position, leaf) for position, leaf in enumerate(leaves)]
            return reverse_only(route, jax.tree.unflatten(structure, merged))

        out, pullback = jax.vjp(of_moving, {position: leaves[position] for position in moving})
        (out_tangent,) = jax.linear_transpose(pullback, out)((moving,))
        return out, out_tangent

    op.defjvp(push_forward, symbolic_zeros=True)

    return op(route, data)
