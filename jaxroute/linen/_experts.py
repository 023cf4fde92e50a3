"""Stacked copies of a Linen module, with rows routed through them."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen
from flax.core import FrozenDict

from jaxroute._core.arrays import ArrayInput, PyTree, as_tree
from jaxroute._layers.experts import check_num_experts, row_shape, run_experts
from jaxroute._layers.row_state import Numbers, changed_state_error, number_rows
from jaxroute.linen._row_module import row_module


class Experts(linen.Module):
    """`num_experts` copies of a module, whose parameters are stacked under `experts`.

    `make_expert()` builds one, which is called on one row. Dropout is fresh for each row, expert
    and call. Collections besides `params`, such as BatchNorm's, are refused.

    As in `linen.vmap`, `metadata_params={linen.PARTITION_NAME: "expert"}` names the mesh axis of
    the experts.
    """

    make_expert: Callable[[], linen.Module]
    num_experts: int
    ignore_label: int | None = None
    metadata_params: Mapping[Any, Any] = FrozenDict()

    @linen.compact
    def __call__(
        self,
        ids: ArrayInput,
        x: PyTree,
        *,
        weights: ArrayInput | None = None,
        **expert_options: Any,
    ) -> PyTree:
        """Runs each row through its experts, as `jaxroute.route` does."""
        count, expert = check_num_experts(self.num_experts), self.make_expert().clone(parent=None)
        rank = len(row_shape(ids, weights))
        row = jax.tree.map(lambda a: jnp.zeros(a.shape[rank:], a.dtype), as_tree("Experts", "x", x))

        def init() -> PyTree:
            key = self.make_rng("params")
            variables = jax.vmap(lambda k: expert.init(k, row, **expert_options))(
                jax.random.split(key, count)
            )
            if others := set(variables) - {"params"}:
                raise changed_state_error("Experts", ", ".join(others))
            metadata = {linen.PARTITION_NAME: None, **self.metadata_params}
            return linen.meta.add_axis(variables.get("params", {}), 0, metadata)

        # Unlike `self.param`, this doesn't trace `init` again on every call.
        state = self.variable("params", "experts", init).value, number_rows((count,))
        apply = row_module(self, expert)

        def run(state: PyTree, numbers: Numbers, row: PyTree) -> PyTree:
            numbers = Numbers([state[1], *numbers.of_call])
            return apply({"params": state[0]}, numbers, row, **expert_options)

        return run_experts(run, state, ids, x, weights, self.ignore_label)
