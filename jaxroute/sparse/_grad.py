"""Gradients in which tables get a RowGrad."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.core
import jax.numpy as jnp

from jaxroute._core.arrays import PyTree, keep_rows
from jaxroute._core.ids import NOWHERE
from jaxroute._core.platforms import any_along
from jaxroute.sparse._in_place import computed_before
from jaxroute.sparse._interpreter import evaluate
from jaxroute.sparse._row_grad import RowGrad, from_lookups, with_ids
from jaxroute.sparse._tables import Tables, check_tables, find_tables, name_of
from jaxroute.sparse._terms import NotSparseError, Term


def value_and_grad(
    fun: Callable[..., Any], *, tables: Tables = "embedding", has_aux: bool = False
) -> Callable[..., tuple[Any, PyTree]]:
    """`jax.value_and_grad`, except that tables get a `RowGrad` and no table-sized array is made.

    `fun` is traced, as under jit, and differentiated in its first argument. It may read a table
    with `embed_id`, `embed_bag`, Flax's `Embed`, `jnp.take` or indexing. A table that is also used
    densely is refused.

    Args:
      fun: Returns a scalar, or with `has_aux` a pair of a scalar and anything else.
      tables: A parameter's own name (not a parent's) or its whole path, several, or a function of
        `(path, leaf)` that says whether a parameter is a table.
      has_aux: Whether `fun` returns a pair.

    Example:
      >>> loss = lambda params, ids: jaxroute.embed_id(ids, params["embedding"]).sum()
      >>> value, grads = value_and_grad(loss)({"embedding": jnp.ones(4)}, [3, 3])
      >>> value.item(), grads["embedding"].todense().tolist()
      (2.0, [0.0, 0.0, 0.0, 2.0])
    """
    op = "sparse.value_and_grad"
    tables = check_tables(op, tables)

    @functools.wraps(fun)
    def sparse_fun(params: PyTree, *args: Any, **kwargs: Any) -> tuple[Any, PyTree]:
        is_table = find_tables(op, tables, params)
        dense_fun = jax.value_and_grad(fun, has_aux=has_aux)
        return with_row_grads(
            op, lambda p: dense_fun(p, *args, **kwargs), params, lambda _: is_table
        )

    return sparse_fun


def grad(
    fun: Callable[..., Any], *, tables: Tables = "embedding", has_aux: bool = False
) -> Callable[..., Any]:
    """`jax.grad` with a `RowGrad` for each table; see `value_and_grad`.

    Example:
      >>> grad(lambda p: p["embedding"][jnp.array([0, 5, 0])].sum())({"embedding": jnp.ones(100)})
      {'embedding': RowGrad(shape=(100,), slots=3)}
    """
    both = value_and_grad(fun, tables=tables, has_aux=has_aux)

    @functools.wraps(fun)
    def sparse_fun(*args: Any, **kwargs: Any) -> Any:
        value, grads = both(*args, **kwargs)
        return (grads, value[1]) if has_aux else grads

    return sparse_fun


def with_row_grads(
    op: str,
    dense_fun: Callable[[PyTree], tuple[Any, PyTree]],
    argument: PyTree,
    which_tables: Callable[[PyTree], list[bool]],
) -> tuple[Any, PyTree]:
    """Computes `(value, grads) = dense_fun(argument)`, with RowGrads where `which_tables` says."""
    found: dict[str, Any] = {}

    def flat_fun(argument: PyTree) -> list[Any]:
        value, grads = dense_fun(argument)
        found["value"] = jax.tree.flatten(value)
        found["grads"] = jax.tree.flatten_with_path(grads)
        found["is_table"] = which_tables(grads)
        found["inputs"] = {id(x): x for x in jax.tree.leaves(argument)}
        return [*jax.tree.leaves(grads), *filter(is_computed, found["value"][0])]

    def is_computed(x: Any) -> bool:
        # Auxiliary output may hold strings, or the tables themselves. These go around the jaxpr.
        return isinstance(x, jax.core.Tracer) and id(x) not in found["inputs"]

    jaxpr = jax.make_jaxpr(flat_fun)(argument)
    (value, value_tree), (grads, grads_tree) = found["value"], found["grads"]
    types: list[Any] = jaxpr.out_avals
    # Flax's Embed broadcasts a table of one row, whose dense gradient is that row anyway.
    tables = [k for k, is_table in enumerate(found["is_table"]) if is_table]
    by_terms = [k for k in tables if types[k].shape[0] != 1]

    def run(positions: list[int]) -> list[Any]:
        flags = [k in positions for k in range(len(types))]
        results = evaluate(jaxpr, jax.tree.leaves(argument), flags)
        if any(term.coordinates.shape[1] > 1 for k in positions for term in results[k]):
            raise NotSparseError(None)
        return results

    try:
        results = run(by_terms)
    except NotSparseError:
        for k in by_terms:
            try:
                jax.eval_shape(lambda k=k: run([k]) and None)
            except NotSparseError as error:
                others = [name_of(grads[other][0]) for other in tables if other != k]
                raise _refusal(op, name_of(grads[k][0]), others, error) from None
        raise
    for k in tables:
        terms = results[k] if k in by_terms else [Term(jnp.zeros((1, 1), jnp.int32), results[k])]
        results[k] = _as_row_grad(terms, types[k], results[len(grads) :][:1])
    # Any output may read any table. A RowGrad's ids stand for its rows, which they come from.
    row_grads = {k: results[k] for k in tables}
    results = [x.ids if k in row_grads else x for k, x in enumerate(results)]
    ids, results = computed_before([results[k] for k in tables], results)
    for k, each in zip(tables, ids, strict=True):
        results[k] = with_ids(row_grads[k], each)
    computed, inputs = iter(results[len(grads) :]), jax.tree.leaves(argument)
    passed = dict(zip(found["inputs"], inputs, strict=True))
    value = [next(computed) if is_computed(x) else passed.get(id(x), x) for x in value]
    return value_tree.unflatten(value), grads_tree.unflatten(results[: len(grads)])


def _as_row_grad(terms: Sequence[Term], like: Any, loss: list[jax.Array]) -> RowGrad:
    lookups = []
    for coordinates, rows in terms:
        # Made after the loss, the rows can take over its buffers.
        (ids,), _ = computed_before([coordinates[:, 0]], loss)
        rows = keep_rows(ids != NOWHERE, rows)
        touched = any_along(rows != 0, tuple(range(1, rows.ndim)))
        lookups.append((jnp.where(touched, ids, NOWHERE), rows))
    return from_lookups(lookups, like.shape, like.dtype)


def _refusal(op: str, name: str, others: list[str], error: NotSparseError) -> ValueError:
    (eqn,) = error.args
    cause = f" (its gradient comes through `{eqn.primitive.name}`)" if eqn else ""
    dense = f"pass tables={others}" if others else "use the usual gradient, without sparse.lazy"
    return ValueError(
        f"{op}: {name} is used other than by looking up whole rows along its first axis{cause}. "
        "Apply an L2 term or a slice of columns to the looked-up rows, use ignore_label for a "
        "padding row, and flatten stacked tables into one. To train this table densely, as tied "
        f"output weights must be, {dense}."
    )
