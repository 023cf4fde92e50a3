"""A function's trace as one flat graph, which can be read, and then computed only in part."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxroute._core.arrays import PyTree
from jaxroute._core.jaxprs import Equation, called_jaxpr, walk

Node = TypeVar("Node")


@dataclasses.dataclass(eq=False)
class Value:
    """The result of a step, or else an input or a constant, which `given` holds."""

    aval: Any
    step: "Step | None" = None
    given: Any = None
    is_constant: bool = False

    @property
    def shape(self) -> tuple[Any, ...]:
        """Empty for a token."""
        return getattr(self.aval, "shape", ())

    @property
    def number(self) -> int:
        """Sorted by this, every value comes after those that it is made from."""
        return self.step.number if self.step else -1

    @property
    def operands(self) -> list["Value"]:
        """The values that it is made from."""
        return self.step.operands if self.step else []

    @property
    def literal(self) -> np.ndarray | None:
        """Its value, if that is one number and known while tracing."""
        is_known = self.is_constant and not isinstance(self.given, jax.core.Tracer)
        if not is_known or self.shape or jnp.issubdtype(self.aval.dtype, jax.dtypes.prng_key):
            return None
        return np.asarray(self.given, self.aval.dtype)


@dataclasses.dataclass(eq=False)
class Step:
    """One equation."""

    number: int
    eqn: Equation
    operands: list[Value]
    results: list[Value]
    branches: tuple[tuple[Value, int], ...]
    """For each opened cond that it came from, the index and the number of its branch."""

    @property
    def name(self) -> str:
        """That of its primitive."""
        return self.eqn.primitive.name


class Graph(NamedTuple):
    """`inputs` and `outputs` are the function's own pytrees, with Values for leaves."""

    inputs: PyTree
    steps: list[Step]
    outputs: PyTree


def trace(
    fn: Callable[..., PyTree], args: PyTree, opens_conds_on: Callable[[Any], bool] = lambda _: False
) -> Graph:
    """Traces `fn(*args)`, where a leaf of `args` may be just a type.

    Calls are inlined. So is a cond over any shape that `opens_conds_on` accepts: all its branches
    run, and a select picks the results.
    """
    jaxpr, result_types = jax.make_jaxpr(lambda *args: fn(*args), return_shape=True)(*args)
    steps: list[Step] = []
    within: list[tuple[Value, int]] = []

    def inline(jaxpr: Any, operands: Sequence[Value]) -> list[Value]:
        return walk(jaxpr, operands, record, lambda x, aval: Value(aval, None, x, is_constant=True))

    def record(eqn: Equation, operands: list[Value]) -> list[Value]:
        if body := called_jaxpr(eqn, drop_rules=True):
            return inline(body, operands)
        shapes = (getattr(var.aval, "shape", ()) for var in (*eqn.invars, *eqn.outvars))
        if eqn.primitive.name == "cond" and any(map(opens_conds_on, shapes)):
            branches = []
            for k, branch in enumerate(eqn.params["branches"]):
                within.append((operands[0], k))
                branches.append(inline(branch, operands[1:]))
                within.pop()
            return [select(operands[0], *cases) for cases in zip(*branches, strict=True)]
        step = Step(len(steps), eqn, operands, [], tuple(within))
        step.results.extend(Value(var.aval, step) for var in eqn.outvars)
        steps.append(step)
        return step.results

    def select(*operands: Value) -> Value:
        if len(set(operands[1:])) == 1:
            return operands[1]
        return inline(jax.make_jaxpr(lax.select_n)(*(x.aval for x in operands)), operands)[0]

    leaves, structure = jax.tree.flatten(args)
    inputs = [Value(aval, None, leaf) for aval, leaf in zip(jaxpr.in_avals, leaves, strict=True)]
    outputs = jax.tree.structure(result_types).unflatten(inline(jaxpr, inputs))
    return Graph(structure.unflatten(inputs), steps, outputs)


def reachable(start: Iterable[Node], neighbours: Callable[[Node], Iterable[Node]]) -> list[Node]:
    """`start` and all that it leads to, in an order that doesn't vary between runs."""
    found = list(dict.fromkeys(start))
    seen = set(found)
    for node in found:
        for other in neighbours(node):
            if other not in seen:
                seen.add(other)
                found.append(other)
    return found


def array_descendants(steps: Sequence[Step], start: Iterable[Value]) -> set[Value]:
    """`start` and all that is made from it without passing through a scalar."""
    found = set(start)
    for step in steps:
        if not found.isdisjoint(step.operands):
            found.update(result for result in step.results if result.shape)
    return found


def array_ancestors(values: Iterable[Value]) -> set[Value]:
    """The arrays among `values`, and all that they are made from without passing a scalar."""
    arrays = (value for value in values if value.shape)
    return set(reachable(arrays, lambda value: (x for x in value.operands if x.shape)))


def known_zeros(steps: Sequence[Step]) -> set[Value]:
    """The values that are zero because a literal is."""
    zeros = {x for step in steps for x in step.operands if x.literal is not None and x.literal == 0}
    for step in steps:
        copies = step.name in ("convert_element_type", "broadcast_in_dim", "pvary", "neg")
        if (copies or step.name == "mul") and not zeros.isdisjoint(step.operands):
            zeros.update(step.results)
    return zeros
