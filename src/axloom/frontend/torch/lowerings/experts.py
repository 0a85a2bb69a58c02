"""What a mixture of experts runs: grouped matmuls, and the histogram that sizes their groups."""

from __future__ import annotations

from typing import Any

from axloom.frontend.torch.lowerings.registry import Site, aten, lowers
from axloom.ir.builder import Point
from axloom.ir.dtype import FLOATS, DType
from axloom.ir.expr import Expr, Tensor, call, const, lookup, select
from axloom.ir.index import Index
from axloom.ops import indexing, products, require
from axloom.ops.experts import Groups
from axloom.ops.rearranging import Selection, with_dtype


@lowers("aten::_grouped_mm", dtypes=FLOATS - {DType.FLOAT64})
def grouped_mm(site: Site, a: Tensor, b: Tensor, ends: Tensor | None, bias: Any, dtype: Any) -> Any:
    """A factor with two axes is cut into the groups: along the terms, if both are."""
    require(bias is None and site.dtype is a.dtype, "it has a bias, or another dtype")
    ranks = (len(a.shape), len(b.shape))
    if ends is None:
        return products.matmul(site.build, a, b)
    if ranks == (2, 2):
        return _groups(site, ends, b.shape[0]).summed_products(_transposed(site, a), b)
    if ranks == (2, 3):
        return _groups(site, ends, a.shape[0]).rows_times(a, b)
    columns = _groups(site, ends, b.shape[1]).rows_times(_transposed(site, b), _transposed(site, a))
    return _transposed(site, columns)


# PyTorch traces its own operator only in bfloat16, so `transformers` has these two for the rest.
@lowers("transformers::grouped_mm_fallback", dtypes=FLOATS)
def rows_times(site: Site, x: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    return _groups(site, ends, x.shape[0]).rows_times(x, matrices)


@lowers("transformers::grouped_mm_fallback_backward", dtypes=FLOATS)
def gradients(site: Site, x: Tensor, matrices: Tensor, ends: Tensor, grad: Tensor) -> list[Tensor]:
    groups = _groups(site, ends, x.shape[0])
    return [groups.rows_times(grad, _transposed(site, matrices)), groups.summed_products(x, grad)]


def _groups(site: Site, ends: Tensor, rows: Index) -> Groups:
    # This is no library call, which a CUDA graph could replay: PyTorch may wait for the offsets.
    require(site.device.type == "cpu", "a GPU's grouped matmuls are PyTorch's")
    return Groups(site.build, ends, rows)


def _transposed(site: Site, x: Tensor) -> Tensor:
    return site.build.map((*x.shape[:-2], *x.shape[:-3:-1]), lambda i: x[(*i[:-2], *i[:-3:-1])])


@lowers(aten.histc.default, dtypes=(DType.FLOAT32, DType.FLOAT64))
def histogram(site: Site, x: Tensor, bins: Index, least: Any, most: Any) -> Tensor:
    """The bin is computed in the dtype of `x`, by eager's formula on a CPU."""
    are_fixed = isinstance(bins, int) and all(isinstance(n, int | float) for n in (least, most))
    require(are_fixed and site.device.type == "cpu", "its bins vary, or it is on a GPU")
    low, high = (const(end, x.dtype) for end in (least, most))
    require(0 < most - least < 2**64 and low is not high, "its range comes from data, or is huge")

    def is_counted(at: Point) -> Expr:
        return (x[at] >= low) & (x[at] <= high)

    def bin_of(at: Point) -> Point:
        assert isinstance(bins, int)
        scaled = select(is_counted(at), (x[at] - low) * bins / (high - low), 0)
        return (lookup(call("min", scaled.to(DType.INT64), bins - 1), bins),)

    counts = indexing.scatter_sum(
        site.build, [bins], DType.INT64, Selection(x.shape, bin_of), is_counted
    )
    return with_dtype(site.build, counts, x.dtype)
