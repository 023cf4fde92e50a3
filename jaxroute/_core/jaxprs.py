"""The one walker of jaxprs, and what differs between JAX releases in reading them."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import jax
import jax.core
from jax.extend.core import Literal, jaxprs_in_params, primitives
from jax.interpreters import partial_eval as pe

# JAX's own annotations hide the shapes of an equation's variables.
Equation: TypeAlias = Any
Jaxpr: TypeAlias = Any

COPIES = {"copy", "stop_gradient", "reshard", "sharding_constraint", "pvary"}
"""The primitives whose result has its operand's values."""
_CALLS = {
    primitives.jit_p: "jaxpr",
    primitives.remat_p: "jaxpr",
    primitives.closed_call_p: "call_jaxpr",
}
_CALLS_WITH_RULES = {
    primitives.custom_jvp_call_p: "call_jaxpr",
    primitives.custom_vjp_call_p: "call_jaxpr",
}


def is_jaxpr(x: Any) -> bool:
    """Whether `x` is one, with constants or without."""
    return hasattr(x, "eqns")


def open_jaxpr(closed: Jaxpr) -> tuple[Jaxpr, Sequence[Any]]:
    """Returns (jaxpr, constants), whether or not this JAX wraps the one around the other."""
    return getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())


def with_constants_as_inputs(closed: Jaxpr) -> Jaxpr:
    """The open jaxpr, which takes its constants first."""
    jaxpr, _ = open_jaxpr(closed)
    return jaxpr.replace(constvars=[], invars=[*jaxpr.constvars, *jaxpr.invars])


def called_jaxpr(eqn: Equation, *, drop_rules: bool = False) -> Jaxpr | None:
    """The body of a plain call. With `drop_rules`, also of one that has custom derivatives."""
    name = _CALLS.get(eqn.primitive) or (drop_rules and _CALLS_WITH_RULES.get(eqn.primitive))
    return eqn.params[name] if name else None


def all_equations(closed: Jaxpr) -> Iterator[Equation]:
    """Every equation, those of inner jaxprs included."""
    for eqn in open_jaxpr(closed)[0].eqns:
        yield from equations_within(eqn)


def equations_within(eqn: Equation) -> Iterator[Equation]:
    """The equation, and all those of its bodies."""
    yield eqn
    for inner in jaxprs_in_params(eqn.params):
        yield from all_equations(inner)


def bind(eqn: Equation, operands: Sequence[Any], **new_params: Any) -> list[Any]:
    """Runs one equation as JAX would."""
    primitive = eqn.primitive
    with eqn.ctx.manager:
        results = primitive.bind(*operands, **primitive.get_bind_params(eqn.params | new_params))
    return list(results) if primitive.multiple_results else [results]


def walk(
    closed: Jaxpr,
    args: Sequence[Any],
    apply: Callable[[Equation, list[Any]], Sequence[Any]] = bind,
    constant: Callable[[Any, Any], Any] = lambda value, aval: value,
) -> list[Any]:
    """Runs a jaxpr, with `apply` for each equation and `constant` for each value that it holds."""
    jaxpr, constants = open_jaxpr(closed)
    values = {var: constant(x, var.aval) for var, x in zip(jaxpr.constvars, constants, strict=True)}
    values.update(zip(jaxpr.invars, args, strict=True))

    def read(atom: Any) -> Any:
        return constant(atom.val, atom.aval) if isinstance(atom, Literal) else values[atom]

    for eqn in jaxpr.eqns:
        values.update(zip(eqn.outvars, apply(eqn, list(map(read, eqn.invars))), strict=True))
    return list(map(read, jaxpr.outvars))


def rewrite_bodies(params: dict[str, Any], rewrite: Callable[[Jaxpr], Jaxpr]) -> dict[str, Any]:
    """An equation's parameters, with `rewrite` of each jaxpr among them."""

    def rewritten(param: Any) -> Any:
        if type(param) is tuple:
            return tuple(map(rewritten, param))
        if not is_jaxpr(param):
            return param
        new = rewrite(param)
        return new if hasattr(param, "consts") else open_jaxpr(new)[0]

    return {name: rewritten(param) for name, param in params.items()}


