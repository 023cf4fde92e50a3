"""Recurrent layers on padded sequences, forward and backward."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jaxroute
from benchmarks import pytorch
from benchmarks.harness import Contender, Contest, forward_and_backward, jitted
from benchmarks.inputs import BATCHES, normal, rng


def packed_sequences(cell: Any, batches: list[Any]) -> Contender:
    import torch
    from torch.nn.utils import rnn

    _, (_, x), cotangent = batches[0]
    is_gru = isinstance(cell, nnx.GRUCell)
    layer = (torch.nn.GRU if is_gru else torch.nn.LSTM)(x.shape[-1], cell.hidden_features)
    # Both libraries order the gates alike. Flax's cells have one bias, which starts at zero.
    layer.weight_ih_l0.data = pytorch.tensor(cell.dense_i.kernel[...].T).contiguous()
    layer.weight_hh_l0.data = pytorch.tensor(cell.dense_h.kernel[...].T).contiguous()
    layer.to(pytorch.device())
    layer.bias_ih_l0.data.zero_(), layer.bias_hh_l0.data.zero_()
    inputs, seed = pytorch.tensor(x, grad=True), pytorch.tensor(cotangent)
    all_lengths = [torch.tensor(mask.sum(1)) for mask, *_ in batches]

    def step(n: int) -> Any:
        packed = rnn.pack_padded_sequence(inputs, all_lengths[n % BATCHES], True, False)
        out, _ = rnn.pad_packed_sequence(layer(packed)[0], True, total_length=x.shape[1])
        return out, torch.autograd.grad(out, [inputs, *layer.parameters()], seed)[0]

    return pytorch.contender(step)


def layer(kind: str, shape: tuple[int, int, int], hidden: int, lengths: str) -> Contest:
    batch, time, features = shape
    cell = {"GRU": nnx.GRUCell, "LSTM": nnx.OptimizedLSTMCell}[kind](
        features, hidden, rngs=nnx.Rngs(0)
    )
    graphdef, params = nnx.split(cell)
    drawn = {
        "long-tailed": rng.exponential(time / 4, (BATCHES, batch)).clip(1, time),
        "up to half": rng.integers(1, time // 2 + 1, (BATCHES, batch)),
        "full": np.full((BATCHES, batch), time),
    }[lengths]
    masks, x, cotangent = (
        np.arange(time) < drawn[..., None],
        normal(*shape),
        normal(batch, time, hidden),
    )
    batches = [(mask, (params, x), cotangent) for mask in masks]

    def ours(mask: jax.Array, data: Any) -> jax.Array:
        cell = nnx.merge(graphdef, data[0])
        init = cell.initialize_carry((batch, features), nnx.Rngs(0))
        return jaxroute.masked_scan(cell, init, data[1], mask)[1]

    def flax_rnn(mask: jax.Array, data: Any) -> jax.Array:
        return jnp.where(mask[..., None], nnx.RNN(nnx.merge(graphdef, data[0]))(data[1]), 0)

    def timed(op: Any) -> Any:
        def build() -> Contender:
            contender = jitted(forward_and_backward(op), batches)()
            contender.result = lambda out: (out[0], out[1][1])
            return contender

        return build

    return Contest(
        f"{kind} f+b, {list(shape)} to {hidden}, {lengths}, {masks.mean():.0%} kept",
        {"jaxroute": timed(ours)},
        {"nnx.RNN": timed(flax_rnn), "PyTorch packed": lambda: packed_sequences(cell, batches)},
    )


def contests() -> Iterator[Contest]:
    for lengths in ("long-tailed", "up to half", "full"):
        yield layer("GRU", (64, 128, 64), 128, lengths)
    yield layer("LSTM", (64, 128, 64), 128, "long-tailed")
    for lengths in ("long-tailed", "full"):
        yield layer("GRU", (256, 128, 128), 256, lengths)
    yield layer("GRU", (4, 12, 8), 8, "long-tailed")
    yield layer("GRU", (16, 40, 32), 32, "full")
