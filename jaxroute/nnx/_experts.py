"""Stacked copies of an NNX module, with rows routed through them."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from flax import nnx

from jaxroute._core.arrays import ArrayInput, PyTree
from jaxroute._layers.experts import check_num_experts, run_experts
from jaxroute.nnx._row_module import RowModule


class Experts(nnx.Module):
    """`num_experts` copies of a module, whose variables are stacked under `experts`.

    `make_expert(rngs)` builds one, which is called on one row. Dropout is fresh for each row,
    expert and call. Other changes of state, such as BatchNorm's, are refused.

    As in `nnx.vmap`, `transform_metadata={nnx.PARTITION_NAME: "expert"}` names the mesh axis of the
    experts.
    """

    def __init__(
        self,
        make_expert: Callable[[nnx.Rngs], nnx.Module],
        num_experts: int,
        *,
        ignore_label: int | None = None,
        transform_metadata: Mapping[str, Any] | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        self.num_experts = check_num_experts(num_experts)
        self.ignore_label = ignore_label
        metadata = {nnx.PARTITION_NAME: None, **(transform_metadata or {})}
        stacked = nnx.vmap(lambda rngs: make_expert(rngs), transform_metadata=metadata)
        self.experts = stacked(rngs.split(self.num_experts))
        if metadata[nnx.PARTITION_NAME] is not None:
            # Flax splits a variable by its metadata when it is made, and vmap only renames axes.
            for _, node in nnx.iter_graph(self.experts):
                if isinstance(node, nnx.Variable):
                    remade = nnx.Variable(node.get_value(), **node.get_metadata())
                    node.set_value(remade.get_value())

    def __call__(
        self,
        ids: ArrayInput,
        x: PyTree,
        *,
        weights: ArrayInput | None = None,
        **expert_options: Any,
    ) -> PyTree:
        """Runs each row through its experts, as `jaxroute.route` does."""
        if any(isinstance(option, nnx.Rngs | nnx.RngStream) for option in expert_options.values()):
            raise TypeError(
                "Experts: an expert can't take rngs when it is called. Give its Dropout the rngs "
                "that make_expert receives."
            )
        expert = RowModule("Experts", self.experts)
        out = run_experts(
            partial(expert, **expert_options), expert.state, ids, x, weights, self.ignore_label
        )
        expert.advance_streams()
        return out
