"""Arithmetic on trees of gradients that hold RowGrads."""

import dataclasses
import operator
from collections.abc import Hashable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxroute._core.arrays import PyTree, accumulator_dtype, keep_rows
from jaxroute._core.ids import bad_value_where
from jaxroute.sparse._lookups import from_all_devices
from jaxroute.sparse._row_grad import (
    RowGrad,
    has_failed,
    is_row_grad,
    row_grad,
    summed_rows,
    touched_lookups,
)


def row_grads_in(grads: PyTree) -> list[RowGrad]:
    """The leaves that are RowGrads."""
    return list(filter(is_row_grad, jax.tree.leaves(grads, is_leaf=is_row_grad)))


def loss_was_nan(grads: PyTree) -> jax.Array:
    """Whether any of the losses that these gradients come from was NaN."""
    return jnp.stack([False, *map(has_failed, row_grads_in(grads))]).any()


def with_common_failure(grads: PyTree) -> PyTree:
    """Makes a NaN loss behind any RowGrad count for all."""
    failed = loss_was_nan(grads)
    return jax.tree.map(
        lambda x: dataclasses.replace(x, _failed=failed[None]) if is_row_grad(x) else x,
        grads,
        is_leaf=is_row_grad,
    )


def _zero_if_failed(grads: PyTree) -> PyTree:
    if not row_grads_in(grads):
        return grads
    is_good = ~loss_was_nan(grads)
    return jax.tree.map(
        lambda x: x if is_row_grad(x) else keep_rows(is_good, jnp.asarray(x)),
        grads,
        is_leaf=is_row_grad,
    )


def add(grads: PyTree, more_grads: PyTree) -> PyTree:
    """Adds two trees of gradients, which may hold RowGrads.

    A sum has the slots of both terms, so it can't be the carry of a `lax.scan`.

    Example:
      >>> grad_of = grad(lambda params, ids: params["embedding"][ids].sum())
      >>> params = {"embedding": jnp.ones(3)}
      >>> total = add(grad_of(params, jnp.array([0])), grad_of(params, jnp.array([0, 2])))
      >>> total["embedding"].todense().tolist()
      [2.0, 0.0, 1.0]
    """
    return _zero_if_failed(jax.tree.map(operator.add, grads, more_grads, is_leaf=is_row_grad))


def psum(grads: PyTree, axis_name: Hashable) -> PyTree:
    """`lax.psum` of a tree that may hold RowGrads, under `pmap`, `shard_map` or a named `vmap`.

    Every device gets the lookups of all. If the loss was NaN on any, all skip the step.

    Example:
      >>> params = {"embedding": jnp.ones(3)}
      >>> grad_of = grad(lambda params, id: params["embedding"][id])
      >>> total = lambda id: psum(grad_of(params, id), "batch")["embedding"].todense()
      >>> jax.vmap(total, axis_name="batch")(jnp.array([0, 2]))[0].tolist()
      [1.0, 0.0, 1.0]
    """

    def total(leaf: PyTree) -> PyTree:
        if not is_row_grad(leaf):
            return lax.psum(leaf, axis_name)
        failed = lax.psum(has_failed(leaf).astype(jnp.int32), axis_name) > 0
        lookups = from_all_devices(touched_lookups(leaf), axis_name)
        return row_grad(lookups, leaf, "touched", failed, leaf._seed)

    return _zero_if_failed(jax.tree.map(total, grads, is_leaf=is_row_grad))


def pmean(grads: PyTree, axis_name: Hashable) -> PyTree:
    """`lax.pmean` of a tree that may hold RowGrads; see `psum`.

    Example:
      >>> params = {"embedding": jnp.ones(3)}
      >>> grad_of = grad(lambda params, id: params["embedding"][id])
      >>> mean = lambda id: pmean(grad_of(params, id), "batch")["embedding"].todense()
      >>> jax.vmap(mean, axis_name="batch")(jnp.array([0, 2]))[0].tolist()
      [0.5, 0.0, 0.5]
    """
    devices = lax.axis_size(axis_name)
    return jax.tree.map(lambda x: x / devices, psum(grads, axis_name), is_leaf=is_row_grad)


def global_norm(grads: PyTree) -> jax.Array:
    """The L2 norm of a whole tree of gradients, which may hold RowGrads, in float32 or wider.

    It is NaN if the loss was.

    Example:
      >>> params = {"embedding": jnp.ones(3)}
      >>> grads = grad(lambda p: p["embedding"][jnp.array([1, 1])].sum())(params)
      >>> global_norm(grads).item()
      2.0
    """
    leaves = [
        summed_rows(leaf) if is_row_grad(leaf) else jnp.asarray(leaf)
        for leaf in jax.tree.leaves(grads, is_leaf=is_row_grad)
    ]
    wide = np.finfo(accumulator_dtype(*(leaf.dtype for leaf in leaves))).dtype
    squares = (jnp.square(abs(leaf).astype(wide)).sum() for leaf in leaves)
    return jnp.sqrt(sum(squares, bad_value_where(loss_was_nan(grads), wide)))
