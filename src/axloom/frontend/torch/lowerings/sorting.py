"""Sorting, `topk`, running extremes, and searches of sorted rows."""

from __future__ import annotations

from typing import Any

import torch

from axloom.frontend.torch.aten.layouts import IR_DTYPES
from axloom.frontend.torch.lowerings.registry import NUMBERS, Site, TensorOrScalar, aten, lowers
from axloom.ir.builder import Point
from axloom.ir.combiners import ARGMAX, MAX, MIN
from axloom.ir.dtype import DType
from axloom.ir.expr import Expr, Tensor
from axloom.ir.index import Index, hint
from axloom.ops import LibraryCall, axis_of, indexing, require, require_shape, sorting
from axloom.ops.rearranging import with_dtype
from axloom.ops.reductions import Rows
from axloom.ops.scalars import scalar, widened

_COMMON = frozenset(DType) - {DType.UINT16, DType.UINT32, DType.UINT64}
"""Most of eager's kernels refuse the wide unsigned dtypes."""
_SHORTEST_RADIX_SORT = 32768
"""Elements from which eager sorts a vector of integers by radix, on all its threads."""


@lowers(aten.sort.default)
def sort(site: Site, x: Tensor, dim: int, descending: bool) -> Any:
    is_long = len(x.shape) == 1 and hint(x.size) >= _SHORTEST_RADIX_SORT
    if is_long and x.dtype.is_integer and not descending and site.build.has_libraries:
        raise LibraryCall("PyTorch's radix sort is faster for one long row of integers")
    return sorting.sort(site.build, x, dim, descending)


@lowers(aten.sort.stable)
def stable_sort(site: Site, x: Tensor, stable: bool | None, dim: int, descending: bool) -> Any:
    return sort(site, x, dim, descending)


@lowers(aten.topk.default, dtypes=_COMMON & NUMBERS)
def topk(site: Site, x: Tensor, count: Index, dim: int, largest: bool, in_order: bool) -> Any:
    axis = axis_of(dim, len(x.shape))
    wanted = site.shape[axis] if x.shape else count
    require(site.build.at_most(wanted, x.shape[axis] if x.shape else 1), "k may be too large")
    if wanted == 1 and largest:  # Only then does a NaN win, as it does in `argmax`.
        rows = Rows(site.build, x.shape, [axis])
        found = zip(rows.arg_extreme(ARGMAX, x), site.results)
        return [rows.result(each, own.dtype, keepdims=True) for each, own in found]
    return sorting.sort(site.build, x, axis, largest, wanted)


@lowers(aten.cummax.default, aten.cummin.default, dtypes=_COMMON)
def running_extreme(site: Site, x: Tensor, dim: int) -> Any:
    return sorting.running_extreme(site.build, x, dim, MAX if site.name == "cummax" else MIN)


@lowers(aten.searchsorted.Tensor, aten.searchsorted.Scalar)
def searchsorted(
    site: Site,
    rows: Tensor,
    values: TensorOrScalar,
    out_int32: bool,
    right: bool,
    side: str | None,
    sorter: Tensor | None,
) -> Tensor:
    require(side in (None, "right") or (side == "left" and not right), "its side is not valid")
    require(rows.shape, "its sorted sequence has no axis")
    if sorter:
        require(sorter.dtype is DType.INT64, f"its sorter is of {sorter.dtype}")
        require_shape(site.build, sorter.shape, rows.shape)
        rows = indexing.elements_at(rows.shape, -1, sorter).read(site.build, rows)
    return _search(site, rows, values, right or side == "right")


@lowers(aten.bucketize.Tensor, aten.bucketize.Scalar)
def bucketize(
    site: Site, values: TensorOrScalar, boundaries: Tensor, out_int32: bool, right: bool
) -> Tensor:
    require(len(boundaries.shape) == 1, "its boundaries are not a vector")
    return _search(site, boundaries, values, right)


def _search(site: Site, rows: Tensor, values: TensorOrScalar, right: bool) -> Tensor:
    if len(rows.shape) > 1:
        require_shape(site.build, rows.shape[:-1], site.shape[:-1])
    dtype = IR_DTYPES[torch.result_type(*site.examples[:2])]
    require(dtype in _COMMON & NUMBERS, f"it compares in {dtype}")

    def value(i: Point) -> Expr:
        return values[i].to(dtype) if isinstance(values, Tensor) else scalar(values, dtype)

    def goes_after(value: Expr, entry: Expr) -> Expr:
        value, entry = widened(value), widened(entry.to(dtype))
        return ~(entry > value if right else entry >= value)

    found = sorting.search(site.build, rows, site.shape, value, goes_after)
    return with_dtype(site.build, found, site.dtype)
