"""A mean and a variance from distances to a first estimate of the mean.

    mean = estimate + sum(d) / n;    sum of (x - mean)^2 = sum(d^2) - sum(d)^2 / n

This is the corrected two-pass algorithm of Chan, Golub and LeVeque. The sum of `d = x - estimate`
would be zero but for the rounding of the estimate, which it so takes out of both results.
"""

from __future__ import annotations

import math

import numpy as np

from axloom.ir.dtype import DType
from axloom.ir.expr import Expr, select

_ROUNDING = {DType.FLOAT32: 2.0**-15, DType.FLOAT64: 2.0**-40}
"""The relative error that a sum of equal squares may have."""


def estimated_mean(total: Expr, count: Expr, dtype: DType) -> Expr:
    """Any finite value will do where the sum has overflowed."""
    return select(abs(total) < math.inf, total / count, 0).to(dtype)


def squared_deviations(squares: Expr, drift: Expr, offset: Expr) -> Expr:
    """From the sums of `d^2` and of `d`, and the mean of `d`.

    For constant data the two terms differ by rounding alone, and the result is exactly zero.
    """
    # Squares that overflow give infinity, but an infinite element gives NaN.
    largest, product = float(np.finfo(squares.dtype.numpy).max), drift * offset
    excess = squares + (drift - drift) - select(product < largest, product, largest)
    return select(excess < squares * _ROUNDING[squares.dtype], 0, excess)
