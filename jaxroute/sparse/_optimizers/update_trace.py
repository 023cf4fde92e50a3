"""The graph of an optimizer's update."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import optax

from jaxroute._core.arrays import PyTree
from jaxroute.sparse._optimizers.graph import Step, Value, array_ancestors, reachable, trace


class UpdateTrace(NamedTuple):
    """The leaves of `updates, new_state = tx.update(grads, state, params)`, and its steps."""

    grads: list[Value]
    state: list[Value]
    params: list[Value]
    """Empty if none were given."""
    steps: list[Step]
    updates: list[Value]
    new_state: list[Value]
    state_structure: Any

    def feeding_updates(self) -> set[Value]:
        """The arrays that reach an update, in this step or through the state in a later one."""
        next_value = dict(zip(self.state, self.new_state, strict=True))
        return set(
            reachable(self.updates, lambda x: [next_value[x]] if x in next_value else x.operands)
        )

    def feeding_state(self) -> set[Value]:
        """The arrays that reach an array of the new state."""
        return array_ancestors(self.new_state)


def trace_update(
    tx: optax.GradientTransformationExtraArgs,
    arguments: tuple[PyTree, PyTree, PyTree],
    extra_args: dict[str, Any],
    opens_conds_on: Callable[[Any], bool],
) -> UpdateTrace:
    """Traces `tx.update(*arguments)`; see `trace`."""
    graph = trace(lambda *args: tx.update(*args, **extra_args), arguments, opens_conds_on)
    (grads, state, params), (updates, new_state) = (
        map(jax.tree.leaves, trees) for trees in (graph.inputs, graph.outputs)
    )
    if [x.shape for x in updates] != [x.shape for x in grads] or len(new_state) != len(state):
        raise ValueError(
            "sparse.lazy: the optimizer must return updates shaped like its gradients, and a state "
            "with the leaves of the one that it was given."
        )
    structure = jax.tree.structure(graph.outputs[1])
    return UpdateTrace(grads, state, params, graph.steps, updates, new_state, structure)
