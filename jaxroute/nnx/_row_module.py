"""An NNX module as a pure function of one row."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxroute._layers.row_state import Numbers, changed_state_error


def _streams(module: nnx.Module) -> dict[Any, nnx.RngStream]:
    return {path: node for path, node in nnx.iter_graph(module) if isinstance(node, nnx.RngStream)}


def _fixed_state(module: nnx.Module) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(nnx.state(module, nnx.Not(nnx.RngState)))
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}


class RowModule:
    """Calls copies of a module, each with random streams of its own."""

    def __init__(self, layer: str, module: nnx.Module, broadcast_rngs: Any = None) -> None:
        self._layer, self._module = layer, module
        self._is_broadcast = nnx.filterlib.to_predicate(broadcast_rngs)
        self._graphdef, state = nnx.split(module)
        self.state, self._structure = jax.tree.flatten(state)
        self._drawn_from: set[Any] = set()

    def __call__(self, state: list[Any], numbers: Numbers, *args: Any, **kwargs: Any) -> Any:
        copy = nnx.merge(self._graphdef, self._structure.unflatten(state), copy=True)
        streams = _streams(copy)
        for path, stream in streams.items():
            is_broadcast = self._is_broadcast((*path, "key"), stream.key)
            stream.key.set_value(numbers.fold_into(stream(), is_broadcast))
        counts = {path: stream.count.get_value() for path, stream in streams.items()}
        before = _fixed_state(copy)
        out = copy(*args, **kwargs)  # pyright: ignore[reportCallIssue]
        for name, leaf in _fixed_state(copy).items():
            if leaf is not before.get(name):
                raise changed_state_error(self._layer, name.removesuffix(".value"))
        self._drawn_from |= {p for p, s in streams.items() if s.count.get_value() is not counts[p]}
        return out

    def advance_streams(self) -> None:
        """Makes the next call draw anew. In eval mode nothing was drawn, and nothing changes."""
        for path, stream in _streams(self._module).items():
            if path in self._drawn_from:
                stream.count[...] += jnp.uint32(1)