def replace_equations(
    jaxpr: Jaxpr,
    matches: Callable[[Equation], Any],
    replacement: Callable[[Equation, list[Any]], Sequence[Any]],
) -> Jaxpr:
    """The jaxpr, with `replacement` run for each equation that matches, at any depth."""
    if not any(map(matches, all_equations(jaxpr))):
        return jaxpr

    def apply(eqn: Equation, operands: list[Any]) -> Sequence[Any]:
        if matches(eqn):
            return replacement(eqn, operands)
        params = rewrite_bodies(
            eqn.params, lambda body: replace_equations(body, matches, replacement)
        )
        return bind(eqn, operands, **params)

    types = [var.aval for var in open_jaxpr(jaxpr)[0].invars]
    return jax.make_jaxpr(lambda *args: walk(jaxpr, args, apply))(*types)


def result_types(fn: Callable[..., Any], *args: Any) -> Any:
    """`jax.eval_shape`, whose types lose their mesh inside `shard_map`. These keep it."""
    closed, shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
    return jax.tree.structure(shapes).unflatten(closed.out_avals)


def pruned(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn` without the work that its results don't need. JAX prunes none in a `while_loop`."""

    def run(*args: Any) -> Any:
        closed, types = jax.make_jaxpr(fn, return_shape=True)(*args)
        jaxpr, constants = with_constants_as_inputs(closed), closed.consts
        jaxpr, _ = pe.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)
        results = walk(jaxpr, [*constants, *jax.tree.leaves(args)])
        return jax.tree.structure(types).unflatten(results)

    return run


def variables(atoms: Iterable[Any]) -> list[Any]:
    """Those that aren't literals."""
    return [atom for atom in atoms if not isinstance(atom, Literal)]


def split_by_scope(
    closed: Jaxpr, prefix: str, results: Sequence[int]
) -> Iterator[tuple[Jaxpr, Any]]:
    """Parts the trace of pure functions that ran in turn, in the scopes `prefix` + 0, 1 and so on.

    Each had an equal share of the arguments, and that many `results`. Gives (jaxpr, constants).
    """
    jaxpr, constants = open_jaxpr(closed)
    values, share = (
        dict(zip(jaxpr.constvars, constants, strict=True)),
        len(jaxpr.invars) // len(results),
    )
    equations, outputs = [[] for _ in results], iter(jaxpr.outvars)
    for eqn in jaxpr.eqns:
        scope = str(eqn.source_info.name_stack).partition("/")[0]
        equations[int(scope.removeprefix(prefix))].append(eqn)
    for k, (eqns, count) in enumerate(zip(equations, results, strict=True)):
        outvars, invars = list(itertools.islice(outputs, count)), jaxpr.invars[k * share :][:share]
        read = variables([*(atom for eqn in eqns for atom in eqn.invars), *outvars])
        own = {var: values[var] for var in read if var in values}
        part = jaxpr.replace(constvars=[], invars=[*own, *invars], outvars=outvars, eqns=eqns)
        yield part, list(own.values())


def is_side_effect(eqn: Equation) -> bool:
    """Whether it is there for its effect alone, as a check or a print is."""
    return bool(eqn.effects) and not eqn.outvars


def must_not_run_idle(jaxpr: Jaxpr) -> bool:
    """Whether on rows that aren't its own, a check in it could fail or a loop never end."""
    return any(is_side_effect(eqn) or eqn.primitive.name == "while" for eqn in all_equations(jaxpr))


def is_computed(x: Any) -> bool:
    """Whether the present trace computes `x`, as by a cast, rather than getting it as it is stored.

    Tracers don't document where they come from, so a wrong False is possible. It only costs time.
    """
    while isinstance(x, jax.core.Tracer) and hasattr(x, "primal"):
        x = getattr(x, "primal")  # noqa: B009
    eqn = getattr(x, "parent", None) if isinstance(x, jax.core.Tracer) else None
    return eqn is not None and eqn.primitive.name not in COPIES
