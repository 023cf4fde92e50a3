"""Which parameters are tables."""

from collections.abc import Callable, Iterable
from numbers import Number
from typing import Any, TypeAlias, cast

import jax
import numpy as np
from jax.tree_util import GetAttrKey, keystr

from jaxroute._core.arrays import PARTITION_ADVICE, PyTree, refuse_masked

Path: TypeAlias = tuple[Any, ...]
Tables: TypeAlias = str | Iterable[str] | Callable[[Path, Any], bool]


def unboxed(path: Path) -> Path:
    """A parameter's path without the last step into a Flax Variable or Partitioned box."""
    return path[:-1] if path[-1:] == (GetAttrKey("value"),) else path


def is_box(node: Any) -> bool:
    """Whether `node` is such a box."""
    children = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
    return len(children) == 1 and unboxed(children[0][0]) != children[0][0]


def name_of(path: Path) -> str:
    """A parameter's path, for messages."""
    return keystr(unboxed(path), simple=True, separator="/") or "the parameter"


def check_tables(op: str, tables: Any) -> Tables:
    """Returns a predicate or a tuple of names."""
    if callable(tables):
        return cast(Tables, tables)
    names = (
        tuple(tables) if isinstance(tables, Iterable) and not isinstance(tables, str) else (tables,)
    )
    if not all(isinstance(name, str) for name in names):
        raise TypeError(
            f"{op}: tables must be a name, several names or a function of (path, leaf), "
            f"got {tables!r}."
        )
    return names


def check_leaves(op: str, params: PyTree) -> None:
    """Refuses parameters that JAX can't trace, with a better error than its own."""
    for path, leaf in jax.tree.leaves_with_path(params):
        if not isinstance(
            leaf, jax.Array | jax.ShapeDtypeStruct | np.ndarray | np.generic | Number
        ):
            raise TypeError(
                f"{op}: {name_of(path)} is a {type(leaf).__name__}, not an array.{PARTITION_ADVICE}"
            )
    refuse_masked(op, "a parameter", params)


def find_tables(op: str, tables: Tables, params: PyTree) -> list[bool]:
    """Says for each leaf whether it is a table. A name that matches nothing is refused."""
    leaves = [(unboxed(path), leaf) for path, leaf in jax.tree.leaves_with_path(params)]
    own_names = [keystr(path[-1:], simple=True) for path, _ in leaves]
    if callable(tables):
        found = [bool(tables(path, leaf)) for path, leaf in leaves]
        missing = []
    else:
        names = [{own, name_of(path)} for own, (path, _) in zip(own_names, leaves, strict=True)]
        found = [not each.isdisjoint(tables) for each in names]
        missing = [name for name in tables if not any(name in each for each in names)]
    if missing or not any(found):
        given = f"tables={missing[0]!r}" if missing else "tables"
        raise ValueError(
            f"{op}: {given} matches no parameter. Pass a parameter's own name, one of "
            f"{sorted(set(own_names))}, its whole path, or a function of (path, leaf)."
        )
    for (path, leaf), is_table in zip(leaves, found, strict=True):
        if is_table and not getattr(leaf, "shape", ()):
            raise ValueError(
                f"{op}: {name_of(path)} is a scalar, not a table. Leave it out of tables."
            )
    return found
