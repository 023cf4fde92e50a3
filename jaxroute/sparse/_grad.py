"""Gradients in which tables get a RowGrad."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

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
    traced: list[Any] = []

    def flat_fun(argument: PyTree) -> list[Any]:
        value, grads = dense_fun(argument)
        inputs = jax.tree.leaves(argument)
        traced.extend([value, grads, inputs])
        return [
            *jax.tree.leaves(grads),
            *(x for x in jax.tree.leaves(value) if _is_computed(x, inputs)),
        ]

    jaxpr = jax.make_jaxpr(flat_fun)(argument)
    value, grads, traced_inputs = traced
    paths, inputs = (
        [path for path, _ in jax.tree.leaves_with_path(grads)],
        jax.tree.leaves(argument),
    )
    names = {k: name_of(paths[k]) for k, is_table in enumerate(which_tables(grads)) if is_table}
    results = _with_tables_as_terms(op, jaxpr, inputs, names)
    loss = results[len(paths) :][:1]
    row_grads = {k: _as_row_grad(results[k], jaxpr.out_avals[k], loss) for k in names}

    # Any output may read any table. A RowGrad's ids stand for its rows, which they come from.
    results = [row_grads[k].ids if k in names else x for k, x in enumerate(results)]
    ids, results = computed_before([results[k] for k in names], results)
    for k, each in zip(names, ids, strict=True):
        results[k] = with_ids(row_grads[k], each)

    computed = iter(results[len(paths) :])
    passed = dict(zip(map(id, traced_inputs), inputs, strict=True))
    value = jax.tree.map(
        lambda x: next(computed) if _is_computed(x, traced_inputs) else passed.get(id(x), x), value
    )
    return value, jax.tree.structure(grads).unflatten(results[: len(paths)])


def _is_computed(x: Any, inputs: list[Any]) -> bool:
    # Auxiliary output may hold strings, or the tables themselves. These go around the jaxpr.
    return isinstance(x, jax.core.Tracer) and not any(x is given for given in inputs)


def _with_tables_as_terms(
    op: str, jaxpr: Any, inputs: list[Any], names: dict[int, str]
) -> list[Any]:
    """Evaluates the jaxpr, or refuses. `names` says which outputs are the gradients of tables."""

    def run(positions: list[int]) -> list[Any]:
        results = evaluate(jaxpr, inputs, [k in positions for k in range(len(jaxpr.out_avals))])
        if any(term.coordinates.shape[1] > 1 for k in positions for term in results[k]):
            raise NotSparseError(None)
        return results

    # Flax's Embed broadcasts a table of one row, whose dense gradient is that row anyway.
    looked_up = [k for k in names if jaxpr.out_avals[k].shape[0] != 1]
    try:
        results = run(looked_up)
    except NotSparseError:
        for k in looked_up:
            try:
                jax.eval_shape(functools.partial(run, [k]))
            except NotSparseError as error:
                others = [name for other, name in names.items() if other != k]
                raise _refusal(op, names[k], others, error) from None
        raise
    for k in names.keys() - looked_up:
        results[k] = [Term(jnp.zeros((1, 1), jnp.int32), results[k])]
    return results


def _as_row_grad(terms: Sequence[Term], like: Any, loss: list[jax.Array]) -> RowGrad:
    lookups = []
    for coordinates, rows in terms:
        # Made after the loss, the rows can take over its buffers.
        (ids,), _ = computed_before([coordinates[:, 0]], loss)
        rows = _not_differentiable(keep_rows(ids != NOWHERE, rows))
        touched = any_along(rows != 0, tuple(range(1, rows.ndim)))
        lookups.append((jnp.where(touched, ids, NOWHERE), rows))
    return from_lookups(lookups, like.shape, like.dtype)


@jax.custom_jvp
def _not_differentiable(rows: jax.Array) -> jax.Array:
    return rows


@_not_differentiable.defjvp
def _refuse_derivative(primals: Any, tangents: Any) -> NoReturn:
    raise TypeError(
        "sparse.value_and_grad: a RowGrad can't be differentiated, because it leaves out rows "
        "whose gradient is zero but whose derivative may not be. Use jax.grad inside instead."
    )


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
