"""Sorting, and searches of sorted arrays."""

from __future__ import annotations

from typing import Any

import numpy as np

from axloom import costs
from axloom.frontend.numpy.arrays.number import fixed
from axloom.frontend.numpy.arrays.tracer import Tracer
from axloom.frontend.numpy.operations.operands import as_array, reader, with_axis
from axloom.frontend.numpy.operations.registry import expect, lowers, lowers_each
from axloom.frontend.numpy.trace import Trace, ir_dtype
from axloom.ir.expr import Expr
from axloom.ir.index import hint, product
from axloom.ops import LibraryCall, require, sorting
from axloom.ops.elementwise import isnan
from axloom.ops.scalars import widened

_KINDS = {None: False, "quicksort": False, "heapsort": False, "stable": True, "mergesort": True}
"""Whether each is stable."""


@lowers_each({np.sort: False, np.argsort: True})
def sort(
    gives_positions: bool,
    trace: Trace,
    a: Any,
    axis: Any = -1,
    kind: Any = None,
    order: Any = None,
    *,
    stable: Any = None,
) -> Any:
    x, axis = with_axis(trace, a, axis)
    is_plain = kind in _KINDS and order is None and (kind is None or stable is None)
    require(is_plain, "it has no native form for these arguments")
    is_stable = _KINDS[kind] or bool(fixed(stable))
    is_lone = hint(product(x.extents)) == hint(x.extents[axis]) > costs.LONGEST_LONE_JITTED_ROW
    is_slower = x.dtype == np.float64 if gives_positions else x.dtype.itemsize >= 4
    if is_lone and is_slower and trace.build.has_libraries and not (is_stable or trace.is_nested):
        raise LibraryCall("NumPy sorts one long row faster")
    if gives_positions:
        return Tracer.fresh(trace, sorting.sort(trace.build, x.tensor, axis)[1], [])
    if is_stable and x.dtype.kind == "f":  # Only floats can be equal and yet differ, as zeros do.
        return Tracer.fresh(trace, sorting.sort(trace.build, x.tensor, axis)[0], [x])
    return Tracer.fresh(trace, sorting.sorted_values(trace.build, x.tensor, axis), [x])


@lowers(np.searchsorted)
def searchsorted(trace: Trace, a: Any, v: Any, side: Any = "left", sorter: Any = None) -> Any:
    row, values = as_array(trace, a), as_array(trace, v)
    expect(row.ndim == 1 and side in ("left", "right"), "it takes a vector and a side")
    require(sorter is None, "it has a sorter")
    common = np.result_type(row.dtype, values.dtype)

    def goes_after(value: Expr, entry: Expr) -> Expr:
        value, entry = widened(value), widened(entry.to(ir_dtype(common)))
        return _precedes(entry, value) if side == "left" else ~_precedes(value, entry)

    read = reader(values, common)
    return Tracer.fresh(
        trace, sorting.search(trace.build, row.tensor, values.extents, read, goes_after), []
    )


def _precedes(a: Expr, b: Expr) -> Expr:
    """NumPy's order, in which NaN comes last."""
    return ~(b <= a) & ~isnan(a) if a.dtype.is_float else a < b
