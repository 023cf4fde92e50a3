"""A user's function of one row, traced once and parted from the arrays that it closes over."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxroute._core.arrays import PyTree
from jaxroute._core.compiled import Trace, holds_tracers
from jaxroute._core.jaxprs import Jaxpr, open_jaxpr, split_by_scope
from jaxroute._core.row_keys import with_own_keys
from jaxroute._mesh.sharding import row_type, varying_axes


def check_leading_axes(
    op: str, name: str, tree: PyTree, shape: tuple[int, ...], source: str, fix: str = ""
) -> None:
    """Refuses a leaf whose shape doesn't start with `shape`, which comes from `source`."""
    for path, leaf in jax.tree.leaves_with_path(tree):
        if leaf.shape[: len(shape)] != shape:
            raise ValueError(
                f"{op}: {name}{jax.tree_util.keystr(path)} has shape {leaf.shape}, "
                f"but must start with {shape}, {source}.{fix}"
            )


def one_row(tree: PyTree, rank: int, beside: PyTree = None) -> PyTree:
    """The types of the leaves without their first `rank` axes, varying wherever `beside` does."""
    axes = varying_axes(beside)
    return jax.tree.map(lambda x: row_type(jax.typeof(x), rank, axes), tree)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RowFunction:
    """A pytree, so jit takes it as an argument and compiles once for each distinct trace."""

    closed_over: list[jax.Array]
    trace: Trace = dataclasses.field(metadata={"static": True})
    """Takes `closed_over`, then the leaves of the arguments."""
    results: Any = dataclasses.field(metadata={"static": True})

    @property
    def result_types(self) -> PyTree:
        """For one row."""
        return self.results.unflatten([var.aval for var in self.trace.jaxpr.outvars])

    def __call__(self, *args: PyTree) -> PyTree:
        return self.results.unflatten(self.trace(*self.closed_over, *jax.tree.leaves(args)))


def trace_row_function(fn: Callable[..., Any], *types: PyTree, given: PyTree) -> RowFunction:
    """Traces `fn` for arguments that will come from `given`.

    The result draws random numbers from each row's own key.
    """
    # JAX caches traces by function, which would miss a change to what `fn` closes over.
    closed, results = jax.make_jaxpr(lambda *args: fn(*args), return_shape=True)(*types)
    closed = with_own_keys(closed)
    return _row_function(*open_jaxpr(closed), results, given)


def trace_branches(
    branches: Sequence[Callable[..., Any]], row: PyTree, given: PyTree
) -> list[RowFunction]:
    """`trace_row_function` of each, in one trace, since starting one is most of an eager call."""

    def run_each(*rows: PyTree) -> list[PyTree]:
        each = enumerate(zip(branches, rows, strict=True))
        return [jax.named_call(branch, name=f"branch_{k}")(own) for k, (branch, own) in each]

    closed, results = jax.make_jaxpr(run_each, return_shape=True)(*[row] * len(branches))
    if closed.effects or with_own_keys(closed) is not closed:
        return [trace_row_function(branch, row, given=given) for branch in branches]
    parts = split_by_scope(closed, "branch_", [len(jax.tree.leaves(each)) for each in results])
    return [_row_function(*part, own, given) for part, own in zip(parts, results, strict=True)]


def _row_function(jaxpr: Jaxpr, closed_over: Any, results: PyTree, given: PyTree) -> RowFunction:
    trace = Trace.of(jaxpr, with_rules=holds_tracers((given, closed_over)))
    return RowFunction(list(closed_over), trace, jax.tree.structure(results))


def map_rows(fn: Callable[..., PyTree], flags: jax.Array, *rows: PyTree) -> PyTree:
    """`jax.vmap(fn)(*rows)`. One flag a row gives their number, since rows may have no leaves."""
    return jax.vmap(lambda _, row: fn(*row))(flags, rows)
