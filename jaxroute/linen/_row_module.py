"""A Linen module as a pure function of one row."""

from collections.abc import Callable
from typing import Any

import jax
from flax import errors, linen

from jaxroute._core.arrays import PyTree
from jaxroute._layers.row_state import changed_state_error


def row_module(parent: linen.Module, module: linen.Module) -> Callable[..., Any]:
    """Returns `apply(variables, numbers, *args)`, where `numbers` are folded into every stream."""
    assert parent.scope is not None
    keys = {name: parent.make_rng(name) for name in parent.scope.rngs}

    def apply(variables: PyTree, numbers: list[jax.Array], *args: Any, **kwargs: Any) -> Any:
        rngs = keys
        for number in numbers:
            rngs = {name: jax.random.fold_in(key, number) for name, key in rngs.items()}
        try:
            return module.apply(variables, *args, rngs=rngs, **kwargs)
        except (errors.ModifyScopeVariableError, errors.ScopeCollectionNotFound) as error:
            raise changed_state_error(
                type(parent).__name__, "a collection besides params"
            ) from error

    return apply
