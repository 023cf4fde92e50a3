"""Each group of sorted rows times its own matrix, and the two transposes of that."""

import dataclasses
import functools
import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad

from jaxroute._core.arrays import accumulator_dtype, is_static, keep_rows
from jaxroute._core.costs import Kind, assumed
from jaxroute._mesh.sharding import vary_together, zeros_like
from jaxroute._primitives.forms import KERNEL_FLOATS, Move, may_use_kernel, tile_rows
from jaxroute._primitives.over_groups import Program, group_of_rows, over_groups
from jaxroute._primitives.rows import take_rows
from jaxroute._primitives.tile_loop import Stage, loop_over_tiles

# Up to this many rows, a product takes as long as reading its matrix does.
FREE_ROWS = 32
MOST_TILE_ROWS = 512
# One batched product gives each group this much more than an even share of the rows, at most.
MOST_HEADROOM = 1.1
# It is used if tiles would do at least this share of its work.
LEAST_HEAD_USE = 0.75


def grouped_matmul(
    rows: jax.Array,
    matrices: jax.Array,
    bounds: jax.Array,
    dtype: Any,
    *,
    transposed: bool = False,
    rounding: Any = None,
    precision: Any = None,
) -> jax.Array:
    """`rows[j] @ matrices[g]` for `j` in `bounds[g]:bounds[g + 1]`, and zero past the last bound.

    Only the matrices that have rows are read. Those are `transposed` and cast to `rounding` first.
    """
    rows, matrices, bounds = vary_together((rows, matrices, bounds))
    width = matrices.shape[1 if transposed else 2]
    result = jax.typeof(rows).update(shape=(rows.shape[0], width), dtype=dtype, weak_type=False)
    work = Product(precision, transposed, rounding)
    return over_groups(bounds, work, [rows, matrices], [result])[0]


@dataclasses.dataclass(frozen=True)
class _Bilinear:
    precision: Any
    operand_kinds: ClassVar[tuple[Kind, ...]]
    result_kinds: ClassVar[tuple[Kind, ...]]

    def program(self, platform: str, rows: Any, groups: int) -> Program:
        def run(bounds: jax.Array, operands: Any, types: Any) -> list[jax.Array]:
            options = {"result_types": jax.ShapeDtypeStruct(types[0].shape, types[0].dtype)}
            if platform == "tpu" and is_static(rows):
                return [self.ragged(bounds, operands[0], operands[1], types[0].dtype)]
            is_plain = {x.dtype for x in (*operands, *types)} <= KERNEL_FLOATS
            is_plain &= isinstance(self.precision, tuple | None)
            if platform == "cpu" and is_plain and may_use_kernel(operands, lambda: True):
                return [GROUPED_MATMUL(bounds, *operands, work=self, platform=platform, **options)]
            return [_in_xla(bounds, *operands, work=self, platform=platform, **options)]

        return run

    def push_forward(self, run: Any, operands: Any, tangents: Any, types: Any) -> list[Any]:
        terms = [
            run(self, [*operands[:k], tangent, *operands[k + 1 :]], types)[0]
            for k, tangent in enumerate(tangents)
            if tangent is not None
        ]
        return [functools.reduce(ad.add_jaxvals, terms)]

    def pull_back(self, run: Any, operands: Any, cotangents: Any) -> list[Any]:
        linear = 0 if ad.is_undefined_primal(operands[0]) else 1
        work, factors = self.transpose(linear, operands[1 - linear], cotangents[0])
        (result,) = run(work, factors, [operands[linear].aval])
        return [None, result] if linear else [result, None]

    def transpose(self, linear: int, other: Any, cotangent: Any) -> tuple["_Bilinear", list[Any]]:
        """The work and the operands that give the cotangent of operand `linear`."""
        raise NotImplementedError

    def multiply(self, a: jax.Array, b: jax.Array, dtype: Any) -> jax.Array:
        """For one group, or along a first axis of groups."""
        raise NotImplementedError

    def ragged(self, bounds: jax.Array, a: jax.Array, b: jax.Array, dtype: Any) -> jax.Array:
        """With the instruction that TPUs have."""
        raise NotImplementedError

    def _dot(self, a: jax.Array, b: jax.Array, axes: tuple[int, int], dtype: Any) -> jax.Array:
        batch = tuple(range(a.ndim - 2))
        numbers = ((len(batch) + axes[0],), (len(batch) + axes[1],)), (batch, batch)
        wide = dtype if a.dtype == b.dtype == dtype else accumulator_dtype(a.dtype, b.dtype, dtype)
        return lax.dot_general(a, b, numbers, self.precision, wide).astype(dtype)

    def _ragged_dot(self, bounds: jax.Array, a: Any, b: Any, numbers: Any, dtype: Any) -> jax.Array:
        wide = accumulator_dtype(a.dtype, b.dtype, dtype)
        a, b = (a, b) if a.dtype == b.dtype else (a.astype(wide), b.astype(wide))
        numbers = lax.RaggedDotDimensionNumbers(*numbers)
        result = lax.ragged_dot_general(a, b, jnp.diff(bounds), numbers, self.precision, wide)
        return result.astype(dtype)


