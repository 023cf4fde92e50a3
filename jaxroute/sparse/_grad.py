"""Gradients in which tables get a RowGrad."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.core
import jax.numpy as jnp

from jaxroute._core.arrays import PyTree, keep_rows
from jaxroute._mesh.sharding import varying_axes
from jaxroute._primitives.ordering import wait_for
from jaxroute.sparse._gradients.interpreter import evaluate
from jaxroute.sparse._gradients.terms import NotSparseError, Sum, Term
from jaxroute.sparse._lookups import Lookups, concatenate
from jaxroute.sparse._row_grad import row_grad
from jaxroute.sparse._tables import Tables, check_leaves, check_tables, find_tables, name_of


def value_and_grad(
    fun: Callable[..., Any], *, tables: Tables = "embedding", has_aux: bool = False
) -> Callable[..., tuple[Any, PyTree]]:
    """`jax.value_and_grad`, except that tables get a `RowGrad` and no table-sized array is made.

    `fun` is traced, as under jit, and differentiated in its first argument. It may read a table
    with `embed_id`, `embed_bag`, Flax's `Embed`, `jnp.take` or indexing. A table that is also used
    densely is refused.

    If the value is NaN, as a bad id makes it, the gradients are zero and `lazy` skips the step.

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
    return _differentiated("sparse.value_and_grad", fun, tables, has_aux, skip_if_nan=True)


def grad(
    fun: Callable[..., Any], *, tables: Tables = "embedding", has_aux: bool = False
) -> Callable[..., Any]:
    """`jax.grad` with a `RowGrad` for each table; see `value_and_grad`.

    It has no value in which to show a NaN, so it leaves that in the gradients, and skips no step.

    Example:
      >>> grad(lambda p: p["embedding"][jnp.array([0, 5, 0])].sum())({"embedding": jnp.ones(100)})
      {'embedding': RowGrad(shape=(100,), slots=3)}
    """
    both = _differentiated("sparse.grad", fun, tables, has_aux, skip_if_nan=False)

    @functools.wraps(fun)
    def sparse_fun(*args: Any, **kwargs: Any) -> Any:
        value, grads = both(*args, **kwargs)
        return (grads, value[1]) if has_aux else grads

    return sparse_fun


def _differentiated(
    op: str, fun: Callable[..., Any], tables: Tables, has_aux: bool, skip_if_nan: bool
) -> Callable[..., tuple[Any, PyTree]]:
    tables = check_tables(op, tables)

    @functools.wraps(fun)
    def sparse_fun(params: PyTree, *args: Any, **kwargs: Any) -> tuple[Any, PyTree]:
        check_leaves(op, params)
        is_table = find_tables(op, tables, params)
        dense_fun = jax.value_and_grad(fun, has_aux=has_aux)
        return with_row_grads(
            op, lambda p: dense_fun(p, *args, **kwargs), params, lambda _: is_table, skip_if_nan
        )

    return sparse_fun


def with_row_grads(
    op: str,
    dense_fun: Callable[[PyTree], tuple[Any, PyTree]],
    argument: PyTree,
    which_tables: Callable[[PyTree], list[bool]],
    skip_if_nan: bool,
) -> tuple[Any, PyTree]:
    """Computes `(value, grads) = dense_fun(argument)`, with RowGrads where `which_tables` says."""
    inputs = jax.tree.leaves(argument)
    # Auxiliary output may hold strings, or the tables themselves. These go around the jaxpr.
    uncomputed: dict[int, Any] = {}
    value_structure: Any = None

    def traced_fun(argument: PyTree) -> tuple[PyTree, list[Any]]:
        nonlocal value_structure
        value, grads = dense_fun(argument)
        given = dict(zip(map(id, jax.tree.leaves(argument)), inputs, strict=True))
        leaves, value_structure = jax.tree.flatten(value)
        for k, leaf in enumerate(leaves):
            if k > 0 and (id(leaf) in given or not isinstance(leaf, jax.core.Tracer)):
                uncomputed[k] = given.get(id(leaf), leaf)
        return grads, [leaf for k, leaf in enumerate(leaves) if k not in uncomputed]

    jaxpr, (grad_types, _) = jax.make_jaxpr(traced_fun, return_shape=True)(argument)
    typed, structure = jax.tree.flatten_with_path(grad_types)
    is_table = which_tables(grad_types)
    names = {k: name_of(path) for k, (path, _) in enumerate(typed) if is_table[k]}
    results = _with_tables_as_terms(op, jaxpr, inputs, names)
    for k in names:
        results[k] = _as_lookups(results[k], typed[k][1])

    is_nan = jnp.array(False)
    if skip_if_nan:
        is_nan = _is_nan_anywhere(results[len(typed)], results[: len(typed)])
        # Made after the loss, a table's gradient can take over the buffers that the loss reads.
        for k in names:
            results[k] = results[k]._replace(values=keep_rows(~is_nan, results[k].values))
    # Any result may read any table, so the writes wait for all of them.
    failed, results = wait_for(is_nan, results)
    grads: list[Any] = [
        row_grad(results[k], like, "raw", failed) if k in names else results[k]
        for k, (_, like) in enumerate(typed)
    ]
    if skip_if_nan:
        # Zeros also protect the leaves that an optimizer outside `lazy` trains.
        grads = [g if k in names else keep_rows(~is_nan, g) for k, g in enumerate(grads)]
    computed = iter(results[len(typed) :])
    leaves = [
        uncomputed[k] if k in uncomputed else next(computed)
        for k in range(value_structure.num_leaves)
    ]
    return value_structure.unflatten(leaves), structure.unflatten(grads)


def _is_nan_anywhere(loss: jax.Array, grads: list[Any]) -> jax.Array:
    """Inside `shard_map`, devices that share a gradient share the answer."""
    own = frozenset.intersection(*map(varying_axes, grads))
    if others := tuple(sorted(varying_axes(loss) - own)):
        return jax.lax.psum(jnp.isnan(loss).astype(jnp.int32), others) > 0
    return jnp.isnan(loss)


def _with_tables_as_terms(
    op: str, jaxpr: Any, inputs: list[Any], names: dict[int, str]
) -> list[Any]:
    """Evaluates the jaxpr, or refuses. `names` says which outputs are the gradients of tables."""

    def run(positions: list[int]) -> list[Any]:
        results = evaluate(jaxpr, inputs, [k in positions for k in range(len(jaxpr.out_avals))])
        if any(term.ids.shape[1] > 1 for k in positions for term in results[k]):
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
        results[k] = (Term(jnp.zeros((1, 1), jnp.int32), results[k]),)
    return results


def _as_lookups(terms: Sum, like: Any) -> Lookups:
    return _not_differentiable(concatenate([t._replace(ids=t.ids[:, 0]) for t in terms], like))


@jax.custom_jvp
def _not_differentiable(lookups: Lookups) -> Lookups:
    return lookups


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
