"""Loop kernels to schedule, on integers so that every order gives the same bits."""

from dataclasses import replace

import numpy as np
import pytest
from schedule_harness import Lowered

import axloom
from axloom.errors import ScheduleError


@axloom.kernel
def chain(x):
    t = axloom.compute(x.shape, lambda i, j: x[i, j] * 2, name="t")
    u = axloom.compute(x.shape, lambda i, j: t[i, j] + 1, name="u")
    return axloom.compute(x.shape, lambda i, j: u[i, j] * 3, name="y")


@axloom.kernel
def normalise(x):
    m, n = x.shape
    e = axloom.compute((m, n), lambda i, j: x[i, j] * x[i, j], name="e")
    s = axloom.compute(m, lambda i: axloom.sum_over(n, lambda r: e[i, r]), name="s")
    return axloom.compute((m, n), lambda i, j: e[i, j] - s[i], name="y")


@axloom.kernel
def spread(x, column):
    """`t` has a broadcast as its last axis."""
    t = axloom.compute(column.shape, lambda i, j: column[i, j] + 1, name="t")
    return axloom.compute(x.shape, lambda i, j: x[i, j] * t[i, 0], name="y")


@axloom.kernel
def scale_rows(x, row):
    t = axloom.compute(row.shape, lambda j: row[j] + 1, name="t")
    return axloom.compute(x.shape, lambda i, j: x[i, j] * t[j], name="y")


@axloom.kernel
def moments(x):
    m, n = x.shape
    a, b = axloom.compute(
        m, lambda i: axloom.sum_over(n, lambda r: (x[i, r], x[i, r] ** 2)), name=("a", "b")
    )
    return axloom.compute(m, lambda i: a[i] * b[i], name="y")


@axloom.kernel
def matmul(a, b):
    (m, k), n = a.shape, b.shape[1]
    return axloom.compute(
        (m, n), lambda i, j: axloom.sum_over(k, lambda r: a[i, r] * b[r, j]), name="c"
    )


def stencil(rows, read):
    """`y[i, j] = read(t, i, j)` over `rows(h)` rows."""

    def kernel(x):
        t = axloom.compute(x.shape, lambda i, j: x[i, j] * 3 + i, name="t")
        return axloom.compute((rows(len(x)), x.shape[1]), lambda i, j: read(t, i, j), name="y")

    return axloom.kernel(kernel)


blur = stencil(lambda h: h - 2, lambda t, i, j: t[i, j] + 2 * t[i + 1, j] + 5 * t[i + 2, j])


def numbers(*shape):
    return np.random.default_rng(sum(shape)).integers(-99, 99, shape)


def cluster_of(schedule):
    return replace(schedule._cluster, steps=tuple(schedule._steps))


def check(kernel, schedule, *args):
    """The scheduled kernel gives the plain one's result. Returns the temporaries' sizes."""
    np.testing.assert_array_equal(schedule.compile()(*args), kernel(*args))
    return Lowered(cluster_of(schedule)).elements()


def positions(schedule, names):
    return [schedule[name].position for name in names]


def assert_refused(schedule, step, reason):
    def state():
        tensors = [schedule[name] for name in schedule.tensors]
        loops = [(t.name, t.loops, t.position, t.max_producer_position) for t in tensors]
        return str(schedule), schedule.script, schedule.trace, loops

    before = state()
    with pytest.raises(ScheduleError, match=reason):
        step()
    assert state() == before