@dataclasses.dataclass(frozen=True)
class Product(_Bilinear):
    """`[rows, k]` and `[groups, k, m]` to `[rows, m]`."""

    transposed: bool
    rounding: Any = None
    operand_kinds = Kind.ROWS, Kind.GROUPS
    result_kinds = (Kind.ROWS,)

    def transpose(self, linear: int, other: Any, cotangent: Any) -> tuple[_Bilinear, list[Any]]:
        if linear == 0:
            return dataclasses.replace(self, transposed=not self.transposed), [cotangent, other]
        return OuterProducts(self.precision), [other, cotangent][:: -1 if self.transposed else 1]

    def multiply(self, a: jax.Array, b: jax.Array, dtype: Any) -> jax.Array:
        return self._dot(a, b.astype(self.rounding or b.dtype), (1, int(self.transposed)), dtype)

    def ragged(self, bounds: jax.Array, a: jax.Array, b: jax.Array, dtype: Any) -> jax.Array:
        b = (b.swapaxes(1, 2) if self.transposed else b).astype(self.rounding or b.dtype)
        result = self._ragged_dot(bounds, a, b, ((((1,), (1,)), ((), ())), (0,), (0,)), dtype)
        return _within(bounds, result)


@dataclasses.dataclass(frozen=True)
class OuterProducts(_Bilinear):
    """`[rows, k]` and `[rows, m]` to `[groups, k, m]`, added up over each group's rows."""

    operand_kinds = Kind.ROWS, Kind.ROWS
    result_kinds = (Kind.GROUPS,)

    def transpose(self, linear: int, other: Any, cotangent: Any) -> tuple[_Bilinear, list[Any]]:
        return Product(self.precision, transposed=linear == 0), [other, cotangent]

    def multiply(self, a: jax.Array, b: jax.Array, dtype: Any) -> jax.Array:
        return self._dot(a, b, (0, 0), dtype)

    def ragged(self, bounds: jax.Array, a: jax.Array, b: jax.Array, dtype: Any) -> jax.Array:
        numbers = (((0,), (0,)), ((), ())), (0,), ()
        return self._ragged_dot(bounds, _within(bounds, a), _within(bounds, b), numbers, dtype)


def _within(bounds: jax.Array, rows: jax.Array) -> jax.Array:
    return keep_rows(jnp.arange(rows.shape[0], dtype=jnp.int32) < bounds[-1], rows)


def head_and_tile(rows: Any, groups: int) -> tuple[int, int]:
    """How many of each group's rows the batched product takes, and how many a tile does."""
    mean = assumed(rows) / groups
    head = min(mean + 2 * math.sqrt(mean * (1 - 1 / groups)), mean * MOST_HEADROOM)
    sizes = 8 * math.ceil(head / 8), min(8 * int(mean / 16), MOST_TILE_ROWS)
    head, tile = (tile_rows(min(max(size, FREE_ROWS), assumed(rows))) for size in sizes)
    return head, tile


def head_pays(loads: jax.Array, head: int, tile: int) -> jax.Array:
    """Whether the batched product is worth its work on the groups that don't fill it."""
    tiles = lax.div(jnp.minimum(loads, head) + (tile - 1), jnp.int32(tile))
    saved = jnp.minimum(tiles * tile, head).sum(dtype=jnp.int32)
    return saved >= math.ceil(LEAST_HEAD_USE * head * loads.shape[0])


def _in_xla(
    bounds: jax.Array, *operands: jax.Array, result_types: Any, work: _Bilinear, platform: str
) -> jax.Array:
    """One batched product over every group's first rows, if that pays, and tiles for the rest."""
    count, groups, (kind,) = operands[0].shape[0], bounds.shape[0] - 1, work.result_kinds
    starts, ends, (head, tile) = bounds[:-1], bounds[1:], head_and_tile(count, groups)

    def multiply(live: jax.Array, dtype: Any, *parts: jax.Array) -> jax.Array:
        a, b = parts if kind is Kind.ROWS else (keep_rows(live, part) for part in parts)
        return work.multiply(a, b, dtype)

    def in_one_batch() -> jax.Array:
        rows = starts[:, None] + jnp.arange(head, dtype=jnp.int32)[None]
        each = zip(work.operand_kinds, operands, strict=True)
        parts = [take_rows(x, rows) if own is Kind.ROWS else x for own, x in each]
        result = multiply(rows < ends[:, None], result_types.dtype, *parts)
        if kind is Kind.GROUPS:
            return result
        group = group_of_rows(bounds, count)
        rank = jnp.arange(count, dtype=jnp.int32) - take_rows(starts, group)
        return _within(bounds, take_rows(lax.collapse(result, 0, 2), group * head + rank))

    def on_tile(live: jax.Array, *parts: jax.Array) -> list[jax.Array]:
        dtype = result_types.dtype
        return [multiply(live, dtype if kind is Kind.ROWS else accumulator_dtype(dtype), *parts)]

    pays = head_pays(ends - starts, head, tile)
    result = lax.cond(
        pays,
        in_one_batch,
        lambda: zeros_like(operands[0], result_types.dtype, result_types.shape),
    )
    return loop_over_tiles(
        [(Stage(on_tile, range(groups), (0, 1), (0,)), tile)],
        jnp.where(pays, jnp.minimum(starts + head, ends), starts),
        ends,
        list(zip(work.operand_kinds, operands, strict=True)),
        [(kind, result)],
        platform,
    )[0]


def _on_cpu(bounds: jax.Array, a: Any, b: Any, *, result_types: Any, work: Any, **_: Any) -> Any:
    from jaxroute._cpu import grouped_matmul as kernels

    if isinstance(work, OuterProducts):
        return kernels.outer_products(bounds, a, b, result_types)
    return kernels.product(bounds, a, b, result_types, work.transposed, work.rounding)


GROUPED_MATMUL = Move("grouped_matmul", _in_xla, _on_cpu)
