"""Row gradients for NNX models."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxroute._core.arrays import PyTree
from jaxroute.sparse._grad import with_row_grads
from jaxroute.sparse._tables import find_tables
from jaxroute.sparse._trees import loss_was_nan

OP = "nnx.sparse_value_and_grad"


def sparse_value_and_grad(
    f: Callable[..., Any] | None = None,
    *,
    tables: Any = "embedding",
    argnums: int | nnx.DiffState | Sequence[int | nnx.DiffState] = 0,
    has_aux: bool = False,
) -> Callable[..., Any]:
    """`nnx.value_and_grad`, except that tables get a `jaxroute.sparse.RowGrad`.

    Changes to variables, such as BatchNorm's statistics and dropout's counts, reach the arguments.
    Changes to plain attributes don't, so call `model.eval()` and the like outside `f`.
    If the loss is NaN, `lazy` skips the step, and running statistics stay as they were.

    Args:
      f: The loss. Leave it out to get a decorator.
      tables: A parameter's own name, an NNX filter, or several of these.
      argnums: What to differentiate, as in `nnx.value_and_grad`.
      has_aux: Whether `f` returns a pair of the loss and anything else.
    """
    if f is None:
        return functools.partial(
            sparse_value_and_grad, tables=tables, argnums=argnums, has_aux=has_aux
        )

    @functools.wraps(f)
    def sparse_fun(*args: Any, **kwargs: Any) -> tuple[Any, PyTree]:
        leaves, structure = jax.tree.flatten((args, kwargs), is_leaf=_is_stateful)
        stateful = {k: leaf for k, leaf in enumerate(leaves) if _is_stateful(leaf)}
        graphdef, state = nnx.split(stateful)

        def dense_fun(state: PyTree) -> tuple[Any, PyTree]:
            copies = nnx.merge(graphdef, state, copy=True)
            args, kwargs = structure.unflatten([copies.get(k, x) for k, x in enumerate(leaves)])
            value, grads = nnx.value_and_grad(f, argnums=argnums, has_aux=has_aux)(*args, **kwargs)
            return (value, nnx.state(copies)), grads

        (value, new_state), grads = with_row_grads(
            OP, dense_fun, state, lambda g: _find(tables, g), skip_if_nan=True
        )
        nnx.update(stateful, _kept_if(loss_was_nan(grads), state, new_state))
        return value, grads

    return sparse_fun


def _kept_if(failed: jax.Array, old: PyTree, new: PyTree) -> PyTree:
    """Keeps a NaN loss out of running statistics. What is only reported still shows it."""
    before = dict(nnx.to_flat_state(old))

    def choose(old: Any, new: Any) -> Any:
        alike = (jnp.shape(old), jnp.result_type(old)) == (jnp.shape(new), jnp.result_type(new))
        is_float = jnp.issubdtype(jnp.result_type(new), jnp.inexact)
        return jnp.where(failed, old, new) if new is not old and alike and is_float else new

    def keep(path: Any, variable: Any) -> Any:
        is_report = isinstance(variable, nnx.Intermediate | nnx.metrics.MetricState)
        if is_report or jax.tree.structure(before.get(path)) != jax.tree.structure(variable):
            return variable
        return jax.tree.map(choose, before[path], variable)

    return nnx.map_state(keep, new)


def _is_stateful(x: Any) -> bool:
    return isinstance(x, nnx.Pytree | nnx.Variable)


def _find(tables: Any, grads: PyTree) -> list[bool]:
    variables = dict(jax.tree.leaves_with_path(grads, is_leaf=_is_stateful))

    def matches(nnx_filter: Any) -> Callable[[Any, Any], bool]:
        predicate = nnx.filterlib.to_predicate(nnx_filter)

        def on_jax_path(path: Any, leaf: Any) -> bool:
            parts = tuple(getattr(key, "key", getattr(key, "idx", key)) for key in path)
            return predicate(parts, variables.get(path, leaf))

        return on_jax_path

    each = tables if isinstance(tables, list | tuple | set | frozenset) and tables else [tables]
    found = [
        find_tables(OP, (one,) if isinstance(one, str) else matches(one), grads) for one in each
    ]
    return list(map(any, zip(*found, strict=True)))
