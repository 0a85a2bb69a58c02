"""Temporaries that users index by a flat position, through the public interface."""

import numpy as np
import pytest
from scheduled_kernels import numbers

import axloom
from axloom.compiler.loops import flat
from axloom.compiler.loops.compaction import compact
from axloom.compiler.loops.ir import LoopNest, Store
from axloom.errors import InvalidIRError
from axloom.ir.dtype import DType
from axloom.ir.expr import Tensor

X = numbers(64, 48)


@axloom.kernel
def row_differences(x):
    m, n = x.shape
    t = axloom.compute(m * n, lambda p: x[p // n, p % n] * 3, name="t")
    return axloom.compute((m, n - 1), lambda i, j: t[i * n + j + 1] - t[i * n + j], name="y")


def by_rows(s):
    s["t"].compute_at("y", "i")


def by_rows_in_vectors(s):
    s["t"].vectorize(s["t"].split("p", 16)[1])
    s["t"].compute_at("y", "i")


@pytest.mark.parametrize(
    ("steps", "shape", "read"),
    [(by_rows, "[1, 48]", "t[0, j + 1]"), (by_rows_in_vectors, "[1, 3, 16]", "t[0, (j // 16), ")],
)
def test_a_flat_temporary_shrinks_to_one_row(steps, shape, read, monkeypatch):
    recovered, unflatten = [], flat.unflatten
    monkeypatch.setattr(flat, "unflatten", lambda *args: recovered.append(1) or unflatten(*args))
    s = row_differences.schedule(X)
    steps(s)
    assert f"temporary t: int64{shape}" in str(s) and read in str(s)
    recovered.clear()
    kernel = s.compile()
    (report,) = axloom.explain(kernel, X).kernels
    assert report.scratch_bytes == X[0].nbytes and recovered
    np.testing.assert_array_equal(kernel(X), np.diff(X * 3))


@pytest.mark.parametrize("disable", [(), ("compaction",)])
@pytest.mark.parametrize("shape", [(5, 7), (9, 32), (3, 50)])
def test_rows_that_do_not_line_up_with_the_splits(shape, disable):
    x = numbers(*shape)
    s = axloom.kernel(row_differences.__wrapped__, disable=disable).schedule(x)
    s["t"].split(s["t"].split("p", 8)[0], 3)
    np.testing.assert_array_equal(s.compile()(x), np.diff(x * 3))
    s["t"].compute_at("y", "i")
    np.testing.assert_array_equal(s.compile()(x), np.diff(x * 3))


def test_compaction_refuses_an_access_that_it_would_miss():
    t, y = (Tensor(name, (2, 2), DType.FLOAT32) for name in "ty")
    store = Store((y[0, 0],), (flat.flat_view(t)[3],))
    with pytest.raises(InvalidIRError, match="flat indices must be recovered"):
        compact(LoopNest((), (y,), (), (t,), (store,)))
