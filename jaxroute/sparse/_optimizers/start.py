"""Making the state of `lazy`, and checking the one that comes back."""

import re
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import optax
import optax.contrib

from jaxroute._core.arrays import PyTree
from jaxroute._core.derivatives import needs_widening, widened
from jaxroute.sparse._optimizers.decay import find_decay
from jaxroute.sparse._optimizers.graph import Value, known_zeros, reachable, trace
from jaxroute.sparse._optimizers.update_trace import trace_update
from jaxroute.sparse._state import DecayClock, LazyState, own_parts
from jaxroute.sparse._tables import is_box, name_of

# These hold gradients back for a later step, which would touch other rows.
_DEFERRING_STATES = (optax.MultiStepsState, optax.ApplyEvery, optax.contrib.SAMState)

CARRY_OVER = "Convert it with jaxroute.sparse.carry_over(tx, params, state)."


def start(tx: optax.GradientTransformationExtraArgs, params: PyTree) -> PyTree:
    """The state of `lazy(tx)`. Any parameter may turn out to be a table."""
    leaves = list(map(jax.typeof, jax.tree.leaves(params)))
    has_narrow = any(map(needs_widening, leaves))
    decayed = _decayed_leaves(tx, params) if leaves else set()
    if not has_narrow and not decayed:
        return tx.init(params)
    params = jax.tree.map(
        lambda x: jnp.zeros_like(x) if type(x) is jax.ShapeDtypeStruct else x, params
    )
    state = _init_in_float32(tx, params) if has_narrow else tx.init(params)
    clocks = [
        DecayClock.start(leaf) if k in decayed else None
        for k, leaf in enumerate(jax.tree.leaves(params))
    ]
    # A Flax box describes the table's axes, so it must not go around a clock, which has others.
    decay = jax.tree.structure(params, is_leaf=is_box).unflatten(clocks) if decayed else None
    return LazyState(state, jnp.zeros((), jnp.uint32) if has_narrow else None, decay)


def _widen(params: PyTree) -> PyTree:
    return jax.tree.map(lambda x: widened(x) if hasattr(x, "dtype") else x, params)


def _init_in_float32(tx: optax.GradientTransformationExtraArgs, params: PyTree) -> PyTree:
    def placement(x: Any) -> Any:
        is_concrete = isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)
        return x.sharding if is_concrete and x.committed else None

    def without_lazy(state: PyTree) -> PyTree:
        is_lazy = lambda node: isinstance(node, LazyState)  # noqa: E731
        return jax.tree.map(lambda node: own_parts(node).inner_state, state, is_leaf=is_lazy)

    # jit never makes the float32 copy of a table, but forgets how its state should be split.
    placements = jax.tree.map(placement, without_lazy(tx.init(params)))
    return jax.jit(lambda params: tx.init(_widen(params)), out_shardings=placements)(params)


def _decayed_leaves(tx: optax.GradientTransformationExtraArgs, params: PyTree) -> set[int]:
    traced = trace(lambda params: (wide := _widen(params), tx.init(wide), wide), (params,))
    arguments = jax.tree.map(lambda value: value.aval, traced.outputs)
    extra_args: dict[str, float] = {}
    while True:
        try:
            return set(find_decay(trace_update(tx, arguments, extra_args, lambda _: True)))
        except Exception as error:
            # Extra arguments only come with the update. Most are one number, as a loss is.
            names = re.findall(r"'(\w+)'", str(error).partition(" required ")[2])
            if extra_args.keys() >= set(names):
                # If this optimizer is at fault, its update will say so.
                return {k for k, leaf in enumerate(jax.tree.leaves(arguments[0])) if leaf.shape}
            extra_args |= dict.fromkeys(names, 1.0)


def check_state(
    tx: optax.GradientTransformationExtraArgs, state: PyTree, params: PyTree
) -> list[bool]:
    """Refuses a state of `tx` that doesn't fit, and says which of its leaves start as weights.

    `params` are the types that `tx` is to see.
    """
    for node in jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, _DEFERRING_STATES)):
        if isinstance(node, _DEFERRING_STATES):
            raise ValueError(
                f"sparse.lazy: an optimizer with a {type(node).__name__} keeps gradients for a "
                "later step, which touches other rows. To accumulate micro-batches, sum their "
                "gradients with jaxroute.sparse.add and update once."
            )
    graph = trace(tx.init, (params,))
    fresh, stored = jax.tree.leaves(graph.outputs), jax.tree.leaves_with_path(state)
    if len(fresh) != len(stored):
        raise ValueError(
            f"sparse.lazy: the state has {len(stored)} arrays, but this optimizer keeps "
            f"{len(fresh)} for these parameters. It was made for others, or by another optimizer."
        )
    for (path, leaf), wanted in zip(stored, fresh, strict=True):
        check_shape(name_of(path), jnp.shape(leaf), wanted.shape)
    weights, zeros = set(jax.tree.leaves(graph.inputs)), known_zeros(graph.steps)

    def sources(value: Value) -> list[Value]:
        return [] if value in zeros else value.operands

    return [not weights.isdisjoint(reachable([leaf], sources)) for leaf in fresh]


def check_shape(name: str, stored: tuple[int, ...], wanted: tuple[int, ...]) -> None:
    """Refuses a leaf of the state that was made for a parameter of another shape."""
    if stored != wanted:
        raise ValueError(
            f"sparse.lazy: {name} in the state has shape {stored}, but these parameters need "
            f"{wanted}. Did a table gain rows? {CARRY_OVER}"
        )
