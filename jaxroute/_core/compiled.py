"""Eager calls that compile once, although they run a user's function that may have changed."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.core

from jaxroute._core.arrays import PyTree
from jaxroute._core.fingerprints import fingerprint
from jaxroute._core.jaxprs import Jaxpr, open_jaxpr, walk


@dataclasses.dataclass(frozen=True)
class Trace:
    """A function of flat arrays that holds none itself. As a static argument, it hits jit's cache.

    The function that was traced would miss a change to what it closes over, or never hit.
    """

    fingerprint: Hashable
    jaxpr: Jaxpr = dataclasses.field(compare=False, repr=False)

    @classmethod
    def of(cls, closed: Jaxpr, *, with_rules: bool) -> "Trace":
        """The constants of `closed` become the first arguments."""
        jaxpr, _ = open_jaxpr(closed)
        jaxpr = jaxpr.replace(constvars=[], invars=[*jaxpr.constvars, *jaxpr.invars])
        return cls(fingerprint(jaxpr, with_rules=with_rules), jaxpr)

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
