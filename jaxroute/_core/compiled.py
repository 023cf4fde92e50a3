"""Eager calls that compile once, although they run a user's function that may have changed."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.core

from jaxroute._core.arrays import PyTree
from jaxroute._core.fingerprints import fingerprint
from jaxroute._core.jaxprs import Jaxpr, walk, with_constants_as_inputs

# jit's caches keep these alive.
_traces: weakref.WeakValueDictionary[Hashable, "Trace"] = weakref.WeakValueDictionary()


@dataclasses.dataclass(frozen=True, eq=False)
class Trace:
    """A function of flat arrays that holds none itself. As a static argument, it hits jit's cache.

    The function that was traced would miss a change to what it closes over, or never hit.
    """

    jaxpr: Jaxpr = dataclasses.field(repr=False)
    is_reusable: bool
    """If not, a custom rule in it may close over a tracer, which can't enter a jit."""

    @classmethod
    def of(cls, closed: Jaxpr, *, with_rules: bool) -> "Trace":
        """One object for all that compute the same. Constants become the first arguments."""
        jaxpr = with_constants_as_inputs(closed)
        if (key := fingerprint(jaxpr, with_rules=with_rules)) is None:
            return cls(jaxpr, False)
        known = _traces.get(key)
        # A rule runs later than its function, and what it closes over may have changed meanwhile.
        if known is None or (with_rules and fingerprint(known.jaxpr, with_rules=True) != key):
            known = _traces[key] = cls(jaxpr, True)
        return known

    def __call__(self, *args: Any) -> list[Any]:
        return walk(self.jaxpr, args)


def holds_tracers(tree: PyTree) -> bool:
    """Whether any leaf is under a transform."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def call_compiled(fn: Callable[..., PyTree], *args: PyTree) -> PyTree:
    """`fn(*args)`. An eager call is traced every time, and compiled once for each new trace."""
    if holds_tracers(args):
        return fn(*args)
    closed, result_types = jax.make_jaxpr(lambda *args: fn(*args), return_shape=True)(*args)
    if holds_tracers(closed.consts):
        return fn(*args)
    results = _run(Trace.of(closed, with_rules=False), *closed.consts, *jax.tree.leaves(args))
    return jax.tree.structure(result_types).unflatten(results)


@functools.partial(jax.jit, static_argnums=0)
def _run(trace: Trace, *args: Any) -> list[Any]:
    return trace(*args)
