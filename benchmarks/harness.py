"""Checks that contenders agree, then times them in turn."""

import dataclasses
import itertools
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

ROUNDS = 5
# The idle threads of PyTorch and Paddle spin for a while, and would slow whoever comes next.
PAUSE_SECONDS = 0.1


@dataclasses.dataclass
class Contender:
    """`step(n)` does the work on batch n and waits for it. `result` makes its output comparable."""

    step: Callable[[int], Any]
    result: Callable[[Any], Any] | None = lambda out: out
    spins: bool = False
    compile_seconds: float | None = None
    temporary_bytes: int | None = None


Entry = Callable[[], Contender]


@dataclasses.dataclass
class Contest:
    """One piece of work. Entries are built only when their contest runs."""

    name: str
    ours: Mapping[str, Entry]
    peers: Mapping[str, Entry]
    floor: Entry | None = None
    tolerance: float = 1e-4
    burst_seconds: float = 0.08


def eager(fn: Callable[..., Any], batches: Sequence[tuple[Any, ...]]) -> Entry:
    """A JAX function, called as it is."""

    def build() -> Contender:
        placed = jax.device_put(list(batches))
        return Contender(lambda n: jax.block_until_ready(fn(*placed[n % len(placed)])))

    return build


def compile_measured(jitted_fn: Any, *args: Any) -> dict[str, Any]:
    """Compiles, which fills jit's cache, and returns the Contender fields that this measures."""
    start = time.perf_counter()
    compiled = jitted_fn.lower(*args).compile()
    return {
        "compile_seconds": time.perf_counter() - start,
        "temporary_bytes": compiled.memory_analysis().temp_size_in_bytes,
    }


def jitted(fn: Callable[..., Any], batches: Sequence[tuple[Any, ...]]) -> Entry:
    """A JAX function under jit."""

    def build() -> Contender:
        compiled = jax.jit(fn)
        measured = compile_measured(compiled, *jax.device_put(batches[0]))
        return dataclasses.replace(eager(compiled, batches)(), **measured)

    return build


def forward_and_backward(op: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    """Turns `op(ids, data)` into a function that also pulls a cotangent back to `data`."""

    def both(ids: Any, data: Any, cotangent: Any) -> Any:
        out, pullback = jax.vjp(lambda data: op(ids, data), data)
        return out, pullback(cotangent)[0]

    return both


def _check_agreement(contest: Contest, contenders: Mapping[str, Contender]) -> None:
    expected = None
    for name, contender in contenders.items():
        out = contender.step(0)
        if contender.result is None:
            continue
        leaves = [np.asarray(x, np.float32) for x in jax.tree.leaves(contender.result(out))]
        expected = expected or leaves
        for got, wanted in zip(leaves, expected, strict=True):
            scale = max(np.abs(wanted).max(initial=0), 1e-6)
            if (
                got.shape != wanted.shape
                or not (abs(got - wanted) <= contest.tolerance * scale).all()
            ):
                raise AssertionError(f"{contest.name}: {name} disagrees with jaxroute")


def _burst(contender: Contender, batch_numbers: itertools.count, seconds: float) -> float:
    def timed_calls() -> list[float]:
        times: list[float] = []
        while sum(times) < seconds:
            start = time.perf_counter()
            contender.step(next(batch_numbers))
            times.append(time.perf_counter() - start)
        return times

    # The first calls pay for the state in which the previous contender left caches and allocator.
    times = timed_calls()
    if times[0] < 3 * seconds:
        times = timed_calls()
    if contender.spins:
        time.sleep(PAUSE_SECONDS)
    return statistics.median(times)


def run(contest: Contest) -> list[dict[str, Any]]:
    """Returns one row for each of jaxroute's entries. A peer that isn't installed has no ratio."""
    contenders = {name: entry() for name, entry in contest.ours.items()}
    for name, entry in contest.peers.items():
        try:
            contenders[name] = entry()
        except ModuleNotFoundError:
            continue
    _check_agreement(contest, contenders)
    if contest.floor:
        contenders["floor"] = contest.floor()

    times: dict[str, list[float]] = {name: [] for name in contenders}
    batch_numbers = {name: itertools.count(1) for name in contenders}
    for _ in range(ROUNDS):
        for name, contender in contenders.items():
            times[name].append(_burst(contender, batch_numbers[name], contest.burst_seconds))

    def ratio(slower: str, faster: str) -> float | None:
        if slower not in times or faster not in times:
            return None
        return statistics.median(a / b for a, b in zip(times[slower], times[faster], strict=True))

    return [
        {
            "work": f"{contest.name}, {name}" if len(contest.ours) > 1 else contest.name,
            "seconds": statistics.median(times[name]),
            "speedups": {peer: ratio(peer, name) for peer in contest.peers},
            "over_floor": ratio(name, "floor"),
            "compile_seconds": contenders[name].compile_seconds,
            "temporary_bytes": contenders[name].temporary_bytes,
        }
        for name in contest.ours
    ]
