"""Donated training steps through each interface, as contenders."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.harness import Contender, Entry, compile_measured
from jaxroute import sparse

Loss = Callable[[Callable[[int, jax.Array], jax.Array], Any], jax.Array]
"""Takes `lookup(table_number, ids)` and a batch."""


def _contender(
    step: Callable[[Any], Any],
    batches: Sequence[Any],
    first_table: Callable[[], Any],
    measured: dict[str, Any],
) -> Contender:
    placed = jax.device_put(list(batches))

    def finished_step(n: int) -> None:
        jax.block_until_ready((step(placed[n % len(placed)]), first_table()))

    return Contender(finished_step, lambda _: np.array(first_table()[:100_000]), **measured)


def donated(
    update: Callable[[Any, Any], tuple[Any, Any]],
    state: Any,
    batches: Sequence[Any],
    first_table: Callable[[Any], Any],
) -> Contender:
    """Steps of `state, loss = update(state, batch)`."""
    jitted = jax.jit(update, donate_argnums=0)

    def step(batch: Any) -> Any:
        nonlocal state
        state, value = jitted(state, batch)
        return value

    measured = compile_measured(jitted, state, batches[0])
    return _contender(step, batches, lambda: first_table(state), measured)


def plain(
    tables: Sequence[jax.Array],
    lookup: Callable[..., jax.Array],
    loss: Loss,
    tx: Any,
    batches: Sequence[Any],
    value_and_grad: Callable[..., Any] = sparse.value_and_grad,
) -> Entry:
    """Parameters in a plain pytree."""

    def update(state: Any, batch: Any) -> Any:
        params, opt_state = state
        value, grads = value_and_grad(
            lambda params: loss(lambda k, ids: lookup(ids, params[k]["embedding"]), batch)
        )(params)
        updates, opt_state = tx.update(grads, opt_state, params)
        return (optax.apply_updates(params, updates), opt_state), value

    def build() -> Contender:
        params = [{"embedding": jnp.copy(table)} for table in tables]
        return donated(update, (params, tx.init(params)), batches, lambda s: s[0][0]["embedding"])

    return build


def with_flax(
    table: jax.Array, loss: Loss, tx: Any, batches: Sequence[Any], layer: str, **options: Any
) -> dict[str, Entry]:
    """The layer of that name, through each of Flax's interfaces."""
    work = table, loss, tx, batches, layer
    return {
        "Linen": with_linen(*work, **options),
        "NNX": with_nnx(*work, **options),
        "NNX split": with_nnx(*work, split=True, **options),
    }


def with_linen(
    table: jax.Array, loss: Loss, tx: Any, batches: Sequence[Any], layer: str, **options: Any
) -> Entry:
    """The Linen layer of that name, in a TrainState."""

    def build() -> Contender:
        from flax.training.train_state import TrainState

        import jaxroute.linen

        def update(state: Any, batch: Any) -> Any:
            value, grads = sparse.value_and_grad(
                lambda params: loss(lambda _, ids: state.apply_fn({"params": params}, ids), batch)
            )(state.params)
            return state.apply_gradients(grads=grads), value

        apply = getattr(jaxroute.linen, layer)(*table.shape, **options).apply
        state = TrainState.create(apply_fn=apply, params={"embedding": jnp.copy(table)}, tx=tx)
        return donated(update, state, batches, lambda state: state.params["embedding"])

    return build


def with_nnx(
    table: jax.Array,
    loss: Loss,
    tx: Any,
    batches: Sequence[Any],
    layer: str,
    *,
    split: bool = False,
    **options: Any,
) -> Entry:
    """The NNX layer of that name, and `nnx.Optimizer`, under `nnx.jit` or split for `jax.jit`."""

    def build() -> Contender:
        from flax import nnx

        import jaxroute.nnx

        def update(model: Any, optimizer: Any, batch: Any) -> Any:
            value, grads = jaxroute.nnx.sparse_value_and_grad(
                lambda model: loss(lambda _, ids: model(ids), batch)
            )(model)
            optimizer.update(model, grads)
            return value

        model = getattr(jaxroute.nnx, layer)(
            *table.shape, embedding_init=lambda *_: jnp.copy(table), rngs=nnx.Rngs(0), **options
        )
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        if not split:
            jitted = nnx.jit(update, donate_argnums=(0, 1))
            measured = compile_measured(jitted, model, optimizer, batches[0])
            whole = partial(jitted, model, optimizer)
            return _contender(whole, batches, lambda: model.embedding[...], measured)

        graph, state = nnx.split((model, optimizer))
        arrays, structure = jax.tree.flatten(state)

        def on_arrays(arrays: Any, batch: Any) -> Any:
            nodes = nnx.merge(graph, structure.unflatten(arrays))
            value = update(*nodes, batch)
            return jax.tree.leaves(nnx.state(nodes)), value

        return donated(on_arrays, arrays, batches, lambda arrays: arrays[0])

    return build
