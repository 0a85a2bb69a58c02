"""PyTorch's rules for operands: broadcasting, type promotion and axis numbers."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import TypeAlias, TypeVar

import torch

from axloom.frontend.torch.aten.layouts import IR_DTYPES, TORCH_DTYPES
from axloom.ir.builder import GraphBuilder, Point, Shape
from axloom.ir.dtype import DType
from axloom.ir.expr import Const, Expr, Tensor
from axloom.ir.index import Index, hint, minimum
from axloom.ops import require
from axloom.ops.reductions import Rows
from axloom.ops.scalars import Scalar, scalar

Operand: TypeAlias = Tensor | Scalar
Item = TypeVar("Item")

NO_REDUCTION, MEAN = 0, 1
"""Values of the `reduction` argument of a loss."""


def broadcast(x: Tensor, at: Point, shape: Shape) -> Expr:
    """The element of `x`, stretched to `shape`, at `at`."""
    skipped = len(shape) - len(x.shape)
    return x[tuple(map(_stretched, at[skipped:], x.shape, shape[skipped:]))]


def _stretched(index: Index, extent: Index, target: Index) -> Index:
    if extent == 1:
        return 0
    # A symbolic extent may be guarded to be 1, or to equal the target. This serves both.
    return minimum(index, extent - 1) if extent != target and hint(extent) == 1 else index


def fitting_scalar(value: Scalar, dtype: DType) -> Expr:
    """`scalar`, for the arguments that eager refuses to let overflow."""
    if isinstance(value, int | float) and dtype is not DType.BOOL:
        if dtype.is_float:
            fits = not math.isfinite(value) or abs(value) <= largest_finite(dtype)
        else:
            fits = dtype.lowest <= value <= dtype.highest
        require(fits, f"{value} does not fit in {dtype}")
    elif dtype is not DType.BOOL:
        holds_any_size = dtype is DType.INT64 or (dtype.is_float and dtype is not DType.FLOAT16)
        require(holds_any_size, f"a number that varies may not fit in {dtype}")
    return scalar(value, dtype)


def largest_finite(dtype: DType) -> float:
    return torch.finfo(TORCH_DTYPES[dtype]).max


def element(operand: Operand, at: Point, shape: Shape, dtype: DType) -> Expr:
    if isinstance(operand, Tensor):
        return broadcast(operand, at, shape).to(dtype)
    return scalar(operand, dtype)


def is_constant(value: Expr, number: float) -> bool:
    return isinstance(value, Const) and value.value == number


def promoted(operands: Sequence[Operand]) -> DType:
    """Tensors with axes decide, unless a 0-d tensor, or else a number, is of a higher kind."""
    tiers: tuple[list[DType], ...] = [], [], []
    for operand in operands:
        if isinstance(operand, Tensor):
            tiers[0 if operand.shape else 1].append(operand.dtype)
        else:
            tiers[2].append(_number_dtype(operand))
    dtypes = [functools.reduce(_promoted_pair, tier) for tier in tiers if tier]
    return max(dtypes, key=lambda dtype: (dtype.is_float, dtype.is_integer))


def _promoted_pair(a: DType, b: DType) -> DType:
    return IR_DTYPES[torch.promote_types(TORCH_DTYPES[a], TORCH_DTYPES[b])]


def _number_dtype(number: Scalar) -> DType:
    if isinstance(number, float) or (isinstance(number, Expr) and number.dtype.is_float):
        return IR_DTYPES[torch.get_default_dtype()]
    return DType.BOOL if isinstance(number, bool | Expr) else DType.INT64


def require_one_dtype(*tensors: Tensor | None) -> None:
    """PyTorch's fake tensors let through some mixtures that its kernels refuse."""
    require(len({t.dtype for t in tensors if t}) == 1, "its operands differ in dtype")


def axis_of(dim: int, rank: int) -> int:
    """A 0-d tensor accepts the axes 0 and -1."""
    rank = max(rank, 1)
    require(isinstance(dim, int) and -rank <= dim < rank, f"there is no axis {dim}")
    return dim % rank


def rows_of(build: GraphBuilder, shape: Shape, dims: Sequence[int] | int | None) -> Rows:
    """No `dims`, or none at all, means every axis."""
    dims = [dims] if isinstance(dims, int) else dims or range(len(shape))
    return Rows(build, shape, {axis_of(dim, len(shape)) for dim in dims})


def per_axis(values: Sequence[Item], rank: int) -> tuple[Item, ...]:
    """A stride, padding or the like, which may be given once for all `rank` axes."""
    require(len(values) in (1, rank), f"{len(values)} values are given for {rank} axes")
    return tuple(values) * (rank // len(values))
