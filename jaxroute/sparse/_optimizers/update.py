"""The update of `lazy`: checks, the sparse step, and what a NaN loss leaves of it."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxroute._core.arrays import PyTree, accumulator_dtype
from jaxroute._core.derivatives import needs_widening, widened
from jaxroute.sparse._optimizers.decay import Decay, find_decay
from jaxroute.sparse._optimizers.sparse_step import SparseStep, Table
from jaxroute.sparse._optimizers.split import split_update
from jaxroute.sparse._optimizers.start import CARRY_OVER, check_shape, check_state
from jaxroute.sparse._optimizers.update_trace import trace_update
from jaxroute.sparse._rounding import combine_seeds
from jaxroute.sparse._row_grad import RowGrad, is_row_grad, lookups_of, row_sums
from jaxroute.sparse._state import DecayClock, LazyState, own_parts
from jaxroute.sparse._tables import name_of
from jaxroute.sparse._trees import loss_was_nan, with_common_failure


@jax.named_scope("lazy")
def update_touched_rows(
    tx: optax.GradientTransformationExtraArgs,
    grads: PyTree,
    state: PyTree,
    params: PyTree,
    extra_args: dict[str, Any],
) -> tuple[PyTree, PyTree, dict[int, jax.Array]]:
    """Returns the updates, the new state, and by position each table with its update added."""
    state, params = jax.tree.map(jnp.asarray, (state, params))
    failed, own = loss_was_nan(grads), own_parts(state)
    named, structure = jax.tree.flatten_with_path(with_common_failure(grads), is_leaf=is_row_grad)
    leaves = [leaf for _, leaf in named]
    weights = [None] * len(leaves) if params is None else structure.flatten_up_to(params)
    names = {k: name_of(path) for k, (path, leaf) in enumerate(named) if is_row_grad(leaf)}

    # The optimizer sees float32 in place of anything narrower, and only the types of tables.
    dense_grads = structure.unflatten(
        _dense_type(leaf, (weights[k], state)) if k in names else widened(leaf)
        for k, leaf in enumerate(leaves)
    )
    dense_params = None if params is None else jax.tree.map(widened, params)
    starts_as_weights = check_state(tx, own.inner_state, dense_grads)
    sizes = {leaves[k].shape[0] for k in names}
    trace = trace_update(
        tx,
        (dense_grads, own.inner_state, dense_params),
        extra_args,
        lambda shape: not sizes.isdisjoint(shape),
    )
    split, decay = split_update(trace, list(names), starts_as_weights), find_decay(trace)
    clocks = {name_of(path): x for path, x in jax.tree.leaves_with_path(own.decay, _is_clock)}
    tables = {}
    types = jax.tree.leaves(dense_grads)
    all_sums = row_sums([leaves[k] for k in names], [types[k] for k in names])
    for (k, name), sums in zip(names.items(), all_sums, strict=True):
        _check_own_state(name, leaves[k], decay.get(k), clocks.get(name), own)
        seed = combine_seeds(own.rounding_step, k) if needs_widening(leaves[k]) else None
        tables[k] = Table(leaves[k], sums, weights[k], clocks.get(name), seed)

    step = SparseStep(trace, split, tables)
    step.run_effects()
    results = {k: step.update_table(k, decay.get(k)) for k in tables}
    updates = [
        results[k].update if k in tables else _nothing_if(failed, step.compute(update), leaves[k])
        for k, update in enumerate(trace.updates)
    ]
    row_state = {
        position: leaf
        for k, result in results.items()
        for position, leaf in zip(split.state_of[k], result.state, strict=True)
    }
    inner_state = trace.state_structure.unflatten(
        row_state[p] if p in row_state else _old_if(failed, old.given, step.compute(new))
        for p, (old, new) in enumerate(zip(trace.state, trace.new_state, strict=True))
    )
    new_state = _count_failure(failed, inner_state)
    if isinstance(state, LazyState):
        for k, result in results.items():
            if result.clock:
                now = jax.tree.map(partial(_old_if, failed), clocks[names[k]].now, result.clock.now)
                clocks[names[k]] = result.clock._replace(now=now)
        new_state = LazyState(
            new_state,
            jax.tree.map(lambda count: jnp.where(failed, count, count + 1), own.rounding_step),
            jax.tree.structure(own.decay, _is_clock).unflatten(clocks.values()),
        )
    updated = {k: result.weights for k, result in results.items() if result.weights is not None}
    return structure.unflatten(updates), new_state, updated


def _is_clock(node: Any) -> bool:
    return isinstance(node, DecayClock)


def _dense_type(grad: RowGrad, peers: PyTree) -> Any:
    """The type of the dense gradient, which is split as the first peer of its shape is."""
    values = jax.typeof(lookups_of(grad).values)
    like = next((jax.typeof(x) for x in jax.tree.leaves(peers) if x.shape == grad.shape), None)
    sharding = like.sharding if like else values.sharding.update(spec=jax.P())
    return values.update(
        shape=grad.shape, dtype=accumulator_dtype(grad.dtype), weak_type=False, sharding=sharding
    )


def _check_own_state(
    name: str, grad: RowGrad, decay: Decay | None, clock: DecayClock | None, own: LazyState
) -> None:
    if decay and decay.is_uneven:
        raise ValueError(
            f"sparse.lazy: the weight decay of {name} varies by position, as under a mask, "
            "so idle rows can't catch up on it. Apply such a factor before the decay. To freeze "
            "rows, stop their gradient in the loss, which leaves them untouched: "
            "rows = jnp.where(frozen[ids][..., None], jax.lax.stop_gradient(rows), rows)."
        )
    if (decay and not clock) or (needs_widening(grad) and own.rounding_step is None):
        why = "decays" if decay and not clock else f"is {grad.dtype}"
        raise ValueError(
            f"sparse.lazy: {name} {why}, for which this state has no room. It comes from dense "
            f"training or from an earlier jaxroute. {CARRY_OVER} (Decay that only an extra "
            "argument turns on can't be foreseen; set it through optax.inject_hyperparams.)"
        )
    if clock:
        check_shape(f"the decay of {name}", clock.at_last_touch.mantissa.shape, grad.shape[:1])


def _old_if(failed: jax.Array, old: jax.Array, new: Any) -> jax.Array:
    if new is old:
        return old
    return jnp.where(
        failed, old if old.dtype == jax.typeof(new).dtype else old.astype(new.dtype), new
    )


def _nothing_if(failed: jax.Array, update: Any, grad: jax.Array) -> jax.Array:
    update = jnp.asarray(update, grad.dtype if needs_widening(grad) else None)
    # Unlike zero, minus zero leaves every bit of what it is added to.
    return jnp.where(failed, jnp.asarray(-0.0, update.dtype), update)


def _count_failure(failed: jax.Array, state: PyTree) -> PyTree:
    """`apply_if_finite` never sees a NaN loss, but people watch its counts for them."""

    def count(node: Any) -> Any:
        if not isinstance(node, optax.ApplyIfFiniteState):
            return node
        return node._replace(
            notfinite_count=node.notfinite_count + failed.astype(jnp.int32),
            last_finite=node.last_finite & ~failed,
            total_notfinite=node.total_notfinite + failed.astype(jnp.int32),
        )

    return jax.tree.map(count, state, is_leaf=lambda x: isinstance(x, optax.ApplyIfFiniteState))
