"""A Linen module as a pure function of one row."""

from collections.abc import Callable, Mapping
from typing import Any

from flax import errors, linen
from flax.core.scope import in_filter

from jaxroute._core.arrays import PyTree
from jaxroute._layers.row_state import Numbers, changed_state_error


def row_module(
    parent: linen.Module, module: linen.Module, split_rngs: Mapping[Any, bool] | None = None
) -> Callable[..., Any]:
    """Returns `apply(variables, numbers, *args)`, where `numbers` are folded into every stream."""
    assert parent.scope is not None
    keys = {name: parent.make_rng(name) for name in parent.scope.rngs}

    def is_split(name: str) -> bool:
        return next((split for f, split in (split_rngs or {}).items() if in_filter(f, name)), True)

    def apply(variables: PyTree, numbers: Numbers, *args: Any, **kwargs: Any) -> Any:
        rngs = {name: numbers.fold_into(key, not is_split(name)) for name, key in keys.items()}
        try:
            return module.apply(variables, *args, rngs=rngs, **kwargs)
        except (errors.ModifyScopeVariableError, errors.ScopeCollectionNotFound) as error:
            raise changed_state_error(
                type(parent).__name__, "a collection besides params"
            ) from error

    return apply
