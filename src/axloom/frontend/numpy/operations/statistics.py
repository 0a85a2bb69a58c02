"""Means, spreads, norms and covariances."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from axloom.frontend.numpy.arrays.number import fixed, size_number
from axloom.frontend.numpy.arrays.tracer import Tracer
from axloom.frontend.numpy.operations.operands import as_array, axes_of, converted, delivered
from axloom.frontend.numpy.operations.reductions import as_result, rows_along
from axloom.frontend.numpy.operations.registry import lowers
from axloom.frontend.numpy.trace import Trace, ir_dtype, require
from axloom.ir.expr import call


def _in_floats(trace: Trace, a: Any, dtype: Any = None) -> Any:
    x = as_array(trace, a)
    dtype = np.dtype((x.dtype if x.dtype.kind == "f" else float) if dtype is None else dtype)
    require(dtype.kind == "f", "it rounds to an integer on the way")
    return converted(x, dtype)


@lowers(np.mean)
def mean(
    trace: Trace,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    *,
    where: Any = True,
) -> Tracer:
    x = _in_floats(trace, a, dtype)
    wide = ir_dtype(x.dtype).computed_as
    if where is not True:
        mask = np.broadcast_to(as_array(trace, where), x.shape)
        total = x.sum(axis, wide.numpy, keepdims=keepdims, where=mask)
        return delivered(converted(total / mask.sum(axis, keepdims=keepdims), x.dtype), out)
    rows, tensor = rows_along(x, axis), x.tensor
    means = rows.mean(lambda at: tensor[at].to(wide))
    return delivered(as_result(x, rows, means, x.dtype, bool(keepdims)), out)


def _centred(trace: Trace, x: Any, axis: Any, where: Any = True) -> Any:
    """The second mean is the rounding of the first, which constant data would show."""
    nearly = x - mean(trace, x, axis, keepdims=True, where=where)
    return nearly - mean(trace, nearly, axis, keepdims=True, where=where)


def _spread(function: Any, is_root: bool) -> None:
    @lowers(function)
    def lowering(
        trace: Trace,
        a: Any,
        axis: Any = None,
        dtype: Any = None,
        out: Any = None,
        ddof: Any = 0,
        keepdims: bool = False,
        *,
        where: Any = True,
        correction: Any = None,
    ) -> Tracer:
        x = _in_floats(trace, a, dtype)
        lost = ddof if correction is None else correction
        if where is not True:
            require(x.dtype != np.float16, "it rounds to float16 after each step")
            mask = np.broadcast_to(as_array(trace, where), x.shape)
            centred = _centred(trace, x, axis, mask)
            count = np.maximum(mask.sum(axis, keepdims=keepdims) - lost, 0)
            total = (centred * centred).sum(axis, keepdims=keepdims, where=mask)
            variance: Any = converted(total / count, x.dtype)
            return delivered(np.sqrt(variance) if is_root else variance, out)
        rows = rows_along(x, axis)
        _, spread = rows.moments(x.tensor, int(lost) if lost % 1 == 0 else float(lost))
        if is_root:
            spread = rows.each(spread, lambda value: call("sqrt", value))
        return delivered(as_result(x, rows, spread, x.dtype, bool(keepdims)), out)


_spread(np.var, is_root=False)
_spread(np.std, is_root=True)


@lowers(np.average)
def average(
    trace: Trace, a: Any, axis: Any = None, weights: Any = None, *, keepdims: bool = False
) -> Any:
    if weights is None:
        return mean(trace, a, axis, keepdims=keepdims)
    x: Any = as_array(trace, a)
    given: Any = as_array(trace, weights)
    if not trace.sizes.same_shape(x.extents, given.extents):
        require(given.ndim == 1 and isinstance(axis, int), "its weights span several axes")
        require(trace.sizes.equal(given.extents[0], x.extents[axis]), "its weights do not fit")
        given = given[(..., *[None] * (x.ndim - 1 - axis % x.ndim))][(None,) * (axis % x.ndim)]
    dtype = np.result_type(x.dtype, given.dtype, *([] if x.dtype.kind == "f" else [float]))
    scale = given.sum(axis, dtype, keepdims=keepdims)
    # NumPy raises for weights that sum to zero, so such a call faults and is left to it.
    scale = scale[None][(scale == 0).any().astype(np.intp)]
    return np.multiply(x, given, dtype=dtype).sum(axis, keepdims=keepdims) / scale


@lowers(np.nansum)
def nansum(trace: Trace, a: Any, *args: Any, **options: Any) -> Any:
    return np.sum(np.where(np.isnan(a), a.dtype.type(0), a), *args, **options)


@lowers(np.nanprod)
def nanprod(trace: Trace, a: Any, *args: Any, **options: Any) -> Any:
    return np.prod(np.where(np.isnan(a), a.dtype.type(1), a), *args, **options)


@lowers(np.nanmean)
def nanmean(
    trace: Trace, a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False
) -> Any:
    return mean(trace, a, axis, dtype, keepdims=keepdims, where=~np.isnan(a))


def _extreme_of_numbers(function: Any, plain: Any, worst: float) -> None:
    @lowers(function)
    def lowering(trace: Trace, a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
        if a.dtype.kind != "f":
            return plain(a, axis, keepdims=keepdims)
        missing = np.isnan(a)
        best = plain(np.where(missing, worst, a), axis, keepdims=keepdims)
        return np.where(missing.all(axis, keepdims=keepdims), np.nan, best)[()]


_extreme_of_numbers(np.nanmax, np.max, -math.inf)
_extreme_of_numbers(np.nanmin, np.min, math.inf)


@lowers(np.linalg.norm)
def norm(trace: Trace, x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    x, order = _in_floats(trace, x), fixed(ord)
    axes = axes_of(axis, x.ndim)
    if len(axes) == 1 or (order is None and axis is None):
        return vector_norm(
            trace, x, axis=axes, keepdims=keepdims, ord=2 if order is None else order
        )
    if len(axes) != 2:
        raise ValueError("Improper number of dimensions to norm.")
    if order in (None, "fro", "f"):
        return vector_norm(trace, x, axis=axes, keepdims=keepdims)
    require(order in (1, -1, math.inf, -math.inf), "it needs singular values")
    sums = abs(x).sum(axes[0] if abs(order) == 1 else axes[1], keepdims=True)
    return (np.max if order > 0 else np.min)(sums, axes, keepdims=keepdims)


@lowers(np.linalg.vector_norm)
def vector_norm(
    trace: Trace, x: Any, *, axis: Any = None, keepdims: bool = False, ord: Any = 2
) -> Any:
    x, order = _in_floats(trace, x), fixed(ord)
    if isinstance(order, str):
        raise ValueError("Invalid norm order for vectors")
    if order == 2:
        return np.sqrt((x * x).sum(axis, keepdims=keepdims))
    if order == 0:
        return (x != 0).sum(axis, x.dtype, keepdims=keepdims)
    if math.isinf(order):
        return (np.max if order > 0 else np.min)(abs(x), axis, keepdims=keepdims)
    return (abs(x) ** float(order)).sum(axis, keepdims=keepdims) ** (1 / float(order))


@lowers(np.cov)
def cov(
    trace: Trace,
    m: Any,
    y: Any = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: Any = None,
    *,
    dtype: Any = None,
) -> Any:
    def variables(value: Any) -> Any:
        x = _in_floats(trace, value, float if dtype is None else dtype)
        if x.ndim > 2:
            raise ValueError("it has more than 2 dimensions")
        require(0 not in x.extents, "it is given no data")
        require(rowvar or x.ndim < 2 or x.extents[0] != 1, "NumPy's versions differ on one row")
        return np.atleast_2d(x) if rowvar or x.ndim < 2 else x.T

    x: Any = variables(m) if y is None else np.concatenate([variables(m), variables(y)])
    lost = int(not bias) if ddof is None else fixed(ddof)
    require(
        type(lost) is int and trace.sizes.at_most(lost + 1, x.extents[1]), "it has too few samples"
    )
    centred = _centred(trace, x, 1)
    return np.squeeze(centred @ centred.T / size_number(trace, x.extents[1] - lost))


@lowers(np.corrcoef)
def corrcoef(trace: Trace, x: Any, y: Any = None, rowvar: bool = True, *, dtype: Any = None) -> Any:
    covariance = cov(trace, x, y, rowvar, dtype=dtype)
    if covariance.ndim == 0:
        return covariance / covariance
    deviations = np.sqrt(np.diagonal(covariance))
    return np.clip(covariance / deviations[:, None] / deviations, -1, 1)
