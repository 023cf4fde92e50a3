"""Evaluates a gradient's jaxpr with chosen outputs kept as sums of terms.

JAX differentiates as usual. Walking back from a table's gradient marks the equations that build
it, and those run on terms instead of arrays. One without a rule is refused, never guessed at.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal

from jaxroute._core.ids import NOWHERE
from jaxroute._core.jaxprs import Equation, bind, called_jaxpr, open_jaxpr, result_types, walk
from jaxroute._mesh.sharding import replicate, vary_together, zeros_like
from jaxroute._primitives.over_groups import OVER_GROUPS, as_static_loops
from jaxroute.sparse._gradients.terms import RULES, NotSparseError, Sum, Term, densify


class _Carried:
    """Stands, in a sum, for what earlier turns of a scan have added."""


def _sparse_inputs(closed: Any, sparse_outputs: Sequence[bool]) -> list[bool]:
    """Which inputs must be sums for these outputs to be."""
    jaxpr, _ = open_jaxpr(closed)
    marked = _mark(jaxpr, sparse_outputs)
    return [var in marked for var in jaxpr.invars]


def _mark(jaxpr: Any, sparse_outputs: Sequence[bool]) -> dict[Any, None]:
    def variables(atoms: Sequence[Any], flags: Sequence[bool]) -> dict[Any, None]:
        pairs = zip(atoms, flags, strict=True)
        return {atom: None for atom, flag in pairs if flag and not isinstance(atom, Literal)}

    marked = variables(jaxpr.outvars, sparse_outputs)
    for eqn in reversed(jaxpr.eqns):
        outputs = [var in marked for var in eqn.outvars]
        if any(outputs):
            marked |= variables(eqn.invars, _sparse_operands(eqn, outputs))
    return marked


def _body(eqn: Equation) -> Any:
    return as_static_loops(eqn) if eqn.primitive is OVER_GROUPS else called_jaxpr(eqn)


def _sparse_operands(eqn: Equation, outputs: Sequence[bool]) -> list[bool]:
    name = eqn.primitive.name
    if name in RULES:
        sparse = RULES[name].sparse_operands(eqn)
        return [position in sparse for position in range(len(eqn.invars))]
    if name == "cond":
        each = [_sparse_inputs(branch, outputs) for branch in eqn.params["branches"]]
        return [False, *map(any, zip(*each, strict=True))]
    if _body(eqn) or name == "shard_map":
        return _sparse_inputs(_body(eqn) or eqn.params["jaxpr"], outputs)
    if name != "scan":
        raise NotSparseError(eqn)
    inputs = _sparse_inputs(eqn.params["jaxpr"], outputs)
    constants, carries = _scan_sections(eqn)
    if inputs[constants : constants + carries] != list(outputs[:carries]) or any(
        [*outputs[carries:], *inputs[constants + carries :]]
    ):
        raise NotSparseError(eqn)
    return inputs


def evaluate(closed: Any, args: Sequence[Any], sparse_outputs: Sequence[bool]) -> list[Any]:
    """Runs a jaxpr. Sums are tuples, and everything else is an array."""
    jaxpr, _ = open_jaxpr(closed)
    marked = _mark(jaxpr, sparse_outputs)

    def apply(eqn: Equation, operands: list[Any]) -> Sequence[Any]:
        outputs = [var in marked for var in eqn.outvars]
        wanted = _sparse_operands(eqn, outputs) if any(outputs) else [False] * len(operands)
        with eqn.ctx.manager:
            operands = [
                _read(*each, eqn) for each in zip(eqn.invars, operands, wanted, strict=True)
            ]
            return _apply_to_sums(eqn, operands, outputs) if any(outputs) else bind(eqn, operands)

    results = walk(closed, args, apply)
    return [_read(*each, None) for each in zip(jaxpr.outvars, results, sparse_outputs, strict=True)]


def _read(atom: Any, value: Any, as_sum: bool, eqn: Equation | None) -> Any:
    if as_sum and not isinstance(value, tuple):
        if isinstance(atom, Literal) and not np.any(value):
            return ()
        raise NotSparseError(eqn)
    if isinstance(value, tuple) and not as_sum:
        # Something other than a table, such as a term added to one, shares this gradient.
        if not all(isinstance(term, Term) for term in value):
            raise NotSparseError(eqn)
        return densify(value, atom.aval)
    return value


def _apply_to_sums(eqn: Equation, operands: list[Any], outputs: list[bool]) -> Sequence[Any]:
    name = eqn.primitive.name
    if body := _body(eqn):
        if eqn.params.get("prevent_cse"):
            # Without it, XLA would merge a rematerialized pass with the first one.
            operands = _on_arrays(lax.optimization_barrier, operands)
        return evaluate(body, operands, outputs)
    if name in ("scan", "cond", "shard_map"):
        return {"scan": _scan, "cond": _cond, "shard_map": _shard_map}[name](eqn, operands, outputs)
    carried = any(_Carried in map(type, x) for x in operands if isinstance(x, tuple))
    if carried and name not in ("add_any", "scatter-add"):
        raise NotSparseError(eqn)
    return [RULES[name].apply(eqn, *operands)]


def _on_arrays(fn: Callable[[list[Any]], Any], operands: list[Any]) -> list[Any]:
    arrays = iter(fn([x for x in operands if not isinstance(x, tuple)]))
    return [x if isinstance(x, tuple) else next(arrays) for x in operands]


def _scan_sections(eqn: Equation) -> tuple[int, int]:
    """Counts constants and carries by rank, since JAX releases record them in different ways."""
    body, _ = open_jaxpr(eqn.params["jaxpr"])

    def unscanned(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner, strict=True))

    carries = unscanned(eqn.outvars, body.outvars)
    return unscanned(eqn.invars, body.invars) - carries, carries


def _scan(eqn: Equation, operands: list[Any], outputs: list[bool]) -> list[Any]:
    """A sparse carry leaves the loop: each turn emits the terms that it would have added."""
    constants, carries = _scan_sections(eqn)
    init, xs = operands[constants : constants + carries], operands[constants + carries :]
    markers = {k: _Carried() for k in range(carries) if outputs[k]}

    def turn(dense: dict[int, Any], x: list[Any]) -> tuple[Any, Any]:
        carry = [(markers[k],) if k in markers else dense[k] for k in range(carries)]
        results = evaluate(eqn.params["jaxpr"], [*operands[:constants], *carry, *x], outputs)
        added = {}
        for k, marker in markers.items():
            added[k] = [term for term in results[k] if isinstance(term, Term)]
            if [term for term in results[k] if not isinstance(term, Term)] != [marker]:
                raise NotSparseError(eqn)
        return {k: results[k] for k in dense}, (added, results[carries:])

    dense = {k: value for k, value in enumerate(init) if k not in markers}
    options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
    dense, (added, ys) = lax.scan(turn, dense, xs, **options)
    added = {k: [term.unstacked() for term in terms] for k, terms in added.items()}
    return [*((*init[k], *added[k]) if k in markers else dense[k] for k in range(carries)), *ys]


def _cond(eqn: Equation, operands: list[Any], outputs: list[bool]) -> list[Any]:
    """Every branch returns the terms of all branches, with zeros for those of the others."""
    index, *operands = operands
    sparse = [k for k, flag in enumerate(outputs) if flag]
    markers: list[list[Any]] = []

    def run(branch: Any) -> tuple[dict[int, Any], dict[int, Sum]]:
        results = evaluate(branch, operands, outputs)
        markers.append([[t for t in results[k] if not isinstance(t, Term)] for k in sparse])
        if markers[-1] != markers[0]:
            raise NotSparseError(eqn)
        terms = {k: tuple(t for t in results[k] if isinstance(t, Term)) for k in sparse}
        return {k: value for k, value in enumerate(results) if k not in terms}, terms

    branches = eqn.params["branches"]
    shapes = result_types(lambda: [run(branch)[1] for branch in branches])

    def padded(own: int) -> tuple[dict[int, Any], list[dict[int, Sum]]]:
        dense, terms = run(branches[own])
        blanks = jax.tree.map(zeros_like, shapes)
        return dense, [terms if k == own else blank for k, blank in enumerate(blanks)]

    runs = [functools.partial(padded, k) for k in range(len(branches))]
    if platforms := eqn.params.get("branches_platforms"):
        pairs = zip(platforms, runs, strict=True)
        dense, terms = lax.platform_dependent(
            **{name: run for names, run in pairs for name in names or ["default"]}
        )
    else:
        dense, terms = lax.switch(index, runs)
    carried = dict(zip(sparse, markers[0], strict=True))
    return [
        dense[k] if k in dense else sum((each[k] for each in terms), tuple(carried[k]))
        for k in range(len(outputs))
    ]


def _shifted(term: Term, first_row: jax.Array) -> Term:
    ids = jnp.where(term.ids == NOWHERE, NOWHERE, term.ids.at[:, 0].add(first_row))
    return vary_together(term.expanded()._replace(ids=ids))


def _shard_map(eqn: Equation, operands: list[Any], outputs: list[bool]) -> list[Any]:
    """Each device's terms, with the ids of the whole array, one after another."""
    if any(isinstance(x, tuple) and x for x in operands):
        raise NotSparseError(eqn)
    out_specs = list(eqn.params["out_specs"])
    row_axes = {}
    for k in np.flatnonzero(outputs):
        row_axes[k], *others = out_specs[k] or (None,)
        if any(others):
            raise NotSparseError(eqn)
        out_specs[k] = jax.P(row_axes[k])

    def on_device(*operands: Any) -> list[Any]:
        results = evaluate(eqn.params["jaxpr"], operands, outputs)
        for k, axes in row_axes.items():
            if axes:
                rows = open_jaxpr(eqn.params["jaxpr"])[0].outvars[k].aval.shape[0]
                results[k] = tuple(_shifted(t, lax.axis_index(axes) * rows) for t in results[k])
        return results

    results = jax.shard_map(
        on_device,
        mesh=eqn.params["mesh"],
        in_specs=tuple(eqn.params["in_specs"]),
        out_specs=out_specs,
        axis_names=eqn.params["newly_manual_axes"],
        check_vma=eqn.params["check_vma"],
    )(*operands)
    return [replicate(x) if flag else x for x, flag in zip(results, outputs, strict=True)]
